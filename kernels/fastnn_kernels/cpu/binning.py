"""From a column of numbers to its knots, and from numbers to their positions among those."""

import math

import numpy as np

from ..formulas.hashing import GOLDEN
from .compilation import inner, on_arrays

LARGEST_KNOT = 8e307  # so that the distance between two is finite
# A ramp's knots are knots[first : first + count]. With none, it only marks gaps.
RAMP = np.dtype([("source", np.int64), ("first", np.int64), ("count", np.int64), ("gap", np.float64)])
TILE_ROWS = 256


@on_arrays
def survey(values: np.ndarray, rows: np.ndarray, sample: np.ndarray) -> tuple[int, int]:
    """Fills `sample` from these rows, with both extremes. Returns how many it holds, and how many rows have gaps."""
    held, gaps, low, high = 0, 0, math.inf, -math.inf
    share = min(1.0, (len(sample) - 2) / len(rows)) * 2.0**32
    for index in range(len(rows)):
        value = values[rows[index]]
        gaps += value != value
        if abs(value) <= LARGEST_KNOT:
            low, high = min(low, value), max(high, value)
            sample[held] = value
            # Multiples of the golden ratio spread evenly, and follow no period that the rows may have.
            held += (index * GOLDEN & 0xFFFFFFFF < share) & (held < len(sample) - 2)
    if low <= high and len(rows) > len(sample) - 2:
        sample[held], sample[held + 1], held = low, high, held + 2
    return held, gaps


@on_arrays
def quantile_knots(ordered: np.ndarray, knots: np.ndarray, centre: np.ndarray) -> int:
    """Quantiles in which a repeated value fills one bin at most, and each bin's mean input. Returns how many knots."""
    rows, bins = len(ordered), len(centre)
    most, total, run = rows / bins, 0.0, 0
    for index in range(rows):
        run += 1
        if index + 1 == rows or ordered[index + 1] != ordered[index]:
            total, run = total + min(run, most), 0
    count, mass, reached, excess = 0, 0.0, -1, 0.0
    for index in range(rows):
        run, value = run + 1, ordered[index]
        if index + 1 < rows and ordered[index + 1] == value:
            continue
        mass += min(run, most)
        quantile = bins if index + 1 == rows else min(int(mass / total * bins), bins - 1)
        if quantile > reached:
            if count:
                centre[count - 1] = (min(excess / (value - knots[count - 1]), rows) + rows - index - 1 + run) / rows
            knots[count], count, reached, excess = value, count + 1, quantile, 0.0
        else:
            excess += (value - knots[count - 1]) * run
        run = 0
    return count


@inner
def position(value: float, knots: np.ndarray, first: int, count: int, gap: float) -> float:
    """The number of the value's bin plus its fraction of that. A search with no branch to mispredict."""
    if value != value or count == 0:
        return gap if value != value else 0.0
    below, span = first, count - 1
    while span > 1:
        half = span >> 1
        below += half * (knots[below + half] <= value)
        span -= half
    return below - first + min(max((value - knots[below]) / (knots[below + 1] - knots[below]), 0.0), 1.0)


@on_arrays
def place(
    sources: np.ndarray, ramps: np.ndarray, knots: np.ndarray, positions: np.ndarray, top: int, left: int
) -> None:
    """Fills the part of `positions` from (top, left) on. `sources` has a row for each column of numbers."""
    for start in range(0, sources.shape[1], TILE_ROWS):
        for cell in range(len(ramps)):
            ramp = ramps[cell]
            source, first, count, gap = ramp["source"], ramp["first"], ramp["count"], ramp["gap"]
            for row in range(start, min(start + TILE_ROWS, sources.shape[1])):
                positions[top + row, left + cell] = position(sources[source, row], knots, first, count, gap)
