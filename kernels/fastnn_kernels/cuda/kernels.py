"""The kernels, put together from the stages: one for each stage, or one for a whole fit."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..formulas.stopping import LIVE
from ..memory import record_dtype
from ..staging import Variable, loop_while, span, when
from . import epochs
from .block import Block, Kernel, int32, loop
from .columns import emit_columns, tilings
from .encoded import emit_sums, sums_tasks
from .records import DeviceJob, Fields
from .rows import emit_rows
from .schedule import BlasStage, ColumnStage, NormStage, RowStage, StepSchedule, StepShape, SumsStage
from .step import StagedStep, state_of
from .tuning import ceiling
from .update import emit_norm, norm_blocks

KEPT_SHAPES = 256
JOB_BYTES = record_dtype(DeviceJob).itemsize

schedule_for = functools.lru_cache(KEPT_SHAPES)(StepSchedule)


class StageKind(NamedTuple):
    emit: Callable[[Any, StagedStep], None]
    tasks: Callable[[Any, StepSchedule, int], int]  # for a batch of so many rows


KINDS = {
    RowStage: StageKind(emit_rows, lambda stage, schedule, rows: ceiling(rows, schedule.geometry.rows)),
    ColumnStage: StageKind(emit_columns, lambda stage, schedule, rows: sum(t.tasks for t in tilings(stage, schedule))),
    SumsStage: StageKind(emit_sums, sums_tasks),
    NormStage: StageKind(
        lambda stage, step: emit_norm(step), lambda stage, schedule, _: norm_blocks(schedule.geometry)
    ),
}


@functools.lru_cache(KEPT_SHAPES)
def stage_kernels(schedule: StepSchedule, traversal: str) -> dict[Any, Kernel]:
    """Each takes the number of a batch. In training that counts from `job.batch`, so a graph can be replayed."""

    def emit(stage: Any, block: Block, address: Any, batch: Any) -> None:
        job = Fields.at(block, address, DeviceJob)
        batch = batch + int32(job.batch) if traversal == "training" else batch
        step = StagedStep(schedule, block, job, getattr(job, traversal), batch)
        if isinstance(stage, ColumnStage):  # only these change the state, which a verdict makes final
            with when(epochs.is_running(job)):
                emit_columns(stage, step)
        else:
            KINDS[type(stage)].emit(stage, step)

    def kernel(stage: Any) -> Kernel:
        name, geometry = f"{traversal}_{type(stage).__name__}", schedule.geometry
        shared_size = schedule.shared_size if isinstance(stage, RowStage) else geometry.partials_size
        return Kernel(name, functools.partial(emit, stage), geometry.threads, shared_size * schedule.dtype.itemsize)

    return {stage: kernel(stage) for stage in schedule.stages if not isinstance(stage, BlasStage)}


class EpochKernels(NamedTuple):
    begin: Kernel
    advance: Kernel  # by a number of batches
    collect: Kernel
    decide: Kernel
    save: Kernel


@functools.cache
def epoch_kernels(dtype: np.dtype, threads: int) -> EpochKernels:
    """They serve every network."""

    def begin(block: Block, job: Any, _: Any) -> None:
        for thread in block.phase():
            with when((block.index == 0) & (thread == 0)):
                job.slot = LIVE  # the state is about to change, so `save` must no longer copy it
        epochs.draw_order(block, job)

    def advance(block: Block, job: Any, batches: Any) -> None:
        for _ in block.phase():
            for _ in block.share(1):
                job.batch += batches.astype(np.int64)

    def kernel(name: str, emit: Callable[[Block, Any, Any], None]) -> Kernel:
        return Kernel(name, lambda block, at, n: emit(block, Fields.at(block, at, DeviceJob), n), threads, 8 * threads)

    return EpochKernels(
        kernel("begin", begin),
        kernel("advance", advance),
        kernel("collect", lambda block, job, _: epochs.collect(block, job, block.memory(job.state, dtype))),
        kernel("decide", lambda block, job, _: epochs.decide(block, job)),
        kernel("save", lambda block, job, _: epochs.save(block, job, block.memory(job.state, dtype))),
    )


@functools.lru_cache(KEPT_SHAPES)
def fit_kernel(*shapes: tuple[str, StepShape]) -> Kernel:
    """Each block takes its own job on by a number of steps. `shapes` has the training, and what follows an epoch."""
    schedules = {traversal: schedule_for(shape) for traversal, shape in shapes}
    training = schedules["training"]

    def emit(block: Block, jobs: Any, steps: Any) -> None:
        job, block = Fields.at(block, jobs + block.index.astype(np.int64) * JOB_BYTES, DeviceJob), block.alone()
        home, state = block.memory(job.state, training.dtype), state_of(training, block, job)

        def traverse(traversal: str, first: Any, stop: Any) -> None:
            schedule = schedules[traversal]
            for sweep in loop(schedule.sweeps) if schedule.sweeps > 1 else [int32(0)]:
                for batch in span(stop, start=first):
                    step = StagedStep(schedule, block, job, getattr(job, traversal), batch)
                    for stage in schedule.stages:
                        with when(schedule.runs_in(stage, sweep)):
                            KINDS[type(stage)].emit(stage, step)

        if training.geometry.state_size:
            epochs.copy(block, state, home, job.state_size)
        left = Variable(steps.astype(np.int64))
        for _ in loop_while(lambda: (left.value > 0) & (job.epoch < job.epochs) & epochs.is_running(job)):
            first, batches = job.batch, job.training.batches
            stop = np.minimum(batches, first + left.value)
            left.value -= stop - first
            with when(first == 0):
                epochs.draw_order(block, job)
            traverse("training", first, stop)
            for _ in block.phase():
                for _ in block.share(1):
                    job.batch = stop
            with when(stop == batches):
                for traversal in list(schedules)[1:]:
                    traverse(traversal, 0, getattr(job, traversal).batches)
                epochs.collect(block, job, state)
                epochs.decide(block, job)
                epochs.save(block, job, state)
        if training.geometry.state_size:
            epochs.copy(block, home, state, job.state_size)

    shared_size = max(schedule.shared_size for schedule in schedules.values())
    return Kernel("whole_fit", emit, training.geometry.threads, shared_size * training.dtype.itemsize)
