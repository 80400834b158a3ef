"""Whole epochs in compiled code: the order of rows, the passes over them, and what is decided after.

The passes are jobs, which the interpreter runs by its address, so this is compiled once for both dtypes.
A run of epochs is one run of ticks. It can be cut anywhere, and each slice may have another team.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload

from ..formulas import stopping as rules
from ..formulas.hashing import GOLDEN
from ..formulas.stopping import LIVE, Counters, Stopping, Verdict
from ..staging import Pointer, Value, builder, kernel
from .compilation import entry, inner
from .job import TALLY_STRIDE, Job, job_at, reader
from .scanning import bounded_at, doubles
from .shuffle import permute
from .system import observe
from .team import barrier, turns_taken

PASSES = 3
LARGEST_SINGLE, LARGEST_DOUBLE = (float(np.finfo(kind).max) for kind in (np.float32, np.float64))

for _rule in (rules.diagnose, rules.free_slot, rules.slot_after_epoch, rules.accept, rules.observe):
    inner(_rule)


def _select(condition: Any, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


# Numba's `np.where` would allocate an array.
overload(rules.select, strict=False, jit_options={"_nrt": False})(lambda *_: _select)


class State(NamedTuple):
    """What training changes, and the slots for its copies. A copy has the parameters, the counters and the moments."""

    parameters: int
    parameter_bytes: int
    optimizer: int  # `Counters` on a cache line, and then the moments
    optimizer_bytes: int
    counter_bytes: int
    double: int  # whether the numbers are float64
    slots: int
    slot_bytes: int


class Epochs(NamedTuple):
    """A request to train. Each epoch's passes are training, calibration and measuring, of which two may be absent."""

    state: State
    stopping: int
    jobs: tuple[int, int, int]
    # Each pass's ticks, and for how many of the run's ticks each counts, so that those take about equally long.
    ticks: tuple[int, int, int]
    costs: tuple[int, int, int]
    epoch_ticks: int
    rates: int  # float64: one for each step, or one for all
    shuffle_grid: tuple[int, int]  # zeros, unless the order of rows is drawn here
    positions: int  # int64: each epoch's order, if it is given
    rows: int  # int64: the row at each position; 0 if they are the same
    losses: int  # float64, to be written: each epoch's own loss, and the one measured after it


epochs_at, state_at, stopping_at, counters_at = map(reader, (Epochs, State, Stopping, Counters))


@kernel()
def _call(interpreter: Value, job: Value, spare: Value, member: Value, size: Value, first: Value, stop: Value) -> None:
    word = ir.IntType(64)
    function = builder().inttoptr(interpreter.llvm, ir.FunctionType(ir.VoidType(), [word] * 6).as_pointer())
    builder().call(function, [number.astype(np.int64).llvm for number in (job, spare, member, size, first, stop)])


@inner
def run_alone(job: int, spare: int, ticks: int) -> None:
    _call(job_at(job).interpreter, job, spare, 0, 1, 0, ticks)


@kernel()
def copy_bytes(target: Value, source: Value, count: Value) -> None:
    cgutils.raw_memcpy(builder(), Pointer.at(target, np.uint8).llvm, Pointer.at(source, np.uint8).llvm, count.llvm, 1)


@kernel(types.CPointer(types.int64))
def _integers(place: Value) -> Pointer:
    return Pointer.at(place, np.int64)


@inner
def save(state: State, slot: int) -> None:
    copy = state.slots + slot * state.slot_bytes
    copy_bytes(copy, state.parameters, state.parameter_bytes)
    copy_bytes(copy + state.parameter_bytes, state.optimizer, state.optimizer_bytes)


@inner
def is_finite(state: State) -> bool:
    double, moments = state.double != 0, state.optimizer + state.counter_bytes
    shift, largest = (3, LARGEST_DOUBLE) if double else (2, LARGEST_SINGLE)
    finite = bounded_at(state.parameters, state.parameter_bytes >> shift, double, largest)
    return finite and bounded_at(moments, (state.optimizer_bytes - state.counter_bytes) >> shift, double, largest)


@inner
def take_loss(job: Job) -> float:
    """The mean over the job's rows. Its tallies start again."""
    tallies, total = doubles(job.tallies), 0.0
    for index in range(job.tally_count):
        total, tallies[index * TALLY_STRIDE] = total + tallies[index * TALLY_STRIDE], 0
    return total / job.rows


@inner
def _begin_epoch(run: Any, epoch: int) -> None:
    job, counters = job_at(run.jobs[0]), counters_at(run.state.optimizer)
    job.first_step, job.noise_key = counters.steps, counters.noise_key
    job.rates = run.rates + 8 * epoch * job.batches * job.rate_step
    if run.shuffle_grid[0]:
        key = counters.shuffle_key + counters.epochs * GOLDEN
        permute(job.order, job.rows, key, run.shuffle_grid[0], run.shuffle_grid[1])
    elif run.positions:
        copy_bytes(job.order, run.positions + 8 * epoch * job.rows, 8 * job.rows)
    if run.rows:
        order, rows = _integers(job.order), _integers(run.rows)
        for position in range(job.rows):
            order[position] = rows[order[position]]


@inner
def _end_epoch(run: Any, epoch: int) -> None:
    job, stopping, counters = job_at(run.jobs[0]), stopping_at(run.stopping), counters_at(run.state.optimizer)
    loss, measured = take_loss(job), take_loss(job_at(run.jobs[2])) if run.jobs[2] else 0.0
    doubles(run.losses)[2 * epoch], doubles(run.losses)[2 * epoch + 1] = loss, measured
    if not rules.diagnose(stopping, loss, is_finite(run.state), measured):
        counters.steps, counters.epochs = counters.steps + job.batches, counters.epochs + 1
        slot = rules.slot_after_epoch(stopping)
        if slot != LIVE:
            save(run.state, slot)
        rules.accept(stopping, slot, loss, measured)


@inner
def _meet(flags: int, member: int, size: int) -> bool:
    """False if the team was told to stop, which a pass that ended early also shows only by the flag."""
    return size == 1 or (not observe(flags) and barrier(flags, member, size, turns_taken(flags, member) + 1))


@entry
def advance(request: int, spare: int, member: int, size: int, first: int, stop: int) -> bool:
    """One member's part of some ticks. False once the run has a verdict."""
    run = epochs_at(request)
    training, stopping, epoch = job_at(run.jobs[0]), stopping_at(run.stopping), first // run.epoch_ticks
    while epoch * run.epoch_ticks < stop and stopping.verdict == Verdict.RUNNING:
        start = epoch * run.epoch_ticks
        if first <= start:
            if member == 0:
                _begin_epoch(run, epoch)
            if not _meet(training.flags, member, size):
                return False
        for index in range(PASSES):
            cost, end = run.costs[index], start + run.ticks[index] * run.costs[index]
            if max(first, start) < min(stop, end):
                low, high = (max(first, start) - start) // cost, (min(stop, end) - start) // cost
                _call(training.interpreter, run.jobs[index], spare, member, size, low, high)
                if end <= stop and not _meet(training.flags, member, size):
                    return False
            start = end
        if start <= stop:
            if member == 0:
                _end_epoch(run, epoch)
            if not _meet(training.flags, member, size):
                return False
        epoch += 1
    return stopping.verdict == Verdict.RUNNING
