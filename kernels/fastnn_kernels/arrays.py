"""The engine's kernels on plain arrays, one operation at a time, on one thread.

Results are float32 if every array is, and float64 otherwise. Arrays may have any strides.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .cpu import threads
from .cpu.interpreter import compiled_for
from .cpu.job import TALLY_STRIDE, Job
from .cpu.program import packed
from .cpu.schedule.instructions import NONE, Finish, Instruction, Opcode, Operand, RuleRecord, padded
from .expressions.activations import BUILT_IN, built_in
from .expressions.evaluation import Elementwise
from .formulas import Formula, operand_names, setting_names
from .formulas.activations import ACTIVATIONS
from .formulas.losses import ELEMENTWISE_LOSSES
from .graph.layout import row_stride
from .memory import LINE_BYTES, address, aligned_zeros, structure

_BOUNDS = np.array([0, 1], np.int64)
_ONE_TICK = dict.fromkeys(("batches", "batch_rows", "chunks", "shards", "op_count", "sweeps"), 1)
_ONE_TICK["bounds"] = address(_BOUNDS)


class _Call:
    """The padded matrices of one operation. Both of its bases are 0, so operands are addresses."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.buffers = dtype, dict[int, np.ndarray]()

    def _adopt(self, buffer: np.ndarray) -> Operand:
        start = address(buffer) // self.dtype.itemsize
        self.buffers[start] = buffer
        return Operand(start, buffer.shape[1])

    def new(self, rows: int, columns: int) -> tuple[Operand, np.ndarray]:
        buffer = aligned_zeros((rows, row_stride(columns, self.dtype)), self.dtype)
        return self._adopt(buffer), buffer[:, :columns]

    def read(self, matrix: np.ndarray) -> Operand:
        """A matrix that is only read, where it lies if it needs no padding."""
        plain = matrix.dtype == self.dtype and matrix.flags.c_contiguous and matrix.flags.aligned
        if plain and matrix.shape[1] * matrix.itemsize % LINE_BYTES == 0:
            return self._adopt(matrix)
        operand, view = self.new(*matrix.shape)
        view[...] = matrix
        return operand

    def run(self, rows: int, op: Instruction, rates: int = 0) -> float:
        """Returns the mean of the rows' losses."""
        instruction = structure(Instruction, self.dtype)(*packed(op, self.dtype))
        tallies = np.zeros((rows if op.code in (Opcode.LOSS, Opcode.CROSS_ENTROPY) else 1, TALLY_STRIDE))
        job = structure(Job, self.dtype)(rows, shard_rows=rows, piece_rows=rows, rates=rates, **_ONE_TICK)
        job.ops, job.tallies, job.optimizer = ctypes.addressof(instruction), address(tallies), RuleRecord()
        compiled_for(self.dtype).call(ctypes.addressof(job), threads.spare(), 0, 1, 0, 1)
        return sum(tallies[:, 0].tolist()) / rows


def matmul(x: ArrayLike, weights: ArrayLike, bias: ArrayLike | None = None, *, relu: bool = False) -> np.ndarray:
    """x @ weights + bias, for shapes (rows, inputs), (inputs, units) and (units,); rectified if `relu`."""
    call, (x, weights, *biases) = _begin(x=x, weights=weights, **({} if bias is None else {"bias": bias}))
    if x.ndim != 2 or weights.ndim != 2 or x.shape[1] != len(weights):
        raise ValueError(f"cannot multiply x of shape {x.shape} by weights of shape {weights.shape}")
    if biases and biases[0].shape != weights.shape[1:]:
        raise ValueError(f"bias has shape {biases[0].shape}, but weights has {weights.shape[1]} columns")
    target, result = call.new(len(x), weights.shape[1])
    op = Instruction(
        Opcode.PRODUCT, weights.shape[1], len(weights), source=call.read(x), weights=call.read(weights), target=target
    )
    addend = call.read(biases[0][None])._replace(stride=0) if biases else NONE
    call.run(len(x), op._replace(bias=addend, finish=Finish.RECTIFY if relu else Finish.NOTHING))
    return result


def activation(name: str, z: ArrayLike, **settings: float) -> tuple[np.ndarray, np.ndarray]:
    """An elementwise activation's value and derivative at each of `z`. "leaky_relu" takes `slope`."""
    call, (z,) = _begin(z=z)
    certain = {key: formula for key, formula in ACTIVATIONS.items() if "noise" not in operand_names(formula)}
    values = _settings(name, certain | dict.fromkeys(BUILT_IN, lambda: None), settings)
    (target, value), (slopes, slope) = call.new(1, z.size), call.new(1, z.size)
    op = Instruction(
        Opcode.ACTIVATE, z.size, source=call.read(z.reshape(1, -1)), target=target, slopes=slopes, settings=values
    )
    own: Any = name in BUILT_IN and Elementwise(built_in(name))
    call.run(
        1, op._replace(code=Opcode.CALL, function=own) if own else op._replace(formula=list(ACTIVATIONS).index(name))
    )
    return value.reshape(z.shape), slope.reshape(z.shape)


def loss_and_gradient(name: str, outputs: ArrayLike, targets: ArrayLike, **settings: float) -> tuple[float, np.ndarray]:
    """The mean over rows of the sum over columns of a loss, and its gradient by `outputs`.

    Both arrays are (rows, units). "cross_entropy", "binary_cross_entropy" and "poisson" take logits.
    """
    call, (outputs, targets) = _begin(outputs=outputs, targets=targets)
    if outputs.ndim != 2 or outputs.shape != targets.shape:
        raise ValueError(
            f"outputs and targets must have one shape (rows, units), not {outputs.shape} and {targets.shape}"
        )
    values = _settings(name, {**ELEMENTWISE_LOSSES, "cross_entropy": lambda: None}, settings)
    deltas, gradient = call.new(*outputs.shape)
    op = Instruction(
        Opcode.CROSS_ENTROPY, outputs.shape[1], source=call.read(outputs), target=call.read(targets), deltas=deltas
    )
    if name in ELEMENTWISE_LOSSES:
        op = op._replace(code=Opcode.LOSS, formula=list(ELEMENTWISE_LOSSES).index(name), settings=values)
    return call.run(len(outputs), op), gradient


def sgd_update(weights: np.ndarray, gradient: ArrayLike, learning_rate: float) -> None:
    """weights −= learning_rate × gradient, in place."""
    if (
        not isinstance(weights, np.ndarray)
        or weights.dtype not in (np.float32, np.float64)
        or not weights.flags.writeable
    ):
        raise TypeError("weights must be a writeable float32 or float64 array")
    _, (_, gradient) = _begin(weights=weights, gradient=gradient)
    if gradient.shape != weights.shape:
        raise ValueError(f"gradient has shape {gradient.shape}, but weights has shape {weights.shape}")
    call, rates = _Call(weights.dtype), np.array([float(learning_rate)])
    gradient = gradient.copy() if np.may_share_memory(gradient, weights) else gradient
    row = weights.reshape(1, -1)
    op = Instruction(Opcode.UPDATE, weights.size, 1, weights=call.read(row), deltas=call.read(gradient.reshape(1, -1)))
    call.run(1, op, rates=address(rates))
    updated = call.buffers[op.weights.start][0, : weights.size].reshape(weights.shape)
    if not np.may_share_memory(updated, weights):
        weights[...] = updated


def _begin(**named: ArrayLike) -> tuple[_Call, list[Any]]:
    arrays = [np.asarray(array) for array in named.values()]
    for name, array in zip(named, arrays, strict=True):
        if array.dtype.kind not in "biuf" or np.ma.is_masked(named[name]):
            raise TypeError(f"{name} must hold real numbers, none of them masked, but has dtype {array.dtype}")
        if not array.size:
            raise ValueError(f"{name} is empty")
    return _Call(np.dtype(np.float32 if all(array.dtype == np.float32 for array in arrays) else np.float64)), arrays


def _settings(name: str, formulas: dict[str, Formula], given: dict[str, float]) -> tuple[float, float]:
    if name not in formulas:
        raise ValueError(f"unknown name {name!r}; choose from {', '.join(map(repr, formulas))}")
    names = setting_names(formulas[name])
    if set(given) != set(names):
        raise TypeError(f"{name!r} takes the settings {list(names)}, not {list(given)}")
    return padded(tuple(float(given[setting]) for setting in names))
