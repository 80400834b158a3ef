"""What is decided after each epoch: whether it diverged, whether it is the best, and whether to stop.

These are undecorated, so that a device compiles them and Python calls them, on the same record.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple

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


def diagnose(stopping: Any, loss: float, finite: bool, measured: float) -> bool:
    """Whether an epoch diverged. `finite` says whether all the parameters and moments are."""
    if not abs(loss) < (stopping.ceiling or math.inf):
        stopping.verdict = Verdict.LOSS_DIVERGED.value
    elif not finite:
        stopping.verdict = Verdict.UPDATE_OVERFLOWED.value
    elif stopping.watch == Watch.MEASURED_LOSS and not abs(measured) < math.inf:
        stopping.verdict = Verdict.MEASURED_LOSS_DIVERGED.value
    return stopping.verdict != Verdict.RUNNING


def free_slot(stopping: Any) -> int:
    slot = START + 1
    while slot == stopping.latest_slot or slot == stopping.best_slot or slot == stopping.before_best_slot:
        slot += 1
    return slot


def slot_after_epoch(stopping: Any) -> int:
    return LIVE if stopping.epochs + 1 == stopping.last_epoch else free_slot(stopping)


def accept(stopping: Any, slot: int, loss: float, measured: float) -> None:
    """Counts an epoch whose state is in `slot`."""
    stopping.previous_slot, stopping.latest_slot, stopping.epochs = stopping.latest_slot, slot, stopping.epochs + 1
    stopping.ceiling = stopping.ceiling or HOPELESS_GROWTH * max(1.0, abs(loss))
    if stopping.watch != Watch.SCORE:
        observe(stopping, loss if stopping.watch == Watch.EPOCH_LOSS else measured)


def observe(stopping: Any, watched: float) -> None:
    """Takes the last epoch's figure, of which lower is better."""
    gain = stopping.best - watched
    if gain > 0:
        stopping.best, stopping.best_epoch = watched, stopping.epochs
        stopping.best_slot, stopping.before_best_slot = stopping.latest_slot, stopping.previous_slot
    stopping.stale = 0 if gain >= stopping.tolerance else stopping.stale + 1
    if 0 < stopping.patience <= stopping.stale:
        stopping.verdict = Verdict.STOPPED.value
