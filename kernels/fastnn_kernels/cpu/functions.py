"""Users' own activations and losses. Each is compiled on its own, and the interpreter calls it by its address."""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types

from ..expressions.evaluation import Elementwise, RowLoss
from ..memory import record_dtype
from ..staging import Pointer, Value, builder, kernel, span, stack_array, when
from .compilation import exported
from .job import Chunk, Job
from .losses import row_weight
from .matrix import Matrix, Operands, operands
from .packing import transposed
from .schedule.instructions import Instruction
from .tables import tally


@kernel()
def call(job: Any, op: Any, chunk: Chunk, spare: Pointer) -> None:
    arguments = [job.location.address, op.location.address, spare.address, *(x.astype(np.int64) for x in chunk)]
    signature = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(arguments))
    builder().call(builder().inttoptr(op.function.llvm, signature.as_pointer()), [x.llvm for x in arguments])


@functools.cache
def compiled(formula: Elementwise | RowLoss, dtype: np.dtype) -> Any:
    """Its `address` takes what `call` gives."""

    def staged(job: Job, op: Instruction, spare: Pointer, chunk: Chunk, on: Operands) -> None:
        if isinstance(formula, Elementwise):
            _activate(formula, chunk.mine, op.columns, on.source, on.target, on.slopes)
        else:
            _score(formula, job, op, chunk, spare, on.source, on.target, on.deltas)

    def function(
        job: Job,
        op: Instruction,
        spare: Pointer,
        a: int,
        b: int,
        c: int,
        d: int,
        e: int,
        f: int,
        g: int,
        h: int,
        i: int,
    ) -> None:
        chunk = Chunk(a, b, c, d, e, f, g, h, i)
        body(job, op, spare, chunk, operands(job, op, chunk.place, 0, spare))

    # The disk cache and the linker both go by name.
    widths = "_".join(str(width) for width in vars(formula).values() if isinstance(width, int))
    staged.__name__ = function.__name__ = function.__qualname__ = f"own_{formula.expression.digest}_{widths}"
    body, records = kernel()(staged), (from_dtype(record_dtype(record, dtype)) for record in (Job, Instruction))
    return exported(function, *records, types.CPointer(from_dtype(dtype)), *[types.int64] * len(Chunk._fields))


def _activate(formula: Elementwise, rows: Value, columns: Any, source: Matrix, target: Matrix, slopes: Matrix) -> None:
    for row in span(rows):
        for column in source.vectors(columns):
            (value, slope), real = formula(source.load(row, column)), source.real(column, columns)
            target.store(row, column, np.where(real, value, 0))
            with when(slopes.exists):
                slopes.store(row, column, np.where(real, slope, 0))


def _score(
    loss: RowLoss,
    job: Job,
    op: Instruction,
    chunk: Chunk,
    spare: Pointer,
    outputs: Matrix,
    targets: Matrix,
    deltas: Matrix,
) -> None:
    """A vector takes a run of rows, so that slices and sums along a row need no shuffles. Columns wait in `spare`."""
    lanes, per_row = outputs.lanes, 1 / chunk.batch_rows.astype(outputs.dtype)
    room = -(-loss.outputs // lanes) * lanes
    gradient, by_name = (
        Matrix(spare, lanes),
        {"output": Matrix(spare + room * lanes, lanes), "y": Matrix(spare + 2 * room * lanes, lanes)},
    )
    losses, weights = (stack_array(lanes, outputs.dtype) for _ in range(2))

    def add(column: Any, value: Any) -> None:
        gradient.store(column, 0, gradient.load(column, 0) + value)

    for top in span(chunk.mine, lanes):
        count = np.minimum(chunk.mine - top, lanes)
        run = [top + np.minimum(lane, count - 1) for lane in range(lanes)]  # a short run repeats its last row
        for matrix, width, name in ((outputs, loss.outputs, "output"), (targets, loss.targets, "y")):
            for column in matrix.vectors(width):
                for lane, vector in enumerate(transposed([matrix.load(row, column) for row in run])[:width]):
                    by_name[name].store(column + lane, 0, vector)
        for column in span(room):
            gradient.store(column, 0, outputs.splat(0))

        losses[0] = loss.emit(lambda name, column: by_name[name].load(column, 0), add, outputs.splat(0))
        for lane in span(count):
            weight = row_weight(job, op, chunk.position + top + lane)
            weights[lane] = weight * per_row
            tally(job, chunk.first + top + lane, op.reported * weight * losses[lane])
        for column in deltas.vectors(loss.outputs):
            columns = [
                gradient.load(column + lane, 0) if lane < loss.outputs else outputs.splat(0) for lane in range(lanes)
            ]
            for row, vector in zip(run, transposed(columns), strict=True):
                deltas.store(row, column, vector * weights[row - top])
