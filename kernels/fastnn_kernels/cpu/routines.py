"""Programs as the compiled loop reads them. They hold no address, so all networks of one shape share them."""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from ..plan import batching, programs
from ..plan.layout import Layout, row_stride
from ..plan.lowering import Scratch
from ..plan.ops import Kind, Op, record_dtype
from ..plan.programs import Program
from ..plan.stages import Form, Objective
from . import interpreter

KEPT_ROUTINES = 64
IS_PRODUCT = np.isin(range(len(Kind) + 1), (Kind.PRODUCT, Kind.DOTS, Kind.GRADIENT, Kind.LEARN))
MEMBER_WEIGHTS = 1 << 14  # the least share of a divisible product
PASS_FLOPS = 20  # what an element of any other operation is worth


def address(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data


def _shortened(ops: list[Op], *, alone: bool) -> list[Op | None]:
    """None for each operation that is not needed, since a small step's time goes by their number."""
    steps: list[Op | None] = [None if alone and op.kind == Kind.BARRIER else op for op in ops]
    for index, (op, after) in enumerate(pairwise(ops)):
        # A bias lies as one more row of its weights, unless they are transposed.
        next_row = (op.columns, op.weights.row(op.depth), op.deltas.row(op.depth))
        is_bias = op.kind == after.kind == Kind.UPDATE and op.treatment.decay and not after.treatment.decay
        if is_bias and (after.columns, after.weights, after.deltas) == next_row:
            steps[index : index + 2] = op._replace(bias=after.weights), None
    return steps


class Routine:
    def __init__(self, dtype: np.dtype, lower: Callable[[Scratch], Program]) -> None:
        self.dtype, self.scratch = dtype, Scratch(functools.partial(row_stride, dtype=dtype))
        program = lower(self.scratch)
        self.batching, self.sweeps, self.tallies = program.batching, program.sweeps, program.tallies
        self.sums, self.most_members = program.sums, self.batching.shards
        if largest := max(op.depth * op.columns * op.divisible for op in program.ops):
            self.most_members = max(self.most_members, largest // MEMBER_WEIGHTS)
        steps = _shortened(program.ops, alone=self.most_members == 1)
        self._ops = ops = np.array([op for op in steps if op], record_dtype(Op, dtype))
        self._bounds = np.cumsum([0, *map(bool, steps)], dtype=np.int64)[program.bounds]
        self.loop = interpreter.loop(dtype)
        self.fields: dict[str, Any] = {
            "shards": self.batching.shards,
            "shard_rows": self.batching.shard_rows,
            "piece_rows": self.batching.piece_rows or self.batching.chunk_rows,
            "loop": self.loop.address,
            "ops": address(ops),
            "op_count": len(ops),
            "bounds": address(self._bounds),
            "sweeps": self.sweeps,
        }
        row_flops = ops["columns"] @ np.where(IS_PRODUCT[ops["kind"]], 2 * ops["depth"], PASS_FLOPS)
        update_flops = ops["columns"] @ (ops["depth"] * (ops["kind"] >= Kind.LEARN)) * PASS_FLOPS
        self.tick_flops = (
            float(row_flops * self.batching.chunk_rows + update_flops / self.batching.chunks) / self.sweeps
        )


@functools.lru_cache(KEPT_ROUTINES)
def for_training(layout: Layout, form: Form, objective: Objective, batch_rows: int, exchanged: bool = False) -> Routine:
    cut = (batching.for_exchange if exchanged else batching.for_training)(layout, form, batch_rows)
    return Routine(layout.dtype, lambda scratch: programs.training_step(layout, scratch, cut, form, objective))


@functools.lru_cache(KEPT_ROUTINES)
def for_inference(
    layout: Layout, form: Form, depth: int | None, objective: Objective | None = None, chunk_rows: int | None = None
) -> Routine:
    rows = chunk_rows or batching.inference_rows(layout, form)
    return Routine(layout.dtype, lambda scratch: programs.inference(layout, scratch, rows, form, depth, objective))


@functools.lru_cache(KEPT_ROUTINES)
def for_derivatives(layout: Layout, form: Form) -> Routine:
    rows = batching.inference_rows(layout, Form())
    return Routine(layout.dtype, lambda scratch: programs.derivatives(layout, scratch, rows, form))
