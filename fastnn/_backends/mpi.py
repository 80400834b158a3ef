"""The CPU engine on one of several MPI ranks, each with rows of its own."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from fastnn_kernels.cpu import program
from fastnn_kernels.cpu.schedule import batching
from fastnn_kernels.cpu.schedule.instructions import Instruction, Opcode, StatisticsRow
from fastnn_kernels.formulas.normalization import merged
from fastnn_kernels.graph.steps import Objective
from fastnn_kernels.graph.tensors import Tensor
from fastnn_kernels.memory import address

from .._ranks import Ranks
from . import cpu
from .loop import Loop
from .protocol import Dataset, Plan, Report

UNSLICED_FLOPS = 1e9  # too short to need interrupting


class Share(NamedTuple):
    """One rank's part of a batch."""

    start: int  # in its own order of rows
    rows: int
    others: int  # the rows that other ranks add to its gradient
    earlier: int  # the rows of lower ranks


def shares(bounds: np.ndarray, counts: list[int]) -> Iterator[np.ndarray]:
    """For each rank, how many of its rows lie before each bound of a pass. A batch takes from all in proportion."""
    remaining, bounds = sum(counts), bounds.astype(object)  # whose products cannot overflow
    for count in counts:
        own = bounds * count // remaining
        yield own.astype(np.int64)
        remaining, bounds = remaining - count, bounds - own


class RankLoop(Loop):
    def __init__(self, backend: cpu.Backend, ranks: Ranks) -> None:
        super().__init__(backend)
        self._ranks, self._cores = ranks, ranks.share_of_cores()

    def session(self, data: Dataset, beside: Any) -> "RankSession":
        return RankSession(self.backend, data, self._ranks, self._cores)


class RankSession(cpu.Session):
    """Each exchange of a pass carries one more number, which is 1 from a rank that has failed."""

    def __init__(self, backend: Any, data: Dataset, ranks: Ranks, cores: int) -> None:
        super().__init__(backend, data)
        self._ranks, self._cores, self._counts = ranks, cores, ranks.gather("the numbers of rows", data.rows)
        self.rows = sum(self._counts)
        self._exchanges_done = self._exchanges_due = 0

    def infer(
        self, output: Tensor | None, objective: Objective | None, threads: int | None
    ) -> tuple[np.ndarray, float]:
        outputs, loss = super().infer(output, objective, threads or self._cores)
        return outputs, sum(self._ranks.gather("a loss", loss * self.data.rows)) / self.rows

    def calibrate(self, threads: int | None) -> None:
        graph, rows = self.architecture.calibration, self.data.rows
        assert graph is not None
        steps = program.for_calibration(graph, self.form, batching.for_exchange(graph, self.form, rows))
        self._workspace = self.backend.borrow(steps)
        self._job = self.job(self._workspace)
        with self._exchanging("batch norms", (), len(steps.sums), functools.partial(self._complete, 0)):
            self._sweeps(rows, self.rows - rows, threads or self._cores, exchanges=True)

    def train(self, plan: Plan, state: Any, threads: int | None, report: Report) -> tuple[float, bool]:
        ranks, every = self._ranks, plan.average_every
        bounds = np.append(np.arange(plan.batches) * plan.batch_rows, self.rows)
        earlier = np.zeros(plan.batches, np.int64)
        for _, starts in zip(range(ranks.rank + 1), shares(bounds, self._counts), strict=False):
            earlier += (sizes := np.diff(starts))
        steps = self.training_program(plan, int(sizes.max()), exchanged=True)
        if every:
            if len(steps.sums) > 1 and sizes.min() < 2:
                raise ValueError("with average_every, BatchNorm needs two rows or more of each batch on each rank")
            self._agreed = self.backend.parameters.copy()
        others = 0 if every else np.diff(bounds) - sizes
        batches = np.column_stack(np.broadcast_arrays(starts[:-1], sizes, others, earlier - sizes)).tolist()

        self._workspace, self._order = self.backend.borrow(steps), self.order(plan, state)
        self._job = job = self.training_job(self._workspace, plan, state)
        job.batches, first_entry, first_rate, total = 1, address(self._order), job.rates, 0.0
        settings = (plan.rule, plan.batch_rows, every, f"rates {zlib.crc32(plan.rates.data):08x}")
        exchanges = -(-plan.batches // every) if every else plan.batches * len(steps.sums)
        exchange = functools.partial(self._average, state) if every else functools.partial(self._complete, 0)
        with self._exchanging("optimizer and batch size", settings, exchanges, exchange):
            for batch, (start, rows, others, job.earlier_rows) in enumerate(map(Share._make, batches)):
                job.order, job.rates = first_entry + 8 * start, first_rate + 8 * batch * job.rate_step
                job.first_step = state.counters.steps + batch
                total += self._sweeps(rows, others, threads or self._cores, exchanges=not every)
                if every and ((batch + 1) % every == 0 or batch + 1 == plan.batches):
                    self._average(state)
                report((batch + 1) / plan.batches)
        outcomes = ranks.gather("the epoch's loss", (total / self.rows, self.backend.is_finite(state)))
        return sum(loss for loss, _ in outcomes), all(finite for _, finite in outcomes)

    @contextlib.contextmanager
    def _exchanging(self, topic: str, settings: Any, exchanges: int, exchange: Callable[..., None]) -> Iterator[None]:
        """A rank that fails in this context joins the others' next `exchange`, and tells them."""
        self._exchanges_done = self._exchanges_due = 0
        try:
            with self._ranks.uninterrupted():
                self._ranks.agree(topic, settings)
                self._exchanges_due = exchanges
            yield
        except BaseException:
            if self._exchanges_done < self._exchanges_due:
                exchange(failed=True)
            raise
        self.backend.give_back(self._workspace)

    def _sweeps(self, rows: int, others: int, threads: int, *, exchanges: bool) -> float:
        """One batch. Returns this rank's part of its loss, times its rows."""
        workspace, job, total = self._workspace, self._job, 0.0
        chunks, sweeps = job.chunks, len(workspace.program.sums)
        # A rank with no rows of the batch still makes the update, which needs a row to happen at all.
        job.rows, job.other_rows = rows or 1, others - (not rows)
        for sweep in range(sweeps):
            ticks = range(sweep * chunks, (sweep + 1) * chunks)
            if rows and threads == 1 and workspace.program.tick_flops * chunks < UNSLICED_FLOPS:
                total += workspace.run_alone(job, ticks.start, ticks.stop)
            elif rows:
                total += workspace.run_shared(job, ticks, lambda: threads, holding=self)
            if exchanges:
                self._complete(rows)
        if rows or others:
            total += workspace.run_alone(job, sweeps * chunks, (sweeps + 1) * chunks) * rows / (rows + others)
        return total

    def _complete(self, rows: int, *, failed: bool = False) -> None:
        """Turns the last sweep's sum over this rank's `rows` into the sum over the whole batch."""
        sums = self._workspace.program.sums
        op = sums[self._exchanges_done % len(sums)]
        if op.code == Opcode.GRADIENT:
            gradient = self._workspace.scratch[op.target.start :][: op.columns + 1]
            if not rows:
                gradient.fill(0)
            self._add_up(gradient, failed)
        elif op.code == Opcode.NORM_GRADIENT:
            pair = self._statistics(op, StatisticsRow.GAIN_GRADIENT)
            pair[...] = self._add_up(np.append(pair if rows else np.zeros_like(pair), 0), failed).reshape(pair.shape)
        else:
            pair, table = self._statistics(op, StatisticsRow.MEAN), np.zeros((self._ranks.size, 3, op.columns))
            table[self._ranks.rank] = (*pair, np.full(op.columns, rows)) if rows else 0
            mean, variance, seen = np.zeros((3, op.columns))
            for *moments, count in self._add_up(np.append(table, 0), failed).reshape(table.shape):
                seen = seen + count
                with np.errstate(all="ignore"):  # a diverged run is the caller's to report
                    mean, variance = pair[...] = merged(
                        mean, variance, moments[0], moments[1], count / np.maximum(seen, 1)
                    )

    def _statistics(self, op: Instruction, first: StatisticsRow) -> np.ndarray:
        start, stride = op.statistics.row(first)
        return self._workspace.scratch[start:][: 2 * stride].reshape(2, stride)[:, : op.columns]

    def _average(self, state: Any, *, failed: bool = False) -> None:
        """Of the changes since the last time, so that a frozen weight stays exact. Moments wait for the pass's end."""
        parameters, last = self.backend.parameters, self._exchanges_done + 1 == self._exchanges_due
        moments = state.moments if last else state.moments[:0]
        with np.errstate(all="ignore"):
            own = np.concatenate([parameters - self._agreed, moments.ravel(), np.zeros(1, parameters.dtype)])
            own *= self.data.rows / self.rows
            changes, means = np.split(self._add_up(own, failed), [len(parameters)])
            self._agreed += changes
        parameters[...], moments[...] = self._agreed, means.reshape(moments.shape)

    def _add_up(self, numbers: np.ndarray, failed: bool) -> np.ndarray:
        """In place. The last number is the flag, and the rest are returned."""
        numbers[-1] = failed
        with self._ranks.uninterrupted():
            self._ranks.comm.Allreduce(MPI.IN_PLACE, numbers)
            self._exchanges_done = self._exchanges_due if numbers[-1] else self._exchanges_done + 1
        if numbers[-1] and not failed:
            self._ranks.gather("the cause of a failure", None)
        return numbers[:-1]
