"""The scores that a run takes after each epoch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._backends.protocol import Dataset
from .._ranks import Ranks
from ..losses import Task
from .options import Options


class Monitor:
    """`sides` has the training rows and any validation rows, each with the X that the user gave."""

    def __init__(
        self, options: Options, task: Task, model: Callable[[], Any], sides: list[tuple[Dataset, Any]], ranks: Ranks
    ) -> None:
        from .._scoring import Scorer, named  # which imports scikit-learn

        scorers, watched = named(options.metrics or ()), options.monitor
        if watched and watched not in scorers:
            scorers.setdefault(watched := watched.removeprefix("val_"), watched)
        if taken := [name for name in scorers if name == "loss" or name.startswith("val_")]:
            raise ValueError(f"a metric cannot be named {taken[0]!r}, which the history uses")
        self._task, self._model, self._ranks, self._sessions = task, model, ranks, dict[str, Any]()
        self._sides = {
            prefix: (
                data.weighted(),
                {prefix + name: Scorer(scorer, X if ranks.size == 1 else None) for name, scorer in scorers.items()},
            )
            for prefix, (data, X) in zip(("", "val_"), sides, strict=False)
        }
        self.names = [name for _, scorers in self._sides.values() for name in scorers]
        self.watched = watched and list(self._sides)[-1] + watched

    def scores(self, loop: Any, threads: int | None) -> dict[str, float]:
        scores, output = {}, loop.backend.architecture.inference.output
        for prefix, (data, scorers) in self._sides.items():
            if prefix not in self._sessions:
                self._sessions[prefix] = loop.backend.open(data, loop.training)
            own = self._sessions[prefix].infer(output, None, threads)[0], data.chosen()[0]
            outputs, targets = map(np.concatenate, zip(*self._ranks.gather("the outputs", own), strict=True))
            loop.release()  # a scorer may predict with the model
            for name, scorer in scorers.items():
                scores[name] = scorer(self._model, self._task, data.row_numbers, outputs, targets)
        if self.watched and math.isnan(scores[self.watched]):
            raise ValueError(f"{self.watched} is NaN on these rows, so it cannot say when to stop")
        return scores


def monitor_for(options: Options, *arguments: Any) -> Monitor | None:
    return Monitor(options, *arguments) if options.metrics or options.monitor else None
