"""Holding rows out for validation."""

import numpy as np


def hold_out(
    rows: int, fraction: float, labels: np.ndarray | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers to train and to validate on. Each class keeps a row, and gives one if there are enough to give."""
    labels = np.zeros(rows, np.int8) if labels is None else labels
    counts, total = np.bincount(labels), max(1, round(fraction * rows))
    spare, exact = np.maximum(counts - 1, 0), fraction * counts
    wanted = np.minimum(np.maximum(exact.astype(np.int64), np.count_nonzero(counts) <= total), spare)
    shortest_first = np.argsort(np.where(wanted < spare, wanted - exact, np.inf), kind="stable")
    wanted[shortest_first[: max(0, total - wanted.sum())]] += 1
    wanted = np.minimum(wanted, spare)
    if not wanted.any():
        raise ValueError(f"{rows} row(s) are too few to hold any out for validation")

    shuffled = rng.permutation(rows)
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    held = np.zeros(rows, bool)
    held[by_class] = np.arange(rows) < np.repeat(np.cumsum(counts) - counts + wanted, counts)
    return np.flatnonzero(~held), np.flatnonzero(held)
