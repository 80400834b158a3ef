"""Ensemble."""

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._arguments import count
from .._exports import Exported
from .._files import storage
from .._files.saved import Saved, restore
from .._network import Network
from ..model import Sequential, built
from ..trainer import Trainer
from .folds import Fold
from .search import require_convergence
from .study import Fit, Study, restarted

DEFAULT_MEMBERS = 5
UNSAVED_FOLDS = "unsaved"


class Ensemble(Saved, Exported):
    """The average of several networks like the trainer's.

    Either `members` networks train on all rows, or one trains on each of `folds`, which is as for
    `cross_validate`. Member i has the trainer's seed plus i. `models` has them once they are fitted.
    """

    def __init__(self, trainer: Trainer, members: int | None = None, *, folds: Any = None) -> None:
        if members is not None and folds is not None:
            raise ValueError("give members or folds, not both: each fold has one member")
        if getattr(trainer, "comm", None) is not None:
            raise ValueError("an Ensemble trains in one process; give it a trainer without comm")
        self._template, self._folds = restarted(trainer), list(folds) if isinstance(folds, Iterator) else folds
        self._members = DEFAULT_MEMBERS if members is None else count("members", members)
        self.models: list[Sequential] = []

    def _describe(self) -> dict[str, Any]:
        return {"template": self._template, "folds": self._folds, "members": self._members, "models": self.models}

    def _restore(self, kept: Mapping[str, Any]) -> None:
        def opened(part: Any, kind: type) -> Any:  # a pickle holds the things themselves, and a file describes them
            return part if isinstance(part, kind) else restore(part, kind)

        template, self.models = kept["template"], [opened(model, Sequential) for model in kept["models"]]
        if not isinstance(template, Trainer):
            template |= {"model": opened(template["model"], Sequential), "device": "cpu", "threads": None}
        self._template, self._folds = opened(template, Trainer), kept["folds"]
        self._members = count("members", kept["members"])

    def _fitted(self) -> list[Sequential]:
        if not self.models:
            raise ValueError("the ensemble is not fitted yet")
        return self.models

    def _networks(self) -> list[Network]:
        if len({(model.layers, model.inputs, model.dtype) for model in self._fitted()}) > 1:
            raise ValueError("the members no longer have the same layers")
        return [built(model) for model in self.models]

    def save(self, path: storage.PathLike) -> None:
        """Writes a file for `fastnn.load`. It keeps `folds` only if that is a number."""
        folds = self._folds and (int(self._folds) if isinstance(self._folds, Integral) else UNSAVED_FOLDS)
        storage.write(path, self.__getstate__() | {"folds": folds})

    def __call__(self, X: ArrayLike) -> np.ndarray:
        return self.predict(X)

    def input_gradient(self, X: ArrayLike, *, device: str = "cpu", threads: int | None = None) -> np.ndarray:
        """Of the mean: (rows, outputs, inputs)."""
        first, *others = self._fitted()
        total = first.input_gradient(X, device=device, threads=threads) / len(self.models)
        for model in others:
            total += model.input_gradient(X, device=device, threads=threads) / len(self.models)
        return total

    def fit(self, X: ArrayLike, y: ArrayLike, *, threads: int | None = None, **options: Any) -> Self:
        """Trains every member from its seed. `options` are as for `cross_validate`, such as `epochs`."""
        if isinstance(self._folds, str) and self._folds == UNSAVED_FOLDS:
            raise ValueError("its file could not hold this ensemble's folds; to train again, make a new Ensemble")
        study = Study([self._template], X, y, options, threads)
        if study.options.groups is not None and self._folds is None and study.options.fraction is None:
            raise ValueError("groups keeps rows together in folds or in validation, and this ensemble has neither")
        template, seed = self._template, self._template.model.seed
        folds = [Fold()] * self._members if self._folds is None else study.folds(self._folds, template)
        outcomes = study.run(
            [Fit(restarted(template, seed + i), fold, keep_trainer=True) for i, fold in enumerate(folds)]
        )
        require_convergence(outcomes, "member")
        self.models = [outcome.trainer.model for outcome in outcomes if outcome.trainer]
        return self

    def predict(
        self, X: ArrayLike, *, return_std: bool = False, device: str = "cpu", threads: int | None = None
    ) -> Any:
        """The members' mean (rows, units) output; with `return_std`, also their standard deviation."""
        first = self._fitted()[0].predict(X, device=device, threads=threads)
        # Measured from the first member, so that the spread loses no digits to the mean.
        origin = np.nan_to_num(first, posinf=0, neginf=0).astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            total = first - origin
            squares = total * total
            for model in self.models[1:]:
                gap = model.predict(X, device=device, threads=threads) - origin
                total += gap
                squares += gap * gap
            shift = total / len(self.models)
            spread = np.where(np.isinf(squares), np.inf, np.sqrt(np.maximum(squares / len(self.models) - shift**2, 0)))
        if np.isnan(shift).any():
            raise ValueError(f"X[{np.isnan(shift).any(1).argmax()}] overflows, in both directions, among the members")
        mean = (origin + shift).astype(first.dtype)
        return (mean, spread.astype(first.dtype)) if return_std else mean
