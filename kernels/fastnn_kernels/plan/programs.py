"""Whole programs: a training step, a pass that predicts or scores, and one that differentiates."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from .batching import Batching
from .layout import Layout, Segment
from .lowering import Link, Lowering, Mode, Scratch
from .ops import NONE, Kind, Op, Operand, StatisticsRow, Treatment, padded
from .pairing import paired
from .stages import Affine, Form, Normalization, Objective

BARRIER = Op(Kind.BARRIER)
DIVISIBLE_WEIGHTS = 1 << 16  # enough to pay for two more barriers
BATCH_WIDE = (Kind.MOMENTS, Kind.NORM_GRADIENT)  # what follows them needs every row of the batch


class Program(NamedTuple):
    """Sweeps, each run on every chunk of a batch, and then the operations that close the batch."""

    ops: list[Op]
    bounds: list[int]  # sweep i is ops[bounds[i]:bounds[i + 1]]
    batching: Batching
    tallies: int  # partial sums of the loss: one for each row of a chunk, then the penalties'
    sums: tuple[Op, ...] = ()  # what each sweep of an exchanged step adds up

    @property
    def sweeps(self) -> int:
        return len(self.bounds) - 1


def assemble(sweeps: list[list[Op]], closing: list[Op], batching: Batching) -> Program:
    ops, tallies = [op for sweep in sweeps for op in sweep], batching.chunk_rows
    for op in closing:
        ops.append(op._replace(treatment=op.treatment._replace(tally=tallies)))
        tallies += op.depth if op.treatment.decay else 0
    return Program(ops, [0, *accumulate(map(len, sweeps))], batching, tallies)


def inference(
    layout: Layout, scratch: Scratch, chunk_rows: int, form: Form, depth: int | None, objective: Objective | None
) -> Program:
    """Writes the output of the first `depth` stages, and tallies `objective`. Either may be None."""
    net = Lowering(layout, scratch, chunk_rows, form, Mode.INFERENCE)
    ops, reached = net.gather(), 0
    if objective:
        reached = len(layout.stages) - objective.from_logits
        ops += net.forward(0, reached) + net.loss(objective)
    if depth is not None:
        ops += net.forward(reached, depth) + net.scatter()
    return assemble([ops], [], Batching(1, 1, chunk_rows))


def derivatives(layout: Layout, scratch: Scratch, chunk_rows: int, form: Form) -> Program:
    """Writes a row of derivatives by the inputs for each output in turn, from one pass forward."""
    net = Lowering(layout, scratch, chunk_rows, form, Mode.DERIVATIVES)
    ops = net.gather() + net.forward(0, len(layout.stages))
    backward, last = list(net.backward()), net.signal
    for output in range(last.width):
        ops += [Op(Kind.SELECT, last.width, target=last.deltas, position=output), *backward]
        ops.append(Op(Kind.SCATTER, layout.inputs, source=net.inputs.deltas, position=output * layout.inputs))
    return assemble([ops], [], Batching(1, 1, chunk_rows))


def training_step(layout: Layout, scratch: Scratch, batching: Batching, form: Form, objective: Objective) -> Program:
    net = Lowering(layout, scratch, batching.chunk_rows, form, Mode.TRAINING)
    passes = [
        *net.gather(),
        *net.forward(0, len(layout.stages) - objective.from_logits),
        *net.loss(objective),
        *net.backward(),
    ]
    learning = [op for link in net.links for op in _learning(net, link)]
    # One more number after the gradient travels with it between processes.
    gradients = scratch.take(batching.gradients * layout.size + scratch.stride(1))
    if form.sparse:
        weights = net.links[0].segments[0]
        place = gradients if batching.gradients else scratch.take(weights.rows * weights.stride)
        gradient, learning[0] = _from_sparse_rows(learning[0], Operand(place, weights.stride), weights.transposed)
        passes += [BARRIER, gradient, BARRIER]
    if batching.gradients:
        learning = [op for whole in learning for op in _by_shards(whole, net, gradients, batching.gradients)]
    elif batching.chunk_rows == 1:
        learning = [_from_one_row(op) for op in learning]
    summing, closing = ([op for op in learning if (op.kind == Kind.GRADIENT) == sums] for sums in (True, False))
    rounding: list[Op] = []
    if form.bfloat16:
        (pairs, passes), (summed, summing), (closed, closing) = (
            paired(ops, scratch, batching.chunk_rows) for ops in (passes, summing, closing)
        )
        passes, rounding = [*pairs, BARRIER, *passes], [*summed, *closed, BARRIER]
    if batching.gradients > 1:
        passes += summing
    else:  # what follows reads every member's rows
        passes = [op._replace(divisible=_is_large(op)) for op in passes]
        passes += [BARRIER, *rounding, *summing] + [BARRIER] * bool(summing)

    # The update reads every member's shards, and they all read its weights.
    closing = [BARRIER] * (batching.gradients > 1) + [*closing, BARRIER]
    program = assemble(_sweeps(passes, batching) + [[]] * batching.exchanged, closing, batching)
    whole = Op(Kind.GRADIENT, layout.size, target=Operand(gradients))
    return program._replace(sums=(*(op for op in passes if op.kind in BATCH_WIDE), whole))


def _is_large(op: Op) -> bool:
    return op.kind in (Kind.PRODUCT, Kind.DOTS) and op.depth * op.columns >= DIVISIBLE_WEIGHTS


def _learning(net: Lowering, link: Link) -> Iterator[Op]:
    """The operations that change a stage's parameters, when the whole batch is at hand."""

    def learn(segment: Segment, left: Operand, right: Operand, treatment: Treatment) -> Op:
        op = Op(Kind.LEARN, segment.columns, segment.rows, source=left, deltas=right)
        return op._replace(weights=net.parameter(segment), treatment=treatment)

    match link.stage:
        case Affine(bias=bias, l1=l1, l2=l2, trainable=trainable):
            sides = (link.before.values, link.after.deltas)
            left, right = reversed(sides) if link.segments[0].transposed else sides
            yield learn(link.segments[0], left, right, Treatment(rate=trainable, decay=1.0, l1=l1, l2=l2))
            if bias:
                yield learn(link.segments[1], Operand(net.scratch.one), link.after.deltas, Treatment(rate=trainable))
        case Normalization(width=width, momentum=momentum):
            op = Op(Kind.UPDATE, width, weights=net.parameter(link.segments[0]), statistics=link.statistics)
            yield op._replace(depth=2, deltas=link.statistics.row(StatisticsRow.GAIN_GRADIENT))
            yield op._replace(kind=Kind.TRACK, settings=padded((1 - momentum,)))


def _by_shards(op: Op, net: Lowering, gradients: int, shards: int) -> Iterator[Op]:
    """A LEARN as a gradient for each shard, and an update by their sum."""
    if op.kind == Kind.LEARN:
        gradient = Operand(gradients + op.weights.start, op.weights.stride)
        op = op._replace(shards=shards, shard_stride=net.layout.size)
        yield op._replace(kind=Kind.GRADIENT, target=gradient)
        op = op._replace(kind=Kind.UPDATE, source=NONE, deltas=gradient)
    yield op


def _from_sparse_rows(op: Op, gradient: Operand, transposed: bool) -> tuple[Op, Op]:
    """The first layer's LEARN as a gradient, and an update by it."""
    op = op._replace(source=NONE, deltas=op.source if transposed else op.deltas, transposed=transposed)
    return op._replace(kind=Kind.SPARSE_GRADIENT, target=gradient), op._replace(kind=Kind.UPDATE, deltas=gradient)


def _from_one_row(op: Op) -> Op:
    """One row's gradient is an outer product, which the update forms as it goes."""
    return op._replace(kind=Kind.UPDATE, deltas=op.deltas._replace(stride=0)) if op.kind == Kind.LEARN else op


def _sweeps(passes: list[Op], batching: Batching) -> list[list[Op]]:
    sweeps, current, rowwise = [], list[Op](), list[Op]()
    for op in passes:
        if op.kind not in BATCH_WIDE:
            current.append(op)
            rowwise.append(op)
            continue
        current += [BARRIER, op, BARRIER]
        if batching.chunks > 1:  # the batch's signals do not fit in memory, so the next sweep recomputes them
            sweeps.append([earlier._replace(reported=0) for earlier in current])
            current = list(rowwise)
        elif batching.exchanged:
            sweeps.append(current)
            current = []
    return [*sweeps, current]
