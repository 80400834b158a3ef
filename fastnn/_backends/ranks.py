"""The CPU engine on one of several MPI ranks, each with rows of its own."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from fastnn_kernels.cpu.routines import address
from fastnn_kernels.formulas.normalization import merged
from fastnn_kernels.plan.ops import Kind, Op, StatisticsRow
from fastnn_kernels.plan.stages import Objective

from . import cpu
from .group import Group
from .protocol import Dataset, Pass, Trained

STEP_FIELDS = ["rows", "other_rows", "earlier_rows", "order", "first_step"]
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


class Session(cpu.Session):
    """Each exchange of a pass carries one more number, which is 1 from a rank that has failed."""

    def __init__(self, engine: Any, data: Dataset, group: Group) -> None:
        super().__init__(engine, data)
        self._group, self._counts = group, group.gather("the numbers of rows", data.rows)
        self.all_rows = sum(self._counts)
        self._exchanges_done = self._exchanges_due = 0

    def infer(self, depth: int | None, objective: Objective | None, threads: int | None) -> tuple[np.ndarray, float]:
        outputs, loss = super().infer(depth, objective, threads)
        return outputs, sum(self._group.gather("a loss", loss * self._data.rows)) / self.all_rows

    def train(self, plan: Pass, threads: int | None, report: Callable[[float], None]) -> Trained:
        group, rows, every = self._group, self.all_rows, plan.average_every
        bounds = np.append(np.arange(plan.batches) * plan.batch_rows, rows)
        earlier = np.zeros(plan.batches, np.int64)
        for _, starts in zip(range(group.rank + 1), shares(bounds, self._counts), strict=False):
            earlier += (sizes := np.diff(starts))
        self._load(plan, int(sizes.max()), exchanged=True)
        self._sums, self._order_address = self._workspace.routine.sums, address(self._shuffler.order)
        if every:
            if len(self._sums) > 1 and sizes.min() < 2:
                raise ValueError("with average_every, BatchNorm needs two rows or more of each batch on each rank")
            self._agreed = self._engine.parameters.copy()
        others = 0 if every else np.diff(bounds) - sizes
        steps = np.column_stack(np.broadcast_arrays(starts[:-1], sizes, others, earlier - sizes)).tolist()

        self._exchanges_done = self._exchanges_due = 0
        try:
            settings = (plan.rule, plan.batch_rows, every, f"rates {zlib.crc32(plan.rates.data):08x}")
            with group.uninterrupted():
                group.agree("optimizer and batch size", settings)
                self._exchanges_due = -(-plan.batches // every) if every else plan.batches * len(self._sums)
            total = 0.0
            for batch, share in enumerate(map(Share._make, steps)):
                total += self._step(plan, batch, share, threads or self._cores)
                if every and ((batch + 1) % every == 0 or batch + 1 == plan.batches):
                    self._average(plan)
                report((batch + 1) / plan.batches)
        except BaseException:
            if self._exchanges_done < self._exchanges_due:
                self._average(plan, failed=True) if every else self._complete(0, failed=True)
            raise
        outcomes = group.gather("the epoch's loss", self._engine.outcome(total / rows, plan))
        return Trained(sum(loss for loss, _ in outcomes), all(finite for _, finite in outcomes))

    def _step(self, plan: Pass, batch: int, share: Share, threads: int) -> float:
        """Returns this rank's part of the batch's loss, times its rows."""
        workspace, job, total, (start, rows, others, earlier) = self._workspace, self._job, 0.0, share
        chunks = workspace.routine.batching.chunks
        # A rank with no rows of the batch still makes the update, which needs a row to happen at all.
        job[STEP_FIELDS] = (
            rows or 1,
            others - (not rows),
            earlier,
            self._order_address + 8 * start,
            plan.first_step + batch,
        )
        self._rates[0] = plan.rates[batch % len(plan.rates)]
        for sweep in range(len(self._sums)):
            ticks = range(sweep * chunks, (sweep + 1) * chunks)
            if rows and threads == 1 and workspace.routine.tick_flops * chunks < UNSLICED_FLOPS:
                total += workspace.run_alone(job, ticks.start, ticks.stop)
            elif rows:
                total += workspace.run_shared(job, ticks, lambda: threads, lambda fraction: None, holding=self)
            if not plan.average_every:
                self._complete(rows)
        if rows or others:
            penalty = workspace.run_alone(job, len(self._sums) * chunks, (len(self._sums) + 1) * chunks)
            total += penalty * rows / (rows + others)
        return total

    def _complete(self, rows: int, *, failed: bool = False) -> None:
        """Turns the last sweep's sum over this rank's `rows` into the sum over the whole batch."""
        op = self._sums[self._exchanges_done % len(self._sums)]
        if op.kind == Kind.GRADIENT:
            gradient = self._workspace.scratch[op.target.start :][: op.columns + 1]
            if not rows:
                gradient.fill(0)
            self._add_up(gradient, failed)
        elif op.kind == Kind.NORM_GRADIENT:
            pair = self._statistics(op, StatisticsRow.GAIN_GRADIENT)
            pair[...] = self._add_up(np.append(pair if rows else np.zeros_like(pair), 0), failed).reshape(pair.shape)
        else:
            pair, table = self._statistics(op, StatisticsRow.MEAN), np.zeros((self._group.size, 3, op.columns))
            table[self._group.rank] = (*pair, np.full(op.columns, rows)) if rows else 0
            mean, variance, seen = np.zeros((3, op.columns))
            for *moments, count in self._add_up(np.append(table, 0), failed).reshape(table.shape):
                seen = seen + count
                with np.errstate(all="ignore"):  # a diverged run is the caller's to report
                    mean, variance = pair[...] = merged(
                        mean, variance, moments[0], moments[1], count / np.maximum(seen, 1)
                    )

    def _statistics(self, op: Op, first: StatisticsRow) -> np.ndarray:
        start, stride = op.statistics.row(first)
        return self._workspace.scratch[start:][: 2 * stride].reshape(2, stride)[:, : op.columns]

    def _average(self, plan: Pass, *, failed: bool = False) -> None:
        """Of the changes since the last time, so that a frozen weight stays exact. Moments wait for the pass's end."""
        parameters, last = self._engine.parameters, self._exchanges_done + 1 == self._exchanges_due
        moments = plan.moments if last else plan.moments[:0]
        with np.errstate(all="ignore"):
            own = np.concatenate([parameters - self._agreed, moments.ravel(), np.zeros(1, parameters.dtype)])
            own *= self._data.rows / self.all_rows
            changes, means = np.split(self._add_up(own, failed), [len(parameters)])
            self._agreed += changes
        parameters[...], moments[...] = self._agreed, means.reshape(moments.shape)

    def _add_up(self, numbers: np.ndarray, failed: bool) -> np.ndarray:
        """In place. The last number is the flag, and the rest are returned."""
        numbers[-1] = failed
        with self._group.uninterrupted():
            self._group.comm.Allreduce(MPI.IN_PLACE, numbers)
            self._exchanges_done = self._exchanges_due if numbers[-1] else self._exchanges_done + 1
        if numbers[-1] and not failed:
            self._group.gather("the cause of a failure", None)
        return numbers[:-1]
