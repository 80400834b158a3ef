"""Learning a few rows at a time, for `Trainer.step` and `partial_fit`."""

import functools
from typing import Any

import numpy as np

from fastnn_kernels.plan.stages import Form

from . import schedules
from ._backends.shortcuts import PLAIN_TYPES, StepShortcut, from_list, most_rows
from ._data.targets import target_limits
from .descent import Descent, Settings

KEPT_BATCH_SIZES = 4


class Learner:
    """A descent's steps under one objective and rule, by the CPU's shortcut."""

    def __init__(self, descent: Descent, settings: Settings, labels: bool) -> None:
        network, formula = descent.network, settings.objective.formula
        self.descent, self.rate, self.labels, self._moments = descent, settings.rate, labels, descent.moments
        # Only the long way checks that probabilities sum to 1.
        self.checks_targets = labels or formula != "cross_entropy"
        self._sizes = range(1 + network.normalizes_batches, 1 + most_rows(network.layout))
        self._shortcut = functools.lru_cache(KEPT_BATCH_SIZES)(
            functools.partial(
                StepShortcut,
                network.layout,
                network.parameters,
                network.scalings(),
                form=Form(labels, bfloat16=settings.bfloat16),
                limits=target_limits(formula, labels, network.outputs),
                objective=settings.objective,
                rule=settings.rule,
                moments=descent.moments,
                noise_key=descent.noise_key,
            )
        )

    def serves(self, labels: bool) -> bool:
        return labels == self.labels and self.descent.moments is self._moments

    def step(self, X: Any, y: Any, weights: np.ndarray | None = None) -> float | None:
        """The rows' loss before their update; or None, with nothing changed, if they must take the long way."""
        X, y = from_list(X) if type(X) is list else X, from_list(y) if type(y) is list else y
        if not (type(X) in PLAIN_TYPES and type(y) in PLAIN_TYPES and X.ndim == 2 and len(X) in self._sizes):
            return None
        shortcut, descent = self._shortcut(len(X)), self.descent
        if descent.moments is not self._moments or not shortcut.load(X, y, weights):
            return None
        rate = schedules.rates(self.rate, descent.steps, 1).item() if callable(self.rate) else self.rate
        descent.steps += 1  # first, because Ctrl-C is most often raised as the kernel returns
        loss = shortcut.run(descent.steps - 1, rate)
        if loss != loss:
            descent.steps -= 1
            return None
        return loss
