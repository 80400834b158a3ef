"""What cross-validation and a search return."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._arguments import needing_extra
from .._files.saved import Saved
from ..history import History
from ..model import Sequential
from ..trainer import Trainer

PLOTTED_CANDIDATES = 30
OtherScores = tuple[tuple[str, np.ndarray], ...]  # each further scorer's name, and its score on each fold


class Table(list[dict[str, Any]]):
    """Rows as dicts, which `pandas.DataFrame` takes, and which print in columns."""

    def __repr__(self) -> str:
        names = list(dict.fromkeys(name for row in self for name in row))
        cells = [names, *([_text(row.get(name)) for name in names] for row in self)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)).rstrip() for row in cells)


def _text(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())


def _axes(ax: Any, **figure: Any) -> Any:
    with needing_extra("plot", "plot"):
        from matplotlib import pyplot

    return ax or pyplot.subplots(layout="constrained", **figure)[1]


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation(Saved):
    """`scores` has one score for each fold, and `histories` each fold's losses.

    Of several scorers, those are the first one's, and `by_metric` has them all.
    """

    metric: str
    scores: np.ndarray
    histories: list[History]
    others: OtherScores = ()

    @property
    def by_metric(self) -> dict[str, np.ndarray]:
        return {self.metric: self.scores, **dict(self.others)}

    @property
    def mean(self) -> float:
        return float(self.scores.mean())

    @property
    def std(self) -> float:
        return float(self.scores.std())

    @property
    def table(self) -> Table:
        columns = {"score": self.scores} | {
            f"{name}_score" if name in ("fold", "score", "epochs") else name: x for name, x in self.others
        }
        return Table(
            {"fold": fold, **{name: float(x[fold]) for name, x in columns.items()}, "epochs": len(history["loss"])}
            for fold, history in enumerate(self.histories)
        )

    def __repr__(self) -> str:
        return f"{self.table}\n{self.metric}: mean {self.mean:.4g}, standard deviation {self.std:.2g}"

    def plot(self, ax: Any = None) -> Any:
        """Draws the folds' scores on a Matplotlib axes, and returns it. Needs the `plot` extra."""
        ax = _axes(ax)
        ax.axhspan(self.mean - self.std, self.mean + self.std, alpha=0.15, label="± standard deviation")
        ax.axhline(self.mean, label=f"mean {self.mean:.4g}")
        ax.plot(self.scores, "o", color="black")
        ax.set(xlabel="fold", ylabel=self.metric)
        ax.locator_params(axis="x", integer=True)
        ax.legend()
        return ax


@dataclass(frozen=True, eq=False)
class Candidate(Saved):
    params: dict[str, Any]
    scores: np.ndarray  # NaN for a fold that diverged
    epochs: float  # their mean over the folds
    divergence: str | None = None
    others: OtherScores = ()

    @property
    def mean(self) -> float:
        return float(self.scores.mean())

    @property
    def std(self) -> float:
        return float(self.scores.std())


@dataclass(frozen=True, eq=False)
class Search(Saved):
    """`candidates` are in order, best first. `best_trainer` has been fitted on all rows."""

    metric: str
    candidates: list[Candidate]
    best_trainer: Trainer = field(repr=False)

    @property
    def best_params(self) -> dict[str, Any]:
        return self.candidates[0].params

    @property
    def best_score(self) -> float:
        return self.candidates[0].mean

    @property
    def best_model(self) -> Sequential:
        return self.best_trainer.model

    @property
    def table(self) -> Table:
        table = Table()
        for rank, candidate in enumerate(self.candidates, 1):
            figures = {"mean": candidate.mean, "std": candidate.std, "epochs": candidate.epochs}
            figures |= {f"mean_{name}": float(scores.mean()) for name, scores in candidate.others}
            figures |= {f"fold_{fold}": score for fold, score in enumerate(candidate.scores.tolist())}
            taken = {"rank", "diverged", *figures}
            params = {f"param_{name}" if name in taken else name: value for name, value in candidate.params.items()}
            table.append({"rank": rank, **params, **figures, "diverged": candidate.divergence})
        return table

    def __repr__(self) -> str:
        return f"{self.table}\nbest {self.metric}: {self.best_score:.4g}, with {self.best_params}"

    def plot(self, ax: Any = None) -> Any:
        """Draws the best 30 candidates' scores on a Matplotlib axes, and returns it. Needs the `plot` extra."""
        shown = self.candidates[:PLOTTED_CANDIDATES]
        ax = _axes(ax, figsize=(7, 1.2 + 0.3 * len(shown)))
        labels = []
        for place, candidate in enumerate(shown):
            ax.plot(candidate.scores, np.full(len(candidate.scores), place), ".", color="silver")
            ax.errorbar(candidate.mean, place, xerr=candidate.std, fmt="o", color="C0" if place else "C1")
            label = ", ".join(f"{name}={_text(value)}" for name, value in candidate.params.items())
            labels.append(label + " (diverged)" * bool(candidate.divergence))
        ax.set_yticks(range(len(shown)), labels, parse_math=False)
        ax.set(xlabel=f"{self.metric}: each fold, mean ± standard deviation", ylim=(len(shown) - 0.5, -0.5))
        return ax
