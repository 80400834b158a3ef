"""The kernels. Their arguments are addresses, and a `zero` that gives the network's dtype."""

import math
from typing import Any

from numba import cuda, float64, int32

from . import arithmetic
from .interpreter import run_instructions, run_job, tick_of
from .primitives import barrier, integers, job_at, load, pointer, real, shared_memory, shift, steps, store, task_at
from .records import ONE, TILE, Block
from .runtime import Kernel
from .threads import Region

PARTIALS = TILE * TILE


@Kernel
def begin(jobs: Any, zero: Any) -> None:
    """Before a pass: each job's order of rows, its empty tallies, and the state to go back to."""
    job, first, step = job_at(jobs, cuda.blockIdx.y, zero), cuda.grid(1), cuda.gridsize(1)
    order, key, height, width_bits = integers(job.order), job.shuffle[0], job.shuffle[1], job.shuffle[2]
    for position in range(first, job.rows, step):
        row = position
        while height:
            row = arithmetic.shuffled(row, key, height, width_bits)
            if row < job.rows:
                break
        order[position] = integers(job.subset)[row] if job.subset else row
    for index in range(first, job.tally_count, step):
        pointer(job.tallies, zero)[index] = zero
    for index in range(first, job.state_size if job.saved else 0, step):
        pointer(job.saved, zero)[index] = pointer(job.state, zero)[index]
    if first == 0 and job.scratch:
        pointer(job.scratch, zero)[ONE] = real(1, zero)


@Kernel
def collect(jobs: Any, results: Any, zero: Any) -> None:
    """After a slice: moves the tallies into two results a thread. The second is NaN if any state is not finite."""
    job, first, step = job_at(jobs, cuda.blockIdx.y, zero), cuda.grid(1), cuda.gridsize(1)
    tallies, total, poison = pointer(job.tallies, zero), zero, zero
    for index in range(first, job.tally_count, step):
        total += tallies[index]
        tallies[index] = zero
    for index in range(first, job.state_size if job.saved else 0, step):
        poison += zero * pointer(job.state, zero)[index]
    place = 2 * step * cuda.blockIdx.y + first
    pointer(results, zero)[place], pointer(results, zero)[place + step] = total, poison


@Kernel
def restore(state: Any, saved: Any, size: Any, zero: Any) -> None:
    for index in range(cuda.grid(1), size, cuda.gridsize(1)):
        pointer(state, zero)[index] = pointer(saved, zero)[index]


@Kernel
def blocks_on_chip(jobs: Any, zero: Any) -> None:
    """One job to a block, with its state and scratch in shared memory."""
    job, thread, threads = job_at(jobs, cuda.blockIdx.x, zero), int32(cuda.threadIdx.x), int32(cuda.blockDim.x)
    partials, home = shared_memory(zero), pointer(job.state, zero)
    state = shift(partials, threads * PARTIALS)
    scratch = shift(state, job.state_size)
    for index in steps(thread, job.state_size, threads):
        store(state, index, load(home, index))
    if thread == 0:
        store(scratch, ONE, real(1, zero))
    barrier()  # the state is whole. The last instruction's barrier does the same for the copy back.
    pointer(job.tallies, zero)[thread] = run_job(job, Block(thread, threads, partials, state, scratch, zero))
    for index in steps(thread, job.state_size if job.saved else 0, threads):
        store(home, index, load(state, index))


@Kernel
def blocks_off_chip(jobs: Any, zero: Any) -> None:
    """One job to a block, for those that do not fit shared memory."""
    job, thread, threads = job_at(jobs, cuda.blockIdx.x, zero), int32(cuda.threadIdx.x), int32(cuda.blockDim.x)
    block = Block(thread, threads, shared_memory(zero), pointer(job.state, zero), pointer(job.scratch, zero), zero)
    pointer(job.tallies, zero)[thread] = run_job(job, block)


@Kernel
def phase(jobs: Any, tasks: Any, ticks_ahead: Any, zero: Any) -> None:
    """One job, and one task to a block. The end of the launch is the team's barrier."""
    job, thread, threads = job_at(jobs, 0, zero), int32(cuda.threadIdx.x), int32(cuda.blockDim.x)
    block = Block(thread, threads, shared_memory(zero), pointer(job.state, zero), pointer(job.scratch, zero), zero)
    task, tick = task_at(tasks, cuda.blockIdx.x, zero), tick_of(job, job.first_tick + ticks_ahead)
    loss = run_instructions(
        job, task.first, task.stop, tick, Region(task.top, task.bottom, task.left, task.right), block
    )
    if loss != zero:
        pointer(job.tallies, zero)[cuda.grid(1)] += loss


@Kernel
def advance(jobs: Any, ticks: Any, zero: Any) -> None:
    """Ends a graph, so that its next replay takes the next ticks."""
    job = job_at(jobs, 0, zero)
    job.first_tick = job.first_tick + ticks


# These two read the user's table, of the dtype of `like`, with steps in elements. They work in float64.


@Kernel
def convert(
    table: Any,
    rows: Any,
    columns: Any,
    row_step: Any,
    column_step: Any,
    like: Any,
    scaling: Any,
    target: Any,
    zero: Any,
) -> None:
    """`scaling` has each column's offset, and then each one's factor."""
    for index in range(cuda.grid(1), rows * columns, cuda.gridsize(1)):
        row, column = index // columns, index % columns
        value = float64(shift(pointer(table, like), row * row_step + column * column_step)[0])
        if scaling:
            value = (value - pointer(scaling, value)[column]) * pointer(scaling, value)[columns + column]
        pointer(target, zero)[index] = value


@Kernel
def survey(
    table: Any,
    rows: Any,
    columns: Any,
    row_step: Any,
    column_step: Any,
    like: Any,
    subset: Any,
    parts: Any,
    results: Any,
) -> None:
    """For each of `parts` of each column: its first row's value, the sum and squares about that, and its extremes."""
    for index in range(cuda.grid(1), parts * columns, cuda.gridsize(1)):
        column = shift(pointer(table, like), index % columns * column_step)
        origin = float64(column[(integers(subset)[0] if subset else 0) * row_step])
        total, squares, low, high = 0.0, 0.0, math.inf, -math.inf
        for position in range(index // columns, rows, parts):
            value = float64(column[(integers(subset)[position] if subset else position) * row_step])
            total, squares = total + (value - origin), squares + (value - origin) * (value - origin)
            low, high = min(low, value), max(high, value) if value == value else math.inf
        for place, result in enumerate((origin, total, squares, low, high)):
            pointer(results, origin)[place * parts * columns + index] = result
