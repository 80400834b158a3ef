"""A graph's instructions in the order that a team runs them, with its barriers."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from ...graph.tensors import Graph
from .batching import Batching, Form
from .instructions import BARRIER, NONE, Instruction, Opcode, Operand
from .lowering import Lowering, Scratch
from .pairing import paired

DIVISIBLE_WEIGHTS = 1 << 16  # enough to pay for two more barriers
BATCH_WIDE = (Opcode.MOMENTS, Opcode.NORM_GRADIENT)  # what follows them needs every row of the batch


class Schedule(NamedTuple):
    """Sweeps, each run on every chunk of a batch, and then the instructions that close the batch."""

    ops: list[Instruction]
    bounds: list[int]  # sweep i is ops[bounds[i]:bounds[i + 1]]
    tallies: int  # partial sums of the loss: one for each row of a chunk, then the penalties'
    sums: list[Instruction]  # what each sweep of an exchanged batch adds up


def forward_only(graph: Graph, scratch: Scratch, batching: Batching, form: Form) -> Schedule:
    """For a graph that learns nothing."""
    lowered = Lowering(graph, scratch, batching.chunk_rows, form.sparse)
    passes, closing = _for_each_output(lowered.passes), lowered.closing
    return _assembled(passes, closing, batching, [op for op in passes if op.code in BATCH_WIDE])


def training(graph: Graph, scratch: Scratch, batching: Batching, form: Form) -> Schedule:
    lowered, size = Lowering(graph, scratch, batching.chunk_rows, form.sparse), graph.layout.size
    # One more number after the gradient travels with it between processes.
    passes, gradients = lowered.passes, scratch.take(batching.gradients * size + scratch.stride(1))
    learning: list[Instruction] = []
    for op in (closing_ops := iter(lowered.closing)):
        if op.code == Opcode.ENCODED_GRADIENT or (op.code == Opcode.LEARN and NONE in (op.source, op.deltas)):
            gradient, update = _from_sparse_rows(op) if op.code == Opcode.LEARN else (op, next(closing_ops))
            if form.bare_sgd and not (batching.gradients or op.group.l1 or op.group.l2):
                learning.append(gradient._replace(code=Opcode.SPARSE_DESCENT))
                continue
            start, stride = update.weights
            stored = Operand(gradients + start if batching.gradients else scratch.take(update.depth * stride), stride)
            passes += [BARRIER, gradient._replace(target=stored), BARRIER]
            learning.append(update._replace(deltas=stored))
        elif op.code != Opcode.LEARN:
            learning.append(op)
        elif batching.gradients:
            learning += _by_shards(op._replace(shards=batching.gradients, shard_stride=size), gradients)
        else:
            learning.append(_from_one_row(op) if batching.chunk_rows == 1 else op)
    summing, closing = ([op for op in learning if (op.code == Opcode.GRADIENT) == sums] for sums in (True, False))
    closing = _clipped(closing, scratch) if form.clips else closing

    rounding: list[Instruction] = []
    if form.bfloat16:
        (pairs, passes), (summed, summing), (closed, closing) = (
            paired(ops, scratch, batching.chunk_rows) for ops in (passes, summing, closing)
        )
        passes, rounding = [*pairs, BARRIER, *passes], [*summed, *closed, BARRIER]
    if batching.gradients > 1:  # the update reads every member's shards
        passes, closing = passes + summing, [BARRIER, *closing]
    else:  # what follows reads every member's rows
        passes = [op._replace(divisible=_is_large(op)) for op in passes]
        passes += [BARRIER, *rounding, *summing] + [BARRIER] * bool(summing)

    sums = [op for op in passes if op.code in BATCH_WIDE]
    sums.append(Instruction(Opcode.GRADIENT, size, target=Operand(gradients)))
    return _assembled(passes, [*closing, BARRIER], batching, sums)  # every member reads the new weights


def _assembled(
    passes: list[Instruction], closing: list[Instruction], batching: Batching, sums: list[Instruction]
) -> Schedule:
    sweeps = _sweeps(passes, batching) + [[]] * batching.exchanged
    ops, tallies = [op for sweep in sweeps for op in sweep], batching.chunk_rows
    for op in closing:
        ops.append(op._replace(group=op.group._replace(tally=tallies)))
        tallies += op.depth if op.group.decay and op.code not in (Opcode.SQUARES, Opcode.SPARSE_DESCENT) else 0
    return Schedule(ops, [0, *accumulate(map(len, sweeps))], tallies, sums)


def _sweeps(passes: list[Instruction], batching: Batching) -> list[list[Instruction]]:
    sweeps, current, rowwise = [], list[Instruction](), list[Instruction]()
    for position, op in enumerate(passes, 1):
        if op.code not in BATCH_WIDE:
            current.append(op)
            rowwise.append(op)
            continue
        current += [BARRIER, op, BARRIER]
        if position < len(passes) and batching.chunks > 1:  # a batch's signals do not fit, so they are made again
            sweeps.append([earlier._replace(reported=0) for earlier in current])
            current = list(rowwise)
        elif position < len(passes) and batching.exchanged:
            sweeps.append(current)
            current = []
    return [*sweeps, current]


def _for_each_output(passes: list[Instruction]) -> list[Instruction]:
    """The way back from a SELECT to its SCATTER is taken once for each column, in the same scratch."""
    start = next((position for position, op in enumerate(passes) if op.code == Opcode.SELECT), None)
    if start is None:
        return passes
    (select, *backward, scatter), passes = passes[start:], passes[:start]
    for column in range(select.columns):
        passes += [select._replace(position=column), *backward, scatter._replace(position=column * scatter.columns)]
    return passes


def _clipped(closing: list[Instruction], scratch: Scratch) -> list[Instruction]:
    """Each row's squares have a place of their own, so the norm does not depend on the team."""
    updates = [op for op in closing if op.code == Opcode.UPDATE]
    *firsts, rows = accumulate((op.depth for op in updates), initial=0)
    sums = scratch.matrix(1, rows)
    squares = [
        op._replace(code=Opcode.SQUARES, target=Operand(sums.start + first, 1))
        for op, first in zip(updates, firsts, strict=True)
    ]
    return [*squares, BARRIER, Instruction(Opcode.CLIP, rows, source=sums), *closing]


def _is_large(op: Instruction) -> bool:
    return op.code in (Opcode.PRODUCT, Opcode.DOTS) and op.depth * op.columns >= DIVISIBLE_WEIGHTS


def _by_shards(op: Instruction, gradients: int) -> Iterator[Instruction]:
    """A LEARN as a gradient for each shard, and an update by their sum."""
    gradient = Operand(gradients + op.weights.start, op.weights.stride)
    yield op._replace(code=Opcode.GRADIENT, target=gradient)
    yield op._replace(code=Opcode.UPDATE, source=NONE, deltas=gradient)


def _from_sparse_rows(op: Instruction) -> tuple[Instruction, Instruction]:
    """The first layer's LEARN as a gradient, and an update by it."""
    transposed = op.deltas == NONE
    op = op._replace(source=NONE, deltas=op.source if transposed else op.deltas, transposed=transposed)
    return op._replace(code=Opcode.SPARSE_GRADIENT), op._replace(code=Opcode.UPDATE)


def _from_one_row(op: Instruction) -> Instruction:
    """One row's gradient is an outer product, which the update forms as it goes."""
    return op._replace(code=Opcode.UPDATE, deltas=op.deltas._replace(stride=0))
