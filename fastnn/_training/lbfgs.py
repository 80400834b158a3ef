"""L-BFGS as a run's loop. Any device gives the loss and its gradient, by a step whose rule keeps that gradient."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastnn_kernels.cpu.threads import blas_on_one_thread
from fastnn_kernels.formulas.stopping import Verdict

from .._backends.loop import Loop
from .._backends.protocol import Plan, Report
from .curvature import Curvature

MOST_TRIALS, GROWTH, ROUNDING = 40, 4.0, 1e-6
THREADED_DOT = 4096  # the length from which BLAS may use threads
SUFFICIENT_DECREASE, SUFFICIENT_FLATTENING = 1e-4, 0.9  # the weak Wolfe conditions


class Point(NamedTuple):
    parameters: np.ndarray  # float64, as is the gradient
    loss: float
    gradient: np.ndarray


class LineSearchLoop(Loop):
    """An epoch is an iteration. The parameters are the host's between any two passes."""

    def __init__(self, device_loop: Loop, history: int) -> None:
        super().__init__(device_loop.backend)
        self._device_loop, self._history = device_loop, history

    def session(self, *arguments: Any) -> Any:
        return self._device_loop.session(*arguments)

    @classmethod
    def advance(cls, requests: Sequence[Any], threads: int | None) -> None:
        for loop, plan, report in requests:
            # BLAS's idle threads would spin on our cores. A step that overflows is only one that went too far.
            is_short = loop.backend.parameters.size < THREADED_DOT
            with contextlib.nullcontext() if is_short else blas_on_one_thread(), np.errstate(all="ignore"):
                loop.iterate(plan, threads, report)

    def iterate(self, plan: Plan, threads: int | None, report: Report) -> None:
        state, parameters = self.state, self.backend.parameters
        if not state.curvature or state.curvature.history != self._history:
            state.curvature = Curvature(self.backend.architecture.layout, self._history)
        self.losses, self._pass = np.zeros((plan.epochs, 2)), (plan.of_epoch(0), state, threads, lambda _: None)
        self.release()
        (self._gradient,) = state.moments
        here = self._evaluated(parameters.astype(np.float64))
        for epoch in range(plan.epochs):
            there = self._search(here)
            if there is None and state.curvature.pairs:  # which may be all that misleads
                state.curvature.pairs = 0
                there = self._search(here)
            parameters[...], self._gradient[...] = (there or here).parameters, 0  # a failed trial may have left NaN
            if self.calibrates:
                self.calibrate(threads)
            measured = self.measure(plan.objective, threads) if self.measuring else 0.0
            self.release()
            self.conclude(epoch, plan, here.loss, bool(there) or bool(np.isfinite(here.gradient).all()), measured)
            if there is None:
                self.stopping.verdict = self.stopping.verdict or Verdict.STOPPED
                break
            state.curvature.push(there.parameters - here.parameters, there.gradient - here.gradient)
            if self.stopping.verdict:
                break
            here = there
            report((epoch + 1) / plan.epochs)

    def _evaluated(self, parameters: np.ndarray) -> Point:
        self.backend.parameters[...] = parameters
        parameters = self.backend.parameters.astype(np.float64)  # as they were rounded
        loss, finite = self.training.train(*self._pass)
        self.release()
        return Point(parameters, loss if finite else math.inf, self._gradient.astype(np.float64))

    def _search(self, start: Point) -> Point | None:
        """A lower point along the quasi-Newton direction, and a flatter one if that can be found."""
        direction = self.state.curvature.direction(start.gradient)
        if not -math.inf < (first_slope := float(start.gradient.dot(direction))) < 0:
            return None
        length = 1.0 if self.state.curvature.pairs else 1 / math.sqrt(-first_slope)
        best, short, slope, long, long_loss = start, 0.0, first_slope, math.inf, math.inf
        for _ in range(MOST_TRIALS):
            trial = self._evaluated(start.parameters + length * direction)
            if (
                long == math.inf
                and abs(trial.loss - best.loss) <= ROUNDING * abs(best.loss)
                and (trial.gradient.dot(direction) < SUFFICIENT_FLATTENING * first_slope)
            ):
                best, short = min(best, trial, key=lambda point: point.loss), length  # too short for the loss to show
            elif not trial.loss < min(best.loss, start.loss + SUFFICIENT_DECREASE * length * first_slope):
                long, long_loss = length, trial.loss
            else:
                best, short, slope = trial, length, float(trial.gradient.dot(direction))
                if slope >= SUFFICIENT_FLATTENING * first_slope:
                    break
            if long == math.inf:
                length *= GROWTH
            else:  # the least of the parabola through both ends, kept away from them
                fall = -slope * (long - short)
                share = fall / rise / 2 if (rise := long_loss - best.loss + fall) > 0 else 0.0
                length = short + (long - short) * min(max(0.1, share), 0.5)
        return None if best is start else best
