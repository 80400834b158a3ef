"""Prediction intervals by split conformal calibration, scaled by a network that predicts the size of the error."""

import math
from typing import NamedTuple

import numpy as np

from .._network import Network, Stream, generator
from ..losses import NAMED
from . import recipe
from .goals import Goal
from .training import Problem

SHARE, MOST_ROWS = 0.2, 10_000  # set aside to calibrate on
LEAST_SPREAD = 0.05  # of the mean error, so that no row's interval closes


class Intervals(NamedTuple):
    spread: Network  # of each target's error, as a multiple of its mean size
    multiples: np.ndarray  # (targets, 2): of that, from the prediction to each bound

    def around(self, predictions: np.ndarray, spreads: np.ndarray) -> np.ndarray:
        return predictions[..., None] + (spreads[..., None] + LEAST_SPREAD) * self.multiples


def set_aside(rows: np.ndarray, coverage: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows to train on, and rows to calibrate on."""
    needed = math.ceil(round(2 / (1 - coverage), 6)) - 1  # for each tail to have a row of its own
    if 2 * needed > len(rows):
        raise ValueError(f"coverage={coverage} needs {2 * needed:,} rows or more, and there are {len(rows):,}")
    count = max(needed, min(MOST_ROWS, int(SHARE * len(rows))))
    held, kept = np.split(generator(seed, Stream.VALIDATION, 1).permutation(rows), [count])
    return np.sort(kept), np.sort(held)


def calibrated(problem: Problem, errors: np.ndarray, held: np.ndarray, coverage: float) -> Intervals:
    """`errors` has y less the prediction, for every row of the table. The networks did not train on the `held` rows."""
    sizes = np.abs(errors)
    typical = sizes[problem.data.row_numbers].mean(0)
    sizes /= np.where(typical > 0, typical, 1)
    (spread,) = problem.trained([recipe.spread_member(problem, Goal(sizes, NAMED["poisson"], np.zeros(len(typical))))])
    spreads = spread.predict(problem.data.features[held], None, problem.device, problem.threads)[0]
    scores = np.sort(errors[held] / (spreads + LEAST_SPREAD), 0)
    # A new row is as likely to fall in any of the gaps between these scores, or beyond either end.
    outside = max(2, int(round((len(held) + 1) * (1 - coverage), 6)))
    return Intervals(spread, np.column_stack([scores[outside // 2 - 1], scores[-(outside - outside // 2)]]))
