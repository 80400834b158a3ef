"""cross_validate and grid_search."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import ParameterGrid

from .._backends.group import Group
from ..descent import ADVICE, DivergenceError
from ..trainer import Trainer
from .folds import Fold
from .results import Candidate, CrossValidation, Search
from .study import Job, Options, Outcome, Study, restarted_alike


def cross_validate(
    trainer: Trainer,
    X: ArrayLike,
    y: ArrayLike,
    *,
    folds: Any = 10,
    epochs: int,
    scoring: Any = None,
    groups: ArrayLike | None = None,
    validation: float | None = None,
    patience: int | None = None,
    sample_weight: ArrayLike | None = None,
    class_weight: Mapping[int, float] | str | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    comm: Any = None,
) -> CrossValidation:
    """Scores the trainer's network on each fold, after training it from its seed on the other rows.

    `folds` is a number, a scikit-learn splitter, or pairs of training and scored rows. `scoring` is a
    scikit-learn scorer or its name; the default is accuracy or R². The rest are `Trainer.fit`'s, and
    apply within each fold's training rows. `trainer` is left untouched. With an mpi4py `comm`, every rank
    passes all the rows, trains some of the folds, and gets the whole result.
    """
    with (group := Group(getattr(trainer, "comm", None) if comm is None else comm)).together():
        (template,) = restarted_alike([trainer], group)
        options = Options(epochs, validation, patience, sample_weight, class_weight, threads, progress)
        study = Study(X, y, options, scoring, group)
        outcomes = study.run([Job(template, fold, keep_history=True) for fold in study.folds(folds, groups, template)])
    require_convergence(outcomes, "fold")
    scores, histories = np.array([outcome.score for outcome in outcomes]), [outcome.history for outcome in outcomes]
    return CrossValidation(study.scorer.name(template.model, template.loss), scores, histories)


def grid_search(
    build: Callable[..., Trainer],
    grid: Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Sequence[Any]]],
    X: ArrayLike,
    y: ArrayLike,
    *,
    folds: Any = 5,
    epochs: int,
    scoring: Any = None,
    groups: ArrayLike | None = None,
    validation: float | None = None,
    patience: int | None = None,
    sample_weight: ArrayLike | None = None,
    class_weight: Mapping[int, float] | str | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    comm: Any = None,
) -> Search:
    """Cross-validates `build(**params)` for each combination in `grid`, and refits the best on all rows.

    All candidates get the same folds. One that diverges is ranked last. The other arguments are
    `cross_validate`'s.
    """
    with (group := Group(comm)).together():
        combinations = list(ParameterGrid(grid))
        if not combinations:
            raise ValueError("grid is empty")
        templates = restarted_alike((build(**params) for params in combinations), group)
        options = Options(epochs, validation, patience, sample_weight, class_weight, threads, progress)
        study = Study(X, y, options, scoring, group)
        metric, *others = {study.scorer.name(template.model, template.loss) for template in templates}
        if others:
            raise ValueError("some candidates classify and some do not, so their default scores differ: give `scoring`")

        chosen_folds = study.folds(folds, groups, templates[0])
        outcomes = iter(study.run([Job(template, fold) for template in templates for fold in chosen_folds]))
        candidates = [_candidate(params, [next(outcomes) for _ in chosen_folds]) for params in combinations]
        return _refitted(study, metric, candidates, templates)


def _refitted(study: Study, metric: str, candidates: list[Candidate], templates: list[Trainer]) -> Search:
    if not any(candidate.divergence or not math.isnan(candidate.mean) for candidate in candidates):
        raise ValueError(f"no candidate can be chosen, because each has a fold whose {metric} is NaN")
    ranked = sorted(zip(candidates, templates, strict=True), key=lambda pair: _badness(pair[0]))

    # A candidate can survive every fold and still diverge on all the rows. Then the next one is best.
    while not ranked[0][0].divergence:
        (refit,) = study.run_here([Job(ranked[0][1], Fold(), keep_trainer=True)], False)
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
