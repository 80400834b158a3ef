"""The loop over a run's epochs, and the copies of its state that it keeps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnn_kernels.formulas import stopping as rules
from fastnn_kernels.graph.steps import Objective

from .._memory import require_memory
from .protocol import Backend, Dataset, Plan, Report

Request = tuple["Loop", Plan, Report]


class Loop:
    """The loop over one run's epochs. Here Python drives it; a device that compiles it overrides `advance`."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.release = backend, backend.release
        self.losses = np.empty((0, 2))  # of the last request's epochs: its own, and the one measured after it
        self._slots: np.ndarray | None = None

    def open(self, state: Any, stopping: Any, data: Dataset, measured: Dataset | None, calibrates: bool) -> None:
        """After each epoch it `calibrates`, if that is true, and takes the loss of the `measured` rows."""
        self.state, self.stopping, self.calibrates = state, stopping, calibrates
        self.training = self.session(data, None)
        self.measuring = measured and self.session(measured, self.training)
        self.calibration: Any = self.backend.architecture.calibration and self.session(data.weighted(), self.training)
        self.rows = self.training.rows

    def session(self, data: Dataset, beside: Any) -> Any:
        return self.backend.open(data, beside)

    def calibrate(self, threads: int | None) -> None:
        self.calibration.calibrate(threads)

    def measure(self, objective: Objective, threads: int | None) -> float:
        return (self.measuring or self.training).infer(None, objective, threads)[1] + self.backend.penalty()

    @classmethod
    def advance(cls, requests: Sequence[Request], threads: int | None) -> None:
        """Runs each plan until it ends or its run has a verdict. All the loops are of this class."""
        for loop, plan, _ in requests:
            loop.losses = np.zeros((plan.epochs, 2))
        for epoch in range(max(plan.epochs for _, plan, _ in requests)):
            active = [
                (loop, plan.of_epoch(epoch), lambda part, report=report, n=plan.epochs, e=epoch: report((e + part) / n))
                for loop, plan, report in requests
                if epoch < plan.epochs and not loop.stopping.verdict
            ]
            for (loop, plan, _), figures in zip(active, cls.epoch(active, threads), strict=True):
                loop.conclude(epoch, plan, *figures)
            if not active:
                break

    @classmethod
    def epoch(cls, requests: Sequence[Request], threads: int | None) -> list[tuple[float, bool, float]]:
        """For each: its loss, whether its state is finite, and the measured loss."""
        figures = []
        for loop, plan, report in requests:
            loss, finite = loop.training.train(plan, loop.state, threads, report)
            if loop.calibrates:
                loop.calibrate(threads)
            figures.append((loss, finite, loop.measure(plan.objective, threads) if loop.measuring else 0.0))
        return figures

    def conclude(self, epoch: int, plan: Plan, loss: float, finite: bool, measured: float) -> None:
        self.losses[epoch] = loss, measured
        if not rules.diagnose(self.stopping, loss, finite, measured):
            self.state.counters.steps += plan.batches
            self.state.counters.epochs += 1
            if (slot := rules.slot_after_epoch(self.stopping)) != rules.LIVE:
                self.save(slot)
            rules.accept(self.stopping, slot, loss, measured)

    @property
    def slots(self) -> np.ndarray:
        """Each has room for the parameters and the optimizer's buffer. Memory is taken as they are written."""
        if self._slots is None:
            parameters, used = self.backend.parameters, min(rules.SLOTS, self.stopping.last_epoch or rules.SLOTS)
            require_memory((used + 1) * (parameters.nbytes + self.state.buffer.nbytes), "training")
            self._slots = self.new_slots((rules.SLOTS, parameters.size + self.state.buffer.size), parameters.dtype)
        return self._slots

    def new_slots(self, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        return np.empty(shape, dtype)

    def save(self, slot: int) -> None:
        size, used, copy = self.backend.parameters.size, self.state.used, self.slots[slot]
        copy[:size], copy[size : size + used.size] = self.backend.parameters, used

    def restore(self, slot: int) -> None:
        size, copy = self.backend.parameters.size, self.slots[slot]
        for _ in range(2):  # the counters say how many moments follow them
            self.state.used[...] = copy[size : size + self.state.used.size]
        self.backend.parameters[...] = copy[:size]

    def parameters_in(self, slot: int) -> np.ndarray:
        return self.backend.current() if slot == rules.LIVE else self.slots[slot, : self.backend.parameters.size]

    def close(self) -> None:
        self.release()
