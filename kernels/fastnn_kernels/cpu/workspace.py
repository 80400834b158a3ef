"""A program with the memory that it runs in, and the running of it."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ..plan.layout import aligned_zeros, row_stride
from ..plan.ops import Kind, Op, record_dtype
from ..plan.programs import Program
from . import interpreter, threads
from .job import ELEMENTS, FLAG_BYTES, TALLY_STRIDE, Job, Table
from .pacing import WARM_TICKS, Pacer

IS_PRODUCT = np.isin(range(len(Kind) + 1), (Kind.PRODUCT, Kind.DOTS, Kind.GRADIENT, Kind.LEARN))
PASS_FLOPS = 20  # what an element of any other operation is worth


def address(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data


def table(array: np.ndarray, offset: np.ndarray | None = None, factor: np.ndarray | None = None) -> Table:
    element = ELEMENTS.index(np.dtype(np.uint8) if array.dtype == bool else array.dtype)
    row_bytes, column_bytes = array.strides
    return Table(address(array), row_bytes, column_bytes, element, address(offset), address(factor))


class HostMemory:
    """`plan.lowering.Memory` in this process's address space, which keeps its buffers alive."""

    def __init__(self, parameters: np.ndarray) -> None:
        self.dtype = parameters.dtype
        self.buffers: dict[int, np.ndarray] = {}
        self.parameters = self.adopt(parameters)
        self.one = self.adopt(np.ones(1, self.dtype))

    def adopt(self, buffer: np.ndarray) -> int:
        start = address(buffer) // self.dtype.itemsize
        self.buffers[start] = buffer
        return start

    def stride(self, columns: int) -> int:
        return row_stride(columns, self.dtype)

    def zeros(self, size: int) -> int:
        return self.adopt(aligned_zeros(size, self.dtype))


class Workspace:
    """Serves one caller at a time."""

    def __init__(self, memory: HostMemory, program: Program) -> None:
        self.memory, self.program = memory, program
        self._tallies = aligned_zeros((program.tallies, TALLY_STRIDE), np.float64)
        self._flags = aligned_zeros((program.batching.shards + 1, FLAG_BYTES // 8), np.int64)
        self._addresses: dict[str, Any] = {"tallies": address(self._tallies), "flags": address(self._flags)}
        self._job_dtype = record_dtype(Job, memory.dtype)

        self._ops, self._bounds = (
            np.array(program.ops, record_dtype(Op, memory.dtype)),
            np.array(program.bounds, np.int64),
        )
        ops, batching = self._ops, program.batching
        row_flops = ops["columns"] @ np.where(IS_PRODUCT[ops["kind"]], 2 * ops["depth"], PASS_FLOPS)
        update_flops = ops["columns"] @ (ops["depth"] * (ops["kind"] >= Kind.LEARN)) * PASS_FLOPS
        self.tick_flops = float(row_flops * batching.chunk_rows + update_flops / batching.chunks) / program.sweeps
        self._pacer = Pacer(self.tick_flops)

    def job(self, rows: int, batches: int, batch_rows: int, chunks: int, **fields: Any) -> np.ndarray:
        """A `Job` as compiled code takes it. The arrays whose addresses it holds must outlive it."""
        _, shards, shard_rows, _ = self.program.batching
        job = Job(rows, batches, batch_rows, chunks, shards, shard_rows, **self._addresses, **fields)
        return np.array([job], self._job_dtype)

    def run_alone(self, job: np.ndarray, first: int, stop: int) -> float:
        """Runs some ticks on this thread. Returns the sum of their rows' losses."""
        self._tallies.fill(0)
        self._run(job, 0, 1, first, stop)
        return self._total()

    def run_shared(
        self, job: np.ndarray, ticks: int, limit: Callable[[], int], report: Callable[[float], None], *, holding: object
    ) -> float:
        """Runs a whole job in slices, each on the team that is fastest then. Returns the sum of its losses.

        `holding` owns the job's arrays. Workers keep it alive, in case an interrupt leaves one behind.
        """
        if not self._pacer.wants_slices(ticks):
            return self.run_alone(job, 0, ticks)
        self._tallies.fill(0)
        most = min(limit(), self.program.batching.shards)
        done = 0
        while done < ticks:
            size, count = self._pacer.next_slice(most, ticks - done)
            stop = min(ticks, done + count)
            self._flags.fill(0)
            work = functools.partial(self._run_slice, job, size, done, stop, holding)
            threads.run_team(size, work, lambda: self._flags[0].fill(1))
            done = stop
            report(done / ticks)
        return self._total()

    def _run_slice(self, job: np.ndarray, size: int, first: int, stop: int, holding: object, member: int) -> None:
        if member:
            self._run(job, member, size, first, stop)
            return
        if size > 1:
            warm = first + WARM_TICKS if stop - first > WARM_TICKS else first
            self._run(job, 0, size, first, warm)
            first = warm
        began = time.perf_counter()
        self._run(job, 0, size, first, stop)
        self._pacer.record(size, stop - first, time.perf_counter() - began)

    def _run(self, job: np.ndarray, member: int, size: int, first: int, stop: int) -> None:
        spare = threads.spare(self.memory.dtype)
        interpreter.run(job, self._ops, self._bounds, spare, member, size, first, stop)

    def _total(self) -> float:
        return sum(self._tallies[:, 0].tolist())
