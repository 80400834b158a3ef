"""cross_validate and grid_search."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import ParameterGrid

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
    scikit-learn scorer or its name; the default is accuracy or R². `options` are `Trainer.fit`'s, such as
    `epochs`, and apply within each fold's training rows; `groups` also goes to the splitter.
    `trainer` is left untouched. With an mpi4py `comm`, every rank
    passes all the rows, trains some of the folds, and gets the whole result.
    """
    with (ranks := Ranks(getattr(trainer, "comm", None) if comm is None else comm)).together():
        (template,) = restarted_alike([trainer], ranks)
        study = Study(X, y, options, threads, scoring, ranks)
        outcomes = study.run([Fit(template, fold, keep_history=True) for fold in study.folds(folds, template)])
    require_convergence(outcomes, "fold")
    scores, histories = np.array([outcome.score for outcome in outcomes]), [outcome.history for outcome in outcomes]
    return CrossValidation(study.metric(template), scores, histories)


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

    All candidates get the same folds. One that diverges is ranked last. The other arguments are
    `cross_validate`'s.
    """
    with (ranks := Ranks(comm)).together():
        combinations = list(ParameterGrid(grid))
        if not combinations:
            raise ValueError("grid is empty")
        templates = restarted_alike((build(**params) for params in combinations), ranks)
        study = Study(X, y, options, threads, scoring, ranks)
        metric, *others = {study.metric(template) for template in templates}
        if others:
            raise ValueError("some candidates classify and some do not, so their default scores differ: give `scoring`")

        chosen_folds = study.folds(folds, templates[0])
        outcomes = iter(study.run([Fit(template, fold) for template in templates for fold in chosen_folds]))
        candidates = [_candidate(params, [next(outcomes) for _ in chosen_folds]) for params in combinations]
        return _refitted(study, metric, candidates, templates)


def _refitted(study: Study, metric: str, candidates: list[Candidate], templates: list[Trainer]) -> Search:
    if not any(candidate.divergence or not math.isnan(candidate.mean) for candidate in candidates):
        raise ValueError(f"no candidate can be chosen, because each has a fold whose {metric} is NaN")
    ranked = sorted(zip(candidates, templates, strict=True), key=lambda pair: _badness(pair[0]))

    # A candidate can survive every fold and still diverge on all the rows. Then the next one is best.
    while not ranked[0][0].divergence:
        (refit,) = study.run_here([Fit(ranked[0][1], Fold(), keep_trainer=True)], False)
        if refit.trainer is not None:
            return Search(metric, [candidate for candidate, _ in ranked], refit.trainer)
        candidate, template = ranked.pop(0)
        ranked.append((dataclasses.replace(candidate, divergence=f"on all rows, {refit.divergence}"), template))
    raise DivergenceError(f"every candidate diverged. With {ranked[0][0].params}, {ranked[0][0].divergence}")


def require_convergence(outcomes: Sequence[Outcome], noun: str) -> None:
    for index, outcome in enumerate(outcomes):
        if outcome.divergence:
            raise DivergenceError(f"in {noun} {index}, {outcome.divergence}. {ADVICE}")


def _candidate(params: dict[str, Any], outcomes: list[Outcome]) -> Candidate:
    divergence = next((outcome.divergence for outcome in outcomes if outcome.divergence), None)
    epochs = float(np.mean([outcome.epochs for outcome in outcomes]))
    return Candidate(params, np.array([outcome.score for outcome in outcomes]), epochs, divergence)


def _badness(candidate: Candidate) -> tuple[bool, float]:
    return bool(candidate.divergence), math.inf if math.isnan(candidate.mean) else -candidate.mean
