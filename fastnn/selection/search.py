"""cross_validate and grid_search."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import ParameterGrid

from .._arguments import count
from .._ranks import Ranks
from .._training.run import ADVICE, DivergenceError
from ..trainer import Trainer
from .folds import Fold
from .results import Candidate, CrossValidation, Search
from .study import Fit, Outcome, Study, restarted_alike


def cross_validate(
    trainer: Trainer,
    X: ArrayLike,
    y: ArrayLike,
    *,
    folds: Any = 10,
    scoring: Any = None,
    threads: int | None = None,
    comm: Any = None,
    **options: Any,
) -> CrossValidation:
    """Scores the trainer's network on each fold, after training it from its seed on the other rows.

    `folds` is a number, a scikit-learn splitter, or pairs of training and scored rows. `scoring` is a
    scikit-learn scorer or its name, or a list or dict of them; the default is accuracy or R².
    `options` are `Trainer.fit`'s, such as
    `epochs`, and apply within each fold's training rows; `groups` also goes to the splitter.
    `trainer` is left untouched. With an mpi4py `comm`, every rank
    passes all the rows, trains some of the folds, and gets the whole result.
    """
    with (ranks := Ranks(getattr(trainer, "comm", None) if comm is None else comm)).together():
        (template,) = restarted_alike([trainer], ranks)
        study = Study([template], X, y, options, threads, scoring, ranks)
        outcomes = study.run([Fit(template, fold, keep_history=True) for fold in study.folds(folds, template)])
    require_convergence(outcomes, "fold")
    (metric, scores), *others = _by_metric(study.metrics(template), outcomes)
    return CrossValidation(metric, scores, [outcome.history for outcome in outcomes], tuple(others))


def grid_search(
    build: Callable[..., Trainer],
    grid: Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Sequence[Any]]],
    X: ArrayLike,
    y: ArrayLike,
    *,
    folds: Any = 5,
    scoring: Any = None,
    threads: int | None = None,
    comm: Any = None,
    **options: Any,
) -> Search:
    """Cross-validates `build(**params)` for each combination in `grid`, and refits the best on all rows.

    All candidates get the same folds. One that diverges is ranked last. The first scorer ranks.
    `epochs` may be in the grid in place of the options; `build` then gets it only if it names it.
    The other arguments are `cross_validate`'s.
    """
    with (ranks := Ranks(comm)).together():
        combinations = list(ParameterGrid(grid))
        if not combinations:
            raise ValueError("grid is empty")
        if "epochs" in options and any("epochs" in params for params in combinations):
            raise ValueError("give epochs in the grid or as an argument, not both")
        epochs = [None if "epochs" in options else _epochs(params) for params in combinations]
        left_out = "epochs" not in inspect.signature(build).parameters and "epochs"
        trainers = (build(**{key: x for key, x in params.items() if key != left_out}) for params in combinations)
        fits = [
            Fit(template, Fold(), epochs=own)
            for template, own in zip(restarted_alike(trainers, ranks), epochs, strict=True)
        ]
        study = Study([fit.template for fit in fits], X, y, {"epochs": epochs[0]} | options, threads, scoring, ranks)
        metrics, *others = {study.metrics(fit.template) for fit in fits}
        if others:
            raise ValueError("some candidates classify and some do not, so their default scores differ: give `scoring`")

        chosen_folds = study.folds(folds, fits[0].template)
        outcomes = iter(study.run([fit._replace(fold=fold) for fit in fits for fold in chosen_folds]))
        candidates = [_candidate(params, metrics, [next(outcomes) for _ in chosen_folds]) for params in combinations]
        return _refitted(study, metrics[0], candidates, fits)


def _epochs(params: Mapping[str, Any]) -> int:
    if "epochs" not in params:
        raise TypeError("give epochs, as an argument or in every part of the grid")
    return count("epochs", params["epochs"])


def _refitted(study: Study, metric: str, candidates: list[Candidate], fits: list[Fit]) -> Search:
    if not any(candidate.divergence or not math.isnan(candidate.mean) for candidate in candidates):
        raise ValueError(f"no candidate can be chosen, because each has a fold whose {metric} is NaN")
    ranked = sorted(zip(candidates, fits, strict=True), key=lambda pair: _badness(pair[0]))

    # A candidate can survive every fold and still diverge on all the rows. Then the next one is best.
    while not ranked[0][0].divergence:
        (refit,) = study.run_here([ranked[0][1]._replace(keep_trainer=True)], False)
        if refit.trainer is not None:
            return Search(metric, [candidate for candidate, _ in ranked], refit.trainer)
        candidate, fit = ranked.pop(0)
        ranked.append((dataclasses.replace(candidate, divergence=f"on all rows, {refit.divergence}"), fit))
    raise DivergenceError(f"every candidate diverged. With {ranked[0][0].params}, {ranked[0][0].divergence}")


def require_convergence(outcomes: Sequence[Outcome], noun: str) -> None:
    for index, outcome in enumerate(outcomes):
        if outcome.divergence:
            raise DivergenceError(f"in {noun} {index}, {outcome.divergence}. {ADVICE}")


def _by_metric(metrics: Sequence[str], outcomes: Sequence[Outcome]) -> list[tuple[str, np.ndarray]]:
    return list(zip(metrics, np.array([outcome.scores for outcome in outcomes]).T, strict=True))


def _candidate(params: dict[str, Any], metrics: Sequence[str], outcomes: list[Outcome]) -> Candidate:
    divergence = next((outcome.divergence for outcome in outcomes if outcome.divergence), None)
    epochs = float(np.mean([outcome.epochs for outcome in outcomes]))
    (_, scores), *others = _by_metric(metrics, outcomes)
    return Candidate(params, scores, epochs, divergence, tuple(others))


def _badness(candidate: Candidate) -> tuple[bool, float]:
    return bool(candidate.divergence), math.inf if math.isnan(candidate.mean) else -candidate.mean
