"""Whole calls on a few rows, where any Python around the loop would cost more than the arithmetic.

Each finds its rows in a float64 buffer, checks them, and runs the loop by its address. None says what
was wrong: it leaves no trace, and the caller then takes the long way, which does.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..staging import Pointer, Value, builder, kernel
from .compilation import entry, inner
from .job import TALLY_STRIDE, Job
from .matrix import address_of, first_element, pointer
from .scanning import bounded, doubles


@kernel()
def _call(loop: Value, job: Any, spare: Value, ticks: Value) -> None:
    word = ir.IntType(64)
    function = builder().inttoptr(loop.llvm, ir.FunctionType(ir.VoidType(), [word] * 6).as_pointer())
    builder().call(function, [job.location.address.llvm, spare.llvm, word(0), word(1), word(0), ticks.llvm])


@inner
def run_alone(job: Job, spare: int, ticks: int) -> None:
    # Read here, because a kernel takes a record for constant, and these callers have just written theirs.
    _call(job.loop, job, spare, ticks)


@kernel(types.CPointer(types.int32))
def _integers(address: Value) -> Pointer:
    return Pointer.at(address, np.int32)


@kernel()
def copy_bytes(target: Value, source: Value, count: Value) -> None:
    cgutils.raw_memcpy(builder(), Pointer.at(target, np.uint8).llvm, Pointer.at(source, np.uint8).llvm, count.llvm, 1)


@inner
def _features_fit(job: Job, limit: float) -> bool:
    return bounded(doubles(job.features.address), job.rows * (job.features.row_bytes >> 3), limit)


@entry
def predict(jobs: np.ndarray, spare: int, limit: float) -> bool:
    """False if a feature is not within `limit`, or an output is NaN."""
    job, tallies = jobs[0], doubles(jobs[0].tallies)
    if not _features_fit(job, limit):
        return False
    tallies[0] = 0
    run_alone(job, spare, job.chunks)
    return tallies[0] == 0


@inner
def _take_targets(job: Job, low: float, high: float) -> bool:
    targets, labels = doubles(job.targets.address), _integers(job.labels)
    for index in range(job.rows * (job.targets.row_bytes >> 3)):
        if not low <= targets[index] <= high:
            return False
        if job.labels:
            labels[index] = np.int32(targets[index])
            if labels[index] != targets[index]:
                return False
    return True


@entry
def step(
    jobs: np.ndarray,
    spare: int,
    bounds: tuple[float, float, float, float],
    saved: np.ndarray,
    tally_count: int,
    number: int,
    rate: float,
) -> float:
    """One update, and the loss before it. NaN if the rows are not within `bounds`, or if it diverged and was undone.

    `bounds` has the largest feature, the least and the largest target, and the largest number of the network's
    dtype. `saved` has a row for the parameters and one for each moment.
    """
    job, tallies, like = jobs[0], doubles(jobs[0].tallies), first_element(saved)
    if not (_features_fit(job, bounds[0]) and _take_targets(job, bounds[1], bounds[2])):
        return math.nan
    moments, size = job.parameters + job.optimizer.moments[0] * saved.itemsize, saved.shape[1]
    room, parameter_bytes = address_of(like), size * saved.itemsize
    moment_bytes = (len(saved) - 1) * parameter_bytes
    copy_bytes(room, job.parameters, parameter_bytes)
    copy_bytes(room + parameter_bytes, moments, moment_bytes)

    job.first_step, doubles(job.rates)[0], loss = number, rate, 0.0
    run_alone(job, spare, job.chunks * job.sweeps)
    for index in range(0, tally_count * TALLY_STRIDE, TALLY_STRIDE):
        loss, tallies[index] = loss + tallies[index], 0
    finite = bounded(pointer(job.parameters, like), size, bounds[3])
    if finite and math.isfinite(loss) and bounded(pointer(moments, like), saved.size - size, bounds[3]):
        return loss / job.rows
    copy_bytes(job.parameters, room, parameter_bytes)
    copy_bytes(moments, room + parameter_bytes, moment_bytes)
    return math.nan
