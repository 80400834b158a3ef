"""Running jobs: many in one launch with a block each, or one as graphs of phases."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..cpu.schedule.instructions import Instruction, Opcode, Operand
from ..cpu.schedule.ticks import Tick, locate
from . import cublas, launches
from .primitives import SIMULATED
from .program import DeviceProgram, Launch
from .records import DeviceJob, Task, layout_of
from .runtime import Buffer, limits, recorded

GRAPH_TICKS = (32, 4, 1)
# Slices are cut by estimate, never by the clock, so that the loss is summed in the same order every time.
SLICE_SECONDS = 0.05  # Python sees Ctrl-C between them
TICK_SECONDS = 1e-5
BLOCK_SPEED = 5e10  # multiply-adds a second, for each multiprocessor
SWEEP_ELEMENTS = 16  # for each thread of the kernels that only copy or add up


class Totals(NamedTuple):
    loss: float  # summed over the rows
    finite: bool


class DeviceWorkspace:
    """A program with scratch of its own."""

    def __init__(self, program: DeviceProgram, state_size: int) -> None:
        self.program, self.state_size, dtype = program, state_size, program.dtype
        self.shared_bytes = launches.PARTIALS * program.threads * dtype.itemsize
        whole = self.shared_bytes + (state_size + program.scratch_size) * dtype.itemsize
        self.on_chip = program.in_one_block and whole <= limits().shared_bytes
        self.shared_bytes = whole if self.on_chip else self.shared_bytes
        tallies = program.threads * (1 if program.in_one_block else program.most_blocks)
        self._memory = Buffer(tallies + (0 if self.on_chip else program.scratch_size), dtype)
        self.fields = {
            "chunk_rows": program.chunk_rows,
            "sweeps": program.sweeps,
            "instructions": program.instructions.address,
            "bounds": program.bounds.address,
            "state_size": state_size,
            "tallies": self._memory.address,
            "tally_count": tallies,
            "scratch": 0 if self.on_chip else self._memory.address + tallies * dtype.itemsize,
        }
        self.record = (
            None if program.in_one_block else Buffer(1, layout_of(DeviceJob, dtype))
        )  # graphs hold its address
        self._graphs: dict[Hashable, Callable[[], None]] = {}

    def replay(self, job: DeviceJob, first: int, stop: int) -> None:
        """Queues some ticks of the job that is in `record`."""
        ticks = (locate(job, job.sweeps, job.chunk_rows, number) for number in range(first, stop))
        for tick, alike in itertools.groupby(ticks, self._essence):
            remaining = sum(1 for _ in alike)
            for count in GRAPH_TICKS:
                replays, remaining = divmod(remaining, count)
                if replays and (tick, count) not in self._graphs:
                    self._graphs[tick, count] = self._record(job, tick, count)
                for _ in range(replays):
                    self._graphs[tick, count]()

    def _essence(self, tick: Tick) -> Tick:
        """What a graph depends on. Our kernels work the rest out on the device, but cuBLAS must be told."""
        rows = max(0, tick.rows if self.program.uses_cublas else min(1, tick.rows))
        return Tick(tick.sweep, 0, 0, int(self.program.uses_cublas and tick.offset > 0), 0, rows, tick.closes)

    def _record(self, job: DeviceJob, tick: Tick, count: int) -> Callable[[], None]:
        assert self.record is not None
        program, record, shared_bytes = self.program, self.record.address, self.shared_bytes
        zero, task_bytes = program.dtype.type(0), layout_of(Task, program.dtype).itemsize
        steps = (program.parts[tick.sweep] + program.parts[-1] * tick.closes) * (tick.rows > 0)
        for kernel, arguments in ((launches.phase, (0, 0, 0, zero)), (launches.advance, (0, 0, zero))):
            kernel.prepared(*arguments)
        if program.uses_cublas and not SIMULATED:
            cublas.library()

        def launch_all() -> None:
            for ahead, step in itertools.product(range(count), steps):
                if isinstance(step, Launch):
                    tasks = program.tasks.address + step.first_task * task_bytes
                    launches.phase(step.blocks, program.threads, record, tasks, ahead, zero, shared_bytes=shared_bytes)
                else:
                    _by_cublas(step, job, tick, program.dtype)
            launches.advance(1, 1, record, count, zero)

        return recorded(launch_all)


def _by_cublas(op: Instruction, job: DeviceJob, tick: Tick, dtype: np.dtype) -> None:
    def rows(matrix: Operand, base: int = job.scratch, transposed: Any = False) -> cublas.Rows:
        return cublas.Rows(base + matrix.start * dtype.itemsize, matrix.stride, bool(transposed))

    if op.code == Opcode.PRODUCT:
        right = rows(op.weights, job.state, op.transposed)
        cublas.gemm(dtype, tick.rows, op.columns, op.depth, rows(op.source), right, rows(op.target), False)
    else:
        left = rows(op.source, transposed=True)
        cublas.gemm(dtype, op.depth, op.columns, tick.rows, left, rows(op.deltas), rows(op.target), tick.offset > 0)


def run(pairs: Sequence[tuple[DeviceWorkspace, DeviceJob]], report: Callable[[float], None]) -> list[Totals]:
    """One job in phases, or any number whose workspaces are alike in dtype and in being on the chip."""
    first, job = pairs[0]
    program, threads, processors = first.program, limits().block_threads, limits().processors
    zero, records = program.dtype.type(0), np.array([job for _, job in pairs], layout_of(DeviceJob, program.dtype))
    ticks = records["batches"] * records["sweeps"] * records["chunks"]
    speed = BLOCK_SPEED * (1 if program.in_one_block else processors)
    seconds = ticks * (TICK_SECONDS + np.array([workspace.program.tick_work for workspace, _ in pairs]) / speed)
    slices = min(int(ticks.max()), math.ceil(max(seconds.max(), seconds.sum() / processors) / SLICE_SECONDS))

    longest = max(int(records[field].max()) for field in ("rows", "state_size", "tally_count"))
    grid = (min(-(-longest // (threads * SWEEP_ELEMENTS)), max(1, processors // len(pairs))), len(pairs))
    jobs = first.record or Buffer(len(pairs), records.dtype)
    results, totals = Buffer(2 * math.prod(grid) * threads, program.dtype), np.zeros((len(pairs), 2))
    for part in range(slices):
        records["first_tick"], records["stop_tick"] = ticks * part // slices, ticks * (part + 1) // slices
        jobs.write(records)
        if part == 0:
            launches.begin(grid, threads, jobs.address, zero)
        if program.in_one_block:
            kernel = launches.blocks_on_chip if first.on_chip else launches.blocks_off_chip
            kernel(len(pairs), threads, jobs.address, zero, shared_bytes=max(w.shared_bytes for w, _ in pairs))
        else:
            first.replay(job, int(records["first_tick"][0]), int(records["stop_tick"][0]))
        launches.collect(grid, threads, jobs.address, results.address, zero)
        with np.errstate(all="ignore"):  # a diverged run is the caller's to report
            totals += results.read().reshape(len(pairs), 2, -1).sum(2, np.float64)
        report((part + 1) / slices)
    return [Totals(loss, poison == 0) for loss, poison in totals.tolist()]
