"""Holding rows out for validation."""

import numpy as np


def hold_out(
    rows: int, fraction: float, labels: np.ndarray | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers to train and to validate on. A class of two rows or more is on both sides."""
    labels = np.zeros(rows, np.int8) if labels is None else labels
    counts = np.bincount(labels)
    wanted = np.minimum(np.maximum(np.rint(fraction * counts), 1), np.maximum(counts - 1, 0)).astype(np.int64)
    if not wanted.any():
        raise ValueError(f"{rows} row(s) are too few to hold any out for validation")

    shuffled = rng.permutation(rows)
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    held = np.zeros(rows, bool)
    held[by_class] = np.arange(rows) < np.repeat(np.cumsum(counts) - counts + wanted, counts)
    return np.flatnonzero(~held), np.flatnonzero(held)
