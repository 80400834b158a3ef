"""What is decided after each epoch: whether it diverged, whether it is the best, and whether to stop.

These are undecorated and have no branch on their values. So Python calls them, Numba compiles them and a
GPU's kernels stage them, all on the same record.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

# A loss that has grown this many times over is lost, though float64 may take hundreds of epochs to overflow.
HOPELESS_GROWTH = 1e30
# A run keeps copies of its state in slots: at its start, and those that `Stopping` names.
SLOTS, START = 5, 0
LIVE = -1  # in place of a slot, for a state that no epoch will change, and so is not copied


class Watch(IntEnum):
    """What says that an epoch is the best."""

    EPOCH_LOSS = 0  # the mean over its batches, each taken before its update
    MEASURED_LOSS = 1  # taken after it
    SCORE = 2  # which the host observes


class Verdict(IntEnum):
    RUNNING = 0
    STOPPED = 1
    LOSS_DIVERGED = 2
    UPDATE_OVERFLOWED = 3
    MEASURED_LOSS_DIVERGED = 4


class Counters(NamedTuple):
    """What an optimizer remembers beside its moments."""

    rule: int  # a position in `updates.RULES`
    steps: int
    epochs: int
    noise_key: int
    shuffle_key: int


class Stopping(NamedTuple):
    watch: Watch
    patience: int  # stale epochs in a row that end the run; 0 for no end
    tolerance: float  # an epoch that gains less on the best is stale
    last_epoch: int  # after which nothing will change the state; 0 if that is not known
    epochs: int  # done in this run
    verdict: Verdict
    ceiling: float  # of a loss that has not diverged; 0 until the first epoch sets it
    best: float
    best_epoch: int
    stale: int
    latest_slot: int  # the state to go on from
    previous_slot: int  # the state before the last epoch
    best_slot: int
    before_best_slot: int


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`np.where`, which leaves Python's numbers as they are."""
    return if_true if condition is True else if_false if condition is False else np.where(condition, if_true, if_false)


def diagnose(stopping: Any, loss: Any, finite: Any, measured: Any) -> Any:
    """Whether an epoch diverged. `finite` says whether all the parameters and moments are."""
    is_measurable = (stopping.watch != Watch.MEASURED_LOSS.value) | (abs(measured) < math.inf)
    verdict = select(is_measurable, stopping.verdict, Verdict.MEASURED_LOSS_DIVERGED.value)
    verdict = select(finite, verdict, Verdict.UPDATE_OVERFLOWED.value)
    ceiling = select(stopping.ceiling > 0, stopping.ceiling, math.inf)
    stopping.verdict = select(abs(loss) < ceiling, verdict, Verdict.LOSS_DIVERGED.value)
    return stopping.verdict != Verdict.RUNNING.value


def free_slot(stopping: Any) -> Any:
    slot = START + 1
    for _ in range(SLOTS - 2):
        is_taken = (slot == stopping.latest_slot) | (slot == stopping.best_slot) | (slot == stopping.before_best_slot)
        slot = select(is_taken, slot + 1, slot)
    return slot


def slot_after_epoch(stopping: Any) -> Any:
    return select(stopping.epochs + 1 == stopping.last_epoch, LIVE, free_slot(stopping))


def accept(stopping: Any, slot: Any, loss: Any, measured: Any) -> None:
    """Counts an epoch whose state is in `slot`."""
    stopping.previous_slot, stopping.latest_slot, stopping.epochs = stopping.latest_slot, slot, stopping.epochs + 1
    first_ceiling = HOPELESS_GROWTH * select(abs(loss) > 1, abs(loss), 1.0)
    stopping.ceiling = select(stopping.ceiling > 0, stopping.ceiling, first_ceiling)
    watched = select(stopping.watch == Watch.EPOCH_LOSS.value, loss, measured)
    observe(stopping, watched, stopping.watch != Watch.SCORE.value)


def observe(stopping: Any, watched: Any, counts: Any = True) -> None:
    """Takes the last epoch's figure, of which lower is better, if it `counts`."""
    gain = stopping.best - watched
    is_best = counts & (gain > 0)
    stopping.best = select(is_best, watched, stopping.best)
    stopping.best_epoch = select(is_best, stopping.epochs, stopping.best_epoch)
    stopping.best_slot = select(is_best, stopping.latest_slot, stopping.best_slot)
    stopping.before_best_slot = select(is_best, stopping.previous_slot, stopping.before_best_slot)
    stopping.stale = select(counts, select(gain >= stopping.tolerance, 0, stopping.stale + 1), stopping.stale)
    is_spent = counts & (stopping.patience > 0) & (stopping.patience <= stopping.stale)
    stopping.verdict = select(is_spent, Verdict.STOPPED.value, stopping.verdict)
