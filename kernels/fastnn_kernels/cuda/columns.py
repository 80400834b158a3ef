"""A stage of sums over the batch: batch norm's statistics, and each parameter's gradient with its update."""

import functools
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from ..formulas import normalization, updates
from ..graph import operations as ops
from ..graph import steps
from ..graph.tensors import Mode, Operation, Tensor
from ..staging import when
from .block import QUAD, int32, loop, quads
from .lowering import ClippedUpdate, StoredGradient
from .schedule import ColumnStage, StepSchedule
from .step import StagedStep
from .sums import Sum, compute, folded, zero_quads
from .tuning import ceiling, power_of_two
from .update import Updater

LEAST_ITEMS = 8  # of a task
Finish = Callable[[Any, Any, list[Any]], None]  # takes (row, column, the quads from there down)


class Tiling(NamedTuple):
    """A matrix in items of `height` quads, `down` by `across` of them; and the items of a task, likewise."""

    height: int
    down: int
    across: int
    task_down: int
    task_across: int

    @property
    def tasks(self) -> int:
        return ceiling(self.down, self.task_down) * ceiling(self.across, self.task_across)


def tilings(stage: ColumnStage, schedule: StepSchedule) -> list[Tiling]:
    """Tasks are as square as they can be, which loads the least."""
    operations: list[Any] = stage.operations
    shapes = [(y.width,) if op.spans_batch else op.parameter.shape for y, op in operations]
    grids = [(QUAD, *map(quads, shape)) if len(shape) == 2 else (1, 1, quads(*shape)) for shape in shapes]
    threads = schedule.geometry.threads
    if schedule.geometry.alone:
        return [Tiling(height, down, across, down, across) for height, down, across in grids]
    # Small tasks leave threads to share a sum over the batch. Where there is no such sum, each thread has an item.
    sums = [_has_sum(op, schedule) for _, op in stage.operations]
    summed = sum(down * across for (_, down, across), has_sum in zip(grids, sums, strict=True) if has_sum)
    share, made = max(LEAST_ITEMS, power_of_two(ceiling(summed, schedule.tuning.update_blocks))), []
    for (height, down, across), has_sum in zip(grids, sums, strict=True):
        items = min(share if height > 1 else LEAST_ITEMS, threads) if has_sum else threads
        task_across = min(across, 1 << items.bit_length() // 2 if height > 1 else items)
        made.append(Tiling(height, down, across, min(down, items // task_across), task_across))
    return made


def _has_sum(op: Operation, schedule: StepSchedule) -> bool:
    gradient = schedule.operations[op.slope] if isinstance(op, steps.Update) else None
    return op.spans_batch or isinstance(gradient, ops.WeightGradient | ops.EncodedGradient | ops.ColumnSums)


class ColumnTask:
    """One block's part of a matrix."""

    def __init__(self, step: StagedStep, tiling: Tiling, number: Any) -> None:
        self.step, self.tiling, self.items = step, tiling, tiling.task_down * tiling.task_across
        tasks_across = ceiling(tiling.across, tiling.task_across)
        self.top, self.left = number // tasks_across * tiling.task_down, number % tasks_across * tiling.task_across

    def each(self, values: Callable[[Any, Any], list[Any]], finish: Finish) -> Sum:
        """Hands `values(row, column)` to `finish`, with no sum."""
        return self._sum(self.tiling.height, 1, lambda row, column, part: values(row, column), finish)

    def over_batch(self, height: int, terms: Callable[[Any, Any], Callable[[Any], list[Any]]], finish: Finish) -> Sum:
        """Hands `finish` the sums of `terms(row, column)(example)` over the batch."""
        step = self.step
        slices = 1 if step.geometry.alone else min(step.tuning.slices, step.block.threads // self.items)

        def partial(row: Any, column: Any, part: Any) -> list[Any]:
            totals, terms_of = zero_quads(height, step.dtype), terms(row, column)
            for example in loop(step.rows, slices, start=part, unroll=step.unroll):
                for total, term in zip(totals, terms_of(example), strict=True):
                    total.value += term
            return [total.value for total in totals]

        return self._sum(height, slices, partial, finish)

    def _sum(self, height: int, slices: int, partial: Callable[..., list[Any]], finish: Finish) -> Sum:
        tiling = self.tiling

        def place(item: Any) -> tuple[Any, Any]:
            return self.top + item // tiling.task_across, self.left + item % tiling.task_across

        def clamped(item: Any, part: Any) -> list[Any]:
            down, across = place(item)
            down, across = np.minimum(down, tiling.down - 1), np.minimum(across, tiling.across - 1)
            return partial(down * tiling.height, across * QUAD, part)

        def guarded(item: Any, first: Any, totals: list[Any]) -> None:
            down, across = place(item)
            with when((down < tiling.down) & (across < tiling.across)):
                finish(down * tiling.height + first, across * QUAD, totals)

        return Sum(self.items, height, slices, clamped, guarded)


def emit_columns(stage: ColumnStage, step: StagedStep) -> None:
    block, parts = step.block, list(zip(stage.operations, tilings(stage, step.schedule), strict=True))
    updater = Updater(step)
    if step.geometry.alone:  # all at once, on different warps
        works = [column_sums(op, result, ColumnTask(step, tiling, int32(0)), updater) for (result, op), tiling in parts]
        for together in zip_longest(*works):
            compute(block, list(filter(None, together)), step.dtype)
        return
    for task in block.tasks(sum(tiling.tasks for _, tiling in parts)):
        first = 0
        for (result, op), tiling in parts:
            with when((task >= first) & (task < first + tiling.tasks)):
                for work in column_sums(op, result, ColumnTask(step, tiling, task - first), updater):
                    compute(block, [work], step.dtype)
            first += tiling.tasks


@functools.singledispatch
def column_sums(op: Operation, result: Tensor, task: ColumnTask, updater: Updater) -> Iterator[Sum]:
    """An operation's sums. Each is finished before the next begins."""
    raise NotImplementedError(f"CUDA has no {type(op).__name__}")


@column_sums.register
def _moments(op: ops.Moments, result: Tensor, task: ColumnTask, updater: Updater) -> Iterator[Sum]:
    step = task.step
    x, moments, count = step.tensor(op.x), step.tensor(result), step.real(step.rows)
    tracks = [
        each for each in step.schedule.operations.values() if isinstance(each, ops.Track) and each.moments == result
    ]

    def gaps(row: Any, column: Any) -> Callable[[Any], list[Any]]:
        origin = x.load(0, column)  # so that a large offset costs no digits
        return lambda example: [x.load(example, column) - origin]

    def squares(row: Any, column: Any) -> Callable[[Any], list[Any]]:
        mean = moments.load(2, column)
        return lambda example: [(gap := x.load(example, column) - mean) * gap]

    def keep_mean(row: Any, column: Any, totals: list[Any]) -> None:
        moments.store(2, column, x.load(0, column) + totals[0] / count)

    def keep_both(row: Any, column: Any, totals: list[Any]) -> None:
        both = [moments.load(2, column), totals[0] / count]
        if step.schedule.graph.mode == Mode.CALIBRATION:  # they are of all the batches so far
            share = count / (step.real(step.first) + count)
            merged = normalization.merged(moments.load(0, column), moments.load(1, column), *both, share)  # type: ignore[call-arg]
            both = [np.where(step.first == 0, *pair) for pair in zip(both, merged, strict=True)]
        for index, value in enumerate(both):
            moments.store(index, column, value)
        for track in tracks:
            masses, blend = step.parameter(track.mass), step.real(track.blend)
            mass = masses.load(0, column)
            for average, value in zip(map(step.parameter, (track.mean, track.variance)), both, strict=True):
                tracked, new_mass = normalization.tracked(average.load(0, column), value, mass, blend)
                average.store(0, column, tracked)
            masses.store(0, column, new_mass)

    yield task.over_batch(1, gaps, keep_mean)
    yield task.over_batch(1, squares, keep_both)


@column_sums.register
def _normalize_sums(op: ops.NormalizeSums, result: Tensor, task: ColumnTask, updater: Updater) -> Iterator[Sum]:
    dy, x, moments, sums = map(task.step.tensor, (op.dy, op.x, op.moments, result))

    def terms(row: Any, column: Any) -> Callable[[Any], list[Any]]:
        mean, inverse = (
            moments.load(0, column),
            normalization.inverse_deviation(moments.load(1, column), op.forward.epsilon),
        )

        def of(example: Any) -> list[Any]:
            slope = dy.load(example, column)
            return [slope * normalization.standardized(x.load(example, column), mean, inverse), slope]

        return of

    def keep(row: Any, column: Any, totals: list[Any]) -> None:
        for number, total in enumerate(totals):
            sums.store(row + number, column, total)

    yield task.over_batch(2, terms, keep)


@column_sums.register
def _penalize(op: steps.Penalize, result: Tensor, task: ColumnTask, updater: Updater) -> Iterator[Sum]:
    step, (_, l1, l2) = task.step, task.step.settings(op.parameter.name)

    def tally(row: Any, column: Any, weights: list[Any]) -> None:
        step.tally(folded([updates.penalty(quad, l1, l2)[0] for quad in weights]).reduce() * step.real(step.rows))

    yield _stored(task, step.parameter(op.parameter), tally)


@column_sums.register
def _update(op: steps.Update, result: Tensor, task: ColumnTask, updater: Updater) -> Iterator[Sum]:
    slope = task.step.schedule.operations[op.slope]
    yield gradient_sum(slope, op, task, functools.partial(updater.learn, op.parameter))


@column_sums.register
def _clipped_update(op: ClippedUpdate, result: Tensor, task: ColumnTask, updater: Updater) -> Iterator[Sum]:
    yield _stored(task, task.step.gradient(op.parameter), functools.partial(updater.apply_clipped, op.parameter))


def _stored(task: ColumnTask, matrix: Any, finish: Finish) -> Sum:
    return task.each(lambda row, column: [matrix.at(row, column).load(i) for i in range(task.tiling.height)], finish)


@functools.singledispatch
def gradient_sum(op: Operation, update: steps.Update, task: ColumnTask, finish: Finish) -> Sum:
    raise NotImplementedError(f"CUDA has no {type(op).__name__} as a parameter's gradient")


@gradient_sum.register
def _weight_gradient(op: ops.WeightGradient, update: steps.Update, task: ColumnTask, finish: Finish) -> Sum:
    def terms(row: Any, column: Any) -> Callable[[Any], list[Any]]:
        x, dy = task.step.tensor(op.x).at(0, row), task.step.tensor(op.dy).at(0, column)

        def outer_product(example: Any) -> list[Any]:
            inputs, slopes = x.load(example), dy.load(example)
            return [inputs.shuffle([lane] * QUAD) * slopes for lane in range(QUAD)]

        return outer_product

    return task.over_batch(QUAD, terms, finish)


@gradient_sum.register
def _sums_of_columns(op: ops.ColumnSums, update: steps.Update, task: ColumnTask, finish: Finish) -> Sum:
    x = task.step.tensor(op.x)
    return task.over_batch(1, lambda row, column: lambda example: [x.load(example, column)], finish)


@gradient_sum.register
def _row(op: ops.Row, update: steps.Update, task: ColumnTask, finish: Finish) -> Sum:
    return _stored(task, task.step.tensor(op.x).at(op.index, 0), finish)


@gradient_sum.register
def _stored_gradient(op: StoredGradient, update: steps.Update, task: ColumnTask, finish: Finish) -> Sum:
    return _stored(task, task.step.gradient(update.parameter), finish)
