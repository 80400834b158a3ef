"""A job is a run of ticks, each one sweep over one chunk. Between ticks all state is in memory."""

from typing import Any, NamedTuple


class Tick(NamedTuple):
    sweep: int
    batch: int
    batch_rows: int
    offset: int  # of the chunk in its batch
    position: int  # of the chunk in the job's order
    rows: int  # 0 or less where a short last batch has fewer chunks
    closes: bool  # whether the batch's update follows


def locate(job: Any, sweeps: int, chunk_rows: int, tick: int) -> Tick:
    """Undecorated, because both devices compile it. The job's last batch takes all the rows that remain."""
    batch, sweep, chunk = tick, 0, 0
    if sweeps * job.chunks > 1:  # a step on one row would feel these divisions
        batch = tick // (sweeps * job.chunks)
        sweep = (tick - batch * sweeps * job.chunks) // job.chunks
        chunk = tick - (batch * sweeps + sweep) * job.chunks
    start = batch * job.batch_rows
    batch_rows = job.rows - start if batch == job.batches - 1 else job.batch_rows
    offset = chunk * chunk_rows
    rows = min(chunk_rows, batch_rows - offset)
    closes = sweep == sweeps - 1 and offset + rows == batch_rows
    return Tick(sweep, batch, batch_rows, offset, start + offset, rows, closes)
