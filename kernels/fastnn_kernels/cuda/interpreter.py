"""A block's walk through some instructions."""

from typing import Any

from numba import int32

from ..cpu.schedule import ticks
from ..cpu.schedule.instructions import Opcode
from ..cpu.schedule.ticks import Tick
from . import normalization, rowwise
from .geometry import EVERYTHING
from .primitives import barrier, device, instruction_at, integers, steps
from .product import Factors, multiply
from .records import Block
from .threads import Region, seat_of
from .update import Pace, apply_gradient, pace_of, updater_of

_locate = device(ticks.locate)


@device
def tick_of(job: Any, number: Any) -> Tick:
    return _locate(job, job.sweeps, job.chunk_rows, number)


@device
def _execute(job: Any, instruction: Any, tick: Tick, pace: Pace, share: Region, block: Block) -> Any:
    op, seat = instruction.op, seat_of(block.thread, instruction.geometry)
    code, training = op.code, op.statistics.start != 0
    on_weights = code >= Opcode.GRADIENT
    bottom, right = min(share.bottom, op.depth if on_weights else tick.rows), min(share.right, op.columns)
    region = Region(share.top, int32(bottom), share.left, int32(right))

    if code == Opcode.UPDATE:
        return apply_gradient(op, updater_of(job, instruction, tick, pace), region, seat, block)
    if code == Opcode.PRODUCT or on_weights:
        source, one, rows = op.source, int32(1), int32(tick.rows)
        if on_weights:
            factors = Factors(source.start, one, source.stride, op.deltas.start, op.deltas.stride, rows)
        else:
            factors = Factors(source.start, source.stride, one, op.weights.start, op.weights.stride, op.depth)
        return multiply(
            job, instruction, tick, pace, factors, block.scratch if on_weights else block.state, region, seat, block
        )
    if code == Opcode.CROSS_ENTROPY or code == Opcode.SOFTMAX:
        return rowwise.softmax(job, op, tick, code == Opcode.CROSS_ENTROPY, region, seat, block)
    if code == Opcode.LOSS:
        return rowwise.elementwise_loss(job, op, tick, region, seat, block)

    if code <= Opcode.GATHER_TARGETS:
        rowwise.gather(
            job.targets if code == Opcode.GATHER_TARGETS else job.features, job, op, tick, region, seat, block
        )
    elif code == Opcode.SCATTER:
        rowwise.scatter(job, op, tick, region, seat, block)
    elif code == Opcode.ACTIVATE:
        rowwise.activate(job, op, tick, region, seat, block)
    elif code == Opcode.FINISH:
        rowwise.finish_in_place(op, region, seat, block)
    elif code == Opcode.SOFTMAX_BACKWARD:
        rowwise.softmax_backward(op, region, seat, block)
    elif code == Opcode.NORMALIZE or code == Opcode.NORMALIZE_BACKWARD:
        normalization.normalize(op, tick, training, code == Opcode.NORMALIZE_BACKWARD, region, seat, block)
    elif code == Opcode.MOMENTS:
        normalization.moments(op, tick, region, seat, block)
    elif code == Opcode.NORM_GRADIENT:
        normalization.norm_gradient(op, tick, region, seat, block)
    elif code == Opcode.TRACK:
        normalization.track(op, region, block)
    return block.zero


@device
def run_instructions(job: Any, first: Any, stop: Any, tick: Tick, share: Region, block: Block) -> Any:
    """Returns this thread's part of the loss."""
    pace, loss = pace_of(job, tick, block.zero), block.zero
    for index in steps(first, stop, 1):
        loss += _execute(job, instruction_at(job.instructions, index, block.zero), tick, pace, share, block)
        barrier()  # the next instruction reads this one's results through other threads
    return loss


@device
def run_job(job: Any, block: Block) -> Any:
    """All of a job's ticks in this one block, whose barriers are then the whole team's."""
    bounds, loss, whole = (
        integers(job.bounds),
        block.zero,
        Region(int32(0), int32(EVERYTHING), int32(0), int32(EVERYTHING)),
    )
    for number in range(job.first_tick, job.stop_tick):
        tick = tick_of(job, number)
        if tick.rows > 0:
            loss += run_instructions(
                job, bounds[tick.sweep], bounds[tick.sweep + (2 if tick.closes else 1)], tick, whole, block
            )
    return loss
