"""A routine with the memory that it runs in, and the running of it."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ..plan.layout import aligned_zeros
from ..plan.ops import Optimizer, optimizer_record, record_dtype
from ..plan.stages import Rule
from . import threads
from .job import ELEMENTS, FLAG_BYTES, TALLY_STRIDE, Job, Table
from .pacing import WARM_TICKS, Pacer
from .routines import Routine, address


def table(array: np.ndarray, offset: np.ndarray | None = None, factor: np.ndarray | None = None) -> Table:
    element = ELEMENTS.index(np.dtype(np.uint8) if array.dtype == bool else array.dtype.newbyteorder("="))
    row_bytes, column_bytes = array.strides
    return Table(
        address(array), row_bytes, column_bytes, element, address(offset), address(factor), not array.dtype.isnative
    )


class Workspace:
    """Serves one caller at a time."""

    def __init__(self, routine: Routine, parameters: np.ndarray) -> None:
        self.routine, self.parameters = routine, parameters
        self.scratch = aligned_zeros(routine.scratch.size, routine.dtype)
        self.scratch[routine.scratch.one] = 1
        self._tallies = aligned_zeros((routine.tallies, TALLY_STRIDE), np.float64)
        self._flags = aligned_zeros((routine.most_members + 1, FLAG_BYTES // 8), np.int64)
        buffers = {"parameters": parameters, "scratch": self.scratch, "tallies": self._tallies, "flags": self._flags}
        self._fields: dict[str, Any] = routine.fields | {name: address(buffer) for name, buffer in buffers.items()}
        self._pacer = Pacer(routine.tick_flops)

    def job(self, rows: int, batches: int, batch_rows: int, chunks: int, **fields: Any) -> np.ndarray:
        """A `Job` as compiled code takes it. The arrays whose addresses it holds must outlive it."""
        job = Job(rows, batches, batch_rows, chunks, **self._fields | fields)
        return np.array([job], record_dtype(Job, self.routine.dtype))

    def optimizer(self, rule: Rule, moments: np.ndarray) -> Optimizer:
        distance = (address(moments) - self._fields["parameters"]) // moments.itemsize
        return optimizer_record(rule, distance, moments.shape[1])

    def run_alone(self, job: np.ndarray, first: int, stop: int) -> float:
        """Runs some ticks on this thread. Returns the sum of their rows' losses."""
        self._tallies.fill(0)
        self._run(job, 0, 1, first, stop)
        return self._total()

    def run_shared(
        self,
        job: np.ndarray,
        ticks: range,
        limit: Callable[[], int],
        report: Callable[[float], None],
        *,
        holding: object,
    ) -> float:
        """Runs some ticks in slices, each on the team that is fastest then. Returns the sum of its losses.

        `holding` owns the job's arrays. Workers keep it alive, in case an interrupt leaves one behind.
        """
        if not self._pacer.wants_slices(len(ticks)):
            return self.run_alone(job, ticks.start, ticks.stop)
        self._tallies.fill(0)
        most = min(limit(), self.routine.most_members)
        done = ticks.start
        while done < ticks.stop:
            size, count = self._pacer.next_slice(most, ticks.stop - done)
            stop = min(ticks.stop, done + count)
            self._flags.fill(0)
            work = functools.partial(self._run_slice, job, size, done, stop, holding)
            began = time.perf_counter()
            threads.run_team(size, work, lambda: self._flags[0].fill(1))
            self._pacer.settle(size, stop - done, time.perf_counter() - began)
            done = stop
            report(done / ticks.stop)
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
        self.routine.loop.call(address(job), threads.spare(), member, size, first, stop)

    def _total(self) -> float:
        with np.errstate(all="ignore"):  # a diverged run is the caller's to report
            return float(np.add.accumulate(self._tallies[:, 0])[-1])  # in order, as `direct.step` adds them
