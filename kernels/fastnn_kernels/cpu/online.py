"""Whole calls on a few rows, where any Python around the interpreter would cost more than the arithmetic.

Each finds its rows in a float64 buffer and checks them. Neither says what was wrong: it leaves no
trace, and the caller then takes the long way, which does.
"""

import math

import numpy as np
from numba import types

from ..formulas.stopping import START
from ..staging import Pointer, Value, kernel
from .compilation import entry, inner
from .epochs import copy_bytes, counters_at, is_finite, run_alone, save, state_at, take_loss
from .job import Job, job_at
from .scanning import bounded, doubles


@kernel(types.CPointer(types.int32))
def _labels(place: Value) -> Pointer:
    return Pointer.at(place, np.int32)


@inner
def _features_fit(job: Job, limit: float) -> bool:
    return bounded(doubles(job.features.address), job.rows * (job.features.row_bytes >> 3), limit)


@entry
def predict(place: int, spare: int, limit: float) -> bool:
    """False if a feature is not within `limit`, or an output is NaN."""
    job = job_at(place)
    if not _features_fit(job, limit):
        return False
    doubles(job.tallies)[0] = 0
    run_alone(place, spare, job.chunks)
    return doubles(job.tallies)[0] == 0


@inner
def _take_targets(job: Job, low: float, high: float) -> bool:
    targets, labels = doubles(job.targets.address), _labels(job.labels)
    for index in range(job.rows * (job.targets.row_bytes >> 3)):
        if not low <= targets[index] <= high:
            return False
        if job.labels:
            labels[index] = np.int32(targets[index])
            if labels[index] != targets[index]:
                return False
    return True


@entry
def step(place: int, state_place: int, spare: int, limit: float, low: float, high: float, rate: float) -> float:
    """One update, and the loss before it. NaN if it diverged and was undone, or if the rows were not fit for it."""
    job, state = job_at(place), state_at(state_place)
    if not (_features_fit(job, limit) and _take_targets(job, low, high)):
        return math.nan
    save(state, START)
    counters = counters_at(state.optimizer)
    job.first_step, job.noise_key, doubles(job.rates)[0] = counters.steps, counters.noise_key, rate
    run_alone(place, spare, job.chunks * job.sweeps)
    loss = take_loss(job)
    if math.isfinite(loss) and is_finite(state):
        counters.steps += 1
        return loss
    copy_bytes(state.parameters, state.slots, state.parameter_bytes)
    copy_bytes(state.optimizer, state.slots + state.parameter_bytes, state.optimizer_bytes)
    return math.nan
