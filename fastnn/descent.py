"""A network under training: its optimizer's state, and passes that either finish or leave no trace."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastnn_kernels.formulas.hashing import GOLDEN
from fastnn_kernels.formulas.updates import RULES, moment_count
from fastnn_kernels.plan.layout import aligned_zeros
from fastnn_kernels.plan.stages import Objective

from . import schedules
from .backends.protocol import Dataset, Pass
from .network import Network, Stream, generator
from .optimizers import Optimizer

# A loss that has grown this many times over is lost, though float64 may take hundreds of epochs to overflow.
HOPELESS_GROWTH = 1e30


class DivergenceError(ValueError):
    """The loss or the weights stopped being finite."""


class Settings(NamedTuple):
    objective: Objective
    optimizer: Optimizer
    batch_size: int | None
    shuffle: bool
    device: str
    threads: int | None


class Descent:
    def __init__(self, network: Network, seed: int) -> None:
        self.network = network
        self.steps = self.epochs = 0
        self.formula = "sgd"  # whose moments these are
        self.moments = self._zero_moments()
        self._noise_key, self._shuffle_key = map(
            int, generator(seed, Stream.TRAINING).integers(2**32, size=2)
        )
        self._saved: list[np.ndarray] = []

    def use(self, formula: str) -> None:
        """Another rule's moments and count of steps mean nothing to this one."""
        if formula != self.formula:
            self.formula, self.steps = formula, 0
            self.moments, self._saved = self._zero_moments(), []

    def advance(
        self,
        data: Dataset,
        settings: Settings,
        *,
        moment: str,
        held_out: Dataset | None = None,
        first_loss: float = math.inf,
        report: Callable[[float], None] = lambda fraction: None,
    ) -> tuple[float, float | None]:
        """One pass over `data`: its loss, and then that of `held_out`. `moment` names it in an error."""
        plan = self._plan(data.rows, settings)
        live = [self.network.parameters, self.moments]
        self._saved = self._saved or [np.empty_like(array) for array in live]
        _copy(live, self._saved)
        try:
            loss = self.network.backend(settings.device).train(data, plan, settings.threads, report)
            _require(math.isfinite(loss), moment, f"the loss is {loss}")
            _require(
                abs(loss) < HOPELESS_GROWTH * max(1, abs(first_loss)), moment, f"the loss grew to {loss:.3g}"
            )
            _require(all(np.isfinite(array).all() for array in live), moment, "an update overflowed")
            held_loss = None if held_out is None else self.loss(held_out, settings)
            _require(math.isfinite(held_loss or 0), moment, f"the validation loss is {held_loss}")
        except BaseException:
            _copy(self._saved, live)
            raise
        self.steps += plan.batches
        return loss, held_loss

    def loss(self, data: Dataset, settings: Settings) -> float:
        backend = self.network.backend(settings.device)
        return backend.infer(data, None, settings.objective, settings.threads)[1] + self.network.penalty()

    def _plan(self, rows: int, settings: Settings) -> Pass:
        rule = settings.optimizer.rule()
        self.use(rule.formula)
        batch_rows = min(rows, settings.batch_size or rows)
        batches = -(-rows // batch_rows)
        if self.network.normalizes_batches and rows % batch_rows == 1:
            batches -= 1  # one row has no variance, so it joins the batch before it
        rates = schedules.rates(settings.optimizer.learning_rate, self.steps, batches)
        shuffled = settings.shuffle and batches > 1
        shuffle_key = (self._shuffle_key + self.epochs * GOLDEN) % 2**32 if shuffled else None
        return Pass(
            settings.objective,
            rule,
            self.moments,
            batches,
            batch_rows,
            rates,
            self.steps,
            self._noise_key,
            shuffle_key,
        )

    def _zero_moments(self) -> np.ndarray:
        layout = self.network.layout
        return aligned_zeros((moment_count(RULES[self.formula]), layout.size), layout.dtype)


def _copy(sources: list[np.ndarray], targets: list[np.ndarray]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target[...] = source


def _require(condition: bool, moment: str, symptom: str) -> None:
    if not condition:
        raise DivergenceError(
            f"training diverged in {moment}: {symptom}. The weights and the optimizer are as they were before it. "
            "Lower the learning rate, or scale the data with Standardize() and TargetScale()."
        )
