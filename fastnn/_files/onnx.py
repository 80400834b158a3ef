"""A network as an ONNX graph, from the input "X" to the output "Y"."""

import functools
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from fastnn_kernels.graph import operations as ops
from fastnn_kernels.graph.tensors import Operation

from .._network import Network

OPSET = 17
LOST_IN_FLOAT32 = 1e-4  # of a column's spread, above which the input is float64
MOST_BYTES = 2**31 - (1 << 20)  # a protobuf message's limit, less room for the nodes


class _Builder:
    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.nodes, self.constants = dtype, list[Any](), list[Any]()
        self.values: dict[Any, Any] = {}  # each tensor's name, and each parameter's array

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Adds a node, and returns its output's name. An operand is a name, an array or a number."""
        self.nodes.append(
            helper.make_node(operator, [*map(self._name, operands)], [f"v{len(self.nodes)}"], **attributes)
        )
        return self.nodes[-1].output[0]

    def cast(self, x: str, old: np.dtype, new: np.dtype) -> str:
        return x if old == new else self("Cast", x, to=helper.np_dtype_to_tensor_dtype(new))

    def _name(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, self.dtype)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name


def _gelu(add: _Builder, z: str) -> str:
    single = np.dtype(np.float32)  # ONNX Runtime has no Erf in float64
    erf = add.cast(add("Erf", add.cast(add("Mul", z, math.sqrt(0.5)), add.dtype, single)), single, add.dtype)
    return add("Mul", add("Mul", z, 0.5), add("Add", erf, 1))


# The activations that are not one operator of the same name.
_COMPOSED: dict[str, Callable[..., str]] = {
    "threshold": lambda add, z: add.cast(add("GreaterOrEqual", z, 0), np.dtype(bool), add.dtype),
    "leaky_relu": lambda add, z, slope: add("Where", add("Greater", z, 0), z, add("Mul", z, slope)),
    "gelu": _gelu,
}


@functools.singledispatch
def _exported(operation: Operation, add: _Builder) -> str:
    raise NotImplementedError(f"there is no ONNX form of {type(operation).__name__}")


@_exported.register
def _linear(op: ops.Linear, add: _Builder) -> str:
    return add("Gemm", *(add.values[operand] for operand in (op.x, op.weights, op.bias) if operand))


@_exported.register
def _activate(op: ops.Activate, add: _Builder) -> str:
    x = add.values[op.x]
    return _COMPOSED[op.formula](add, x, *op.settings) if op.formula in _COMPOSED else add(op.formula.capitalize(), x)


@_exported.register
def _softmax(op: ops.Softmax, add: _Builder) -> str:
    return add("Softmax", add.values[op.x], axis=1)


@_exported.register
def _add(op: ops.Add, add: _Builder) -> str:
    return add("Add", add.values[op.x], add.values[op.addend])


@_exported.register
def _rescale(op: ops.Rescale, add: _Builder) -> str:
    return add("Add", add("Mul", add.values[op.x], add.values[op.gain]), add.values.get(op.shift, 0))


@_exported.register
def _standardize_rows(op: ops.StandardizeRows, add: _Builder) -> str:
    centred = add("Sub", add.values[op.x], add("ReduceMean", add.values[op.x], axes=[1]))
    variance = add("ReduceMean", add("Mul", centred, centred), axes=[1])
    return add("Div", centred, add("Sqrt", add("Add", variance, op.epsilon)))


@_exported.register
def _normalize(op: ops.Normalize, add: _Builder) -> str:
    x, gain, shift, mean, variance = (add.values[each] for each in (op.x, op.gain, op.shift, op.mean, op.variance))
    return add("Add", add("Mul", add("Sub", x, mean), gain / np.sqrt(variance + op.epsilon)), shift)


def input_dtype_of(network: Network) -> np.dtype:
    """The network's own, unless that would round away part of a column that its scaler magnifies."""
    scaling, rounding = network.scaling("inputs"), np.finfo(np.float32).epsneg
    with np.errstate(over="ignore"):
        loses = scaling and (np.abs(scaling.offset) * scaling.factor * rounding > LOST_IN_FLOAT32).any()
        beyond = scaling and (np.abs(np.log10(scaling.factor)) > 30).any()  # near the ends of float32's range
    return np.dtype(np.float64) if loses or beyond else network.architecture.dtype


def onnx_bytes(network: Network, input_dtype: np.dtype) -> bytes:
    forward, double, (features, targets) = network.architecture.inference, np.dtype(np.float64), network.scalings()
    if network.parameters.nbytes > MOST_BYTES:
        raise ValueError("an ONNX file holds at most 2 GB, and this model is larger")
    add, x = _Builder(forward.dtype), "X"
    if features:
        x = add("Mul", add("Sub", add.cast(x, input_dtype, double), features.offset), features.factor)
    x = add.cast(x, double if features else input_dtype, forward.dtype)
    add.values |= {forward.features: x} | {
        parameter: network.arrays[parameter.name] for parameter in forward.parameters
    }
    for result, operation in forward.operations.items():
        if result not in add.values:
            add.values[result] = _exported(operation, add)
    x = add.values[forward.output]
    if targets:
        x = add("Add", add("Div", add.cast(x, forward.dtype, double), targets.factor), targets.offset)
    add.nodes.append(helper.make_node("Identity", [x], ["Y"]))

    def table(name: str, dtype: np.dtype, columns: int) -> list[Any]:
        return [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), ["rows", columns])]

    ends = (
        table("X", input_dtype, forward.features.width),
        table("Y", double if targets else forward.dtype, forward.output.width),
    )
    graph = helper.make_graph(add.nodes, "fastnn", *ends, add.constants)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="fastnn")
    if network.columns:
        helper.set_model_props(model, {"columns": json.dumps(network.columns)})
    return model.SerializeToString()
