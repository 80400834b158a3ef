"""What a device does between the steps of two epochs: the order of rows, the losses, the verdict and the copy."""

from typing import Any

import numpy as np

from ..formulas import hashing
from ..formulas import stopping as rules
from ..formulas.stopping import LIVE, Verdict
from ..staging import Pointer, Value, Variable, constant, loop_while, when
from .block import QUAD, Block, QuadMatrix, int32, loop
from .records import Totals, read
from .sums import block_total

TOTALS = len(Totals._fields)


def is_running(job: Any) -> Any:
    return job.stopping.verdict == Verdict.RUNNING.value


def draw_order(block: Block, job: Any) -> None:
    rows = job.training.rows
    key = (job.shuffle_key + job.epoch * hashing.GOLDEN).astype(np.uint32)
    height, width_bits = (read(job.shuffle_grid, index).astype(np.uint32) for index in range(2))

    def moved(cell: Value) -> Any:
        cell = cell.astype(np.uint32)
        high, low = hashing.shuffled(cell >> width_bits, cell & ((1 << width_bits) - 1), key, height, width_bits)
        return ((high << width_bits) | low).astype(np.int64)

    with when((height != 0) | (job.positions != 0)):
        for _ in block.phase():
            for position in block.spread(rows):
                row = Variable(position)
                with when(job.positions != 0):
                    row.value = read(block.memory(job.positions, np.int32), job.epoch * rows + position).astype(
                        np.int64
                    )
                with when(height != 0):
                    row.value = moved(position)
                    for _ in loop_while(lambda: row.value >= rows):
                        row.value = moved(row.value)
                with when(job.entries != 0):
                    row.value = read(block.memory(job.entries, np.int32), row.value).astype(np.int64)
                block.memory(job.training.order, np.int32)[position] = int32(row.value)


def collect(block: Block, job: Any, state: Pointer) -> None:
    """Writes the block's `Totals`. Its tallies start again."""

    def taken(address: Value) -> Any:
        share = Variable(constant(0, np.float64))
        with when(address != 0):
            tally = block.memory(address, np.float64) + (block.index * block.threads + block.thread)
            share.value, tally[0] = read(tally, 0), constant(0, np.float64)
        return share.value

    def poison() -> Any:
        total = Variable(constant([0] * QUAD, state.dtype))
        for index in block.spread(job.state_size // QUAD):
            total.value += 0 * QuadMatrix(state, QUAD).load(index)
        return total.value.reduce().astype(np.float64)

    shares = Totals(lambda: taken(job.training.tallies), lambda: taken(job.measuring.tallies), poison)
    for number, share in enumerate(shares):

        def keep(total: Value) -> None:
            block.memory(job.totals, np.float64)[block.index * TOTALS + number] = total

        block_total(block, share, keep)


def decide(block: Block, job: Any) -> None:
    """Ends an epoch. The host may have asked for more than a verdict allows, and those change nothing."""
    totals = block.memory(job.totals, np.float64)
    for _ in block.phase():
        for number in block.share(TOTALS):
            total = Variable(constant(0, np.float64))
            for index in loop(int32(job.blocks) * TOTALS, TOTALS, start=number, unroll=8):
                total.value += read(totals, index)
            totals[number] = total.value
    for _ in block.phase():
        for _ in block.share(1):
            job.batch, job.slot = 0, LIVE
            with when(is_running(job)):
                _conclude(block, job, Totals(*(read(totals, number) for number in range(TOTALS))))


def _conclude(block: Block, job: Any, totals: Totals) -> None:
    stopping, losses = job.stopping, block.memory(job.losses, np.float64) + 2 * job.epoch
    losses[0] = loss = totals.training / job.training.rows.astype(np.float64)
    losses[1] = measured = totals.measuring / np.maximum(job.measuring.rows, 1).astype(np.float64)
    job.finite = finite = totals.poison == 0
    with when(~rules.diagnose(stopping, loss, finite, measured)):
        job.epoch += 1
        job.slot = slot = rules.slot_after_epoch(stopping)
        with when(slot != LIVE):
            job.saved[slot] = job.epoch
        rules.accept(stopping, slot, loss, measured)


def save(block: Block, job: Any, state: Pointer) -> None:
    with when(job.slot != LIVE):
        copy(block, block.memory(job.slots, state.dtype) + job.slot * job.slot_size, state, job.state_size)


def copy(block: Block, target: Pointer, source: Pointer, size: Any) -> None:
    for _ in block.phase():
        for index in block.spread(size // QUAD):
            QuadMatrix(target, QUAD).store(index, 0, QuadMatrix(source, QUAD).load(index))
