"""One weight's update."""

from typing import Any, NamedTuple

from ..cpu.schedule.ticks import Tick
from . import arithmetic
from .primitives import device, get, load, pointer, real, store
from .records import Block
from .threads import Region, Seat, my_columns, my_rows


class Pace(NamedTuple):
    rate: Any
    debiasing: Any


class Updater(NamedTuple):
    """An instruction's settings, read once: the compiler would read them again after every store."""

    rule: Any
    settings: Any
    first_moment: Any  # elements from a weight; 0 if the rule has none
    second_moment: Any
    rate: Any
    decay: Any
    l1: Any
    l2: Any
    batch_rows: Any
    start: Any
    stride: Any
    mirror: Any
    mirror_stride: Any


@device
def pace_of(job: Any, tick: Tick, zero: Any) -> Pace:
    if job.rates == 0:
        return Pace(zero, zero)
    step, log_betas = real(job.first_step + tick.batch + 1, zero), job.optimizer.log_betas
    rate = pointer(job.rates, zero)[tick.batch * job.rate_step]
    return Pace(rate, arithmetic.debiasing(step, log_betas[0], log_betas[1]))


@device
def updater_of(job: Any, instruction: Any, tick: Tick, pace: Pace) -> Updater:
    optimizer, group, weights = job.optimizer, instruction.op.group, instruction.op.weights
    rate, batch_rows = pace.rate * group.rate, real(tick.batch_rows, pace.rate)
    return Updater(
        optimizer.formula,
        (optimizer.settings[0], optimizer.settings[1], optimizer.settings[2]),
        optimizer.moments[0],
        optimizer.moments[1],
        rate * pace.debiasing,
        rate * optimizer.weight_decay * group.decay,
        group.l1,
        group.l2 + group.decay * optimizer.ridge / batch_rows,
        batch_rows,
        weights.start,
        weights.stride,
        instruction.mirror.start,
        instruction.mirror.stride,
    )


@device
def update_weight(by: Updater, state: Any, row: Any, column: Any, gradient: Any) -> Any:
    """Returns the weight's penalty, times the batch's rows."""
    place = by.start + row * by.stride + column
    weight, first, second = (
        load(state, place),
        load(state, place + by.first_moment),
        load(state, place + by.second_moment),
    )
    cost, pull = arithmetic.penalty(weight, by.l1, by.l2)
    change, first, second = arithmetic.update_rule(by.rate, gradient + pull, first, second, by.rule, by.settings)
    weight = weight - by.decay * weight + change
    # A moment that the rule lacks lies on the weight, which is stored last.
    store(state, place + by.second_moment, second)
    store(state, place + by.first_moment, first)
    store(state, place, weight)
    if by.mirror:
        store(state, by.mirror + column * by.mirror_stride + row, weight)
    return cost * by.batch_rows


@device
def apply_gradient(op: Any, by: Updater, region: Region, seat: Seat, block: Block) -> Any:
    penalty = block.zero
    for row in my_rows(region, seat):
        factor = get(block.scratch, op.source, 0, row) if op.source.start else real(1, block.zero)
        for column in my_columns(region, seat):
            penalty += update_weight(by, block.state, row, column, factor * get(block.scratch, op.deltas, row, column))
    return penalty
