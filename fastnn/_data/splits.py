"""Holding rows out for validation."""

from typing import Any

import numpy as np

from .device import is_on_device, to_host

GOLDEN_RATIO = (5**0.5 - 1) / 2


def hold_out(
    rows: int,
    fraction: float,
    labels: np.ndarray | None,
    rng: np.random.Generator,
    groups: np.ndarray | None = None,
    first_rows: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers to train and to validate on. Each class keeps a row, and gives one if there are enough to give.

    With `groups`, the fraction is of whole groups. `first_rows` is how many rows there were at the first split;
    appending to those moves no row to the other side.
    """
    labels = np.zeros(rows, np.int8) if labels is None else labels
    first = labels[:first_rows]
    if groups is None:
        counts = np.bincount(first)
        held = _stratified(first, counts, np.maximum(counts - 1, 0), fraction, rng.permutation(len(first)))
        too_few = f"{len(first)} row(s) are too few to hold any out for validation"
    else:
        _, starts, groups = np.unique(groups, return_index=True, return_inverse=True)
        groups, labels = starts.argsort().argsort()[groups], labels[np.sort(starts)]  # in order of appearance
        held = _stratified_groups(first, groups[:first_rows], fraction, rng)
        too_few = f"{len(held)} group(s) are too few to hold any out for validation and still train on every class"
    if not held.any():
        raise ValueError(too_few)
    if len(held) < len(labels):
        held = np.concatenate([held, _one_by_one(labels, fraction, rng)[len(held) :]])
    held = held if groups is None else held[groups]
    return np.flatnonzero(~held), np.flatnonzero(held)


def _stratified(
    labels: np.ndarray, counts: np.ndarray, spare: np.ndarray, fraction: float, order: np.ndarray
) -> np.ndarray:
    """Whether each is held out: each class gives its share, or what it can `spare`, from the front of `order`."""
    total, exact = max(1, round(fraction * len(labels))), fraction * counts
    wanted = np.minimum(np.maximum(exact.astype(np.int64), np.count_nonzero(counts) <= total), spare)
    shortest_first = np.argsort(np.where(wanted < spare, wanted - exact, np.inf), kind="stable")
    wanted[shortest_first[: max(0, total - wanted.sum())]] += 1
    ends = np.cumsum(counts) - counts + np.minimum(wanted, spare)
    held = np.zeros(len(labels), bool)
    held[order[np.argsort(labels[order], kind="stable")]] = np.arange(len(labels)) < np.repeat(ends, counts)
    return held


def _stratified_groups(labels: np.ndarray, groups: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Whether each group is held out. A group counts as its rarest class."""
    order, sizes = rng.permutation(groups.max() + 1), np.bincount(labels)
    strata, last = np.zeros(len(order), np.int64), np.zeros(len(sizes), np.int64)
    np.maximum.at(strata, groups, np.argsort(-sizes, kind="stable").argsort()[labels])
    np.maximum.at(last, labels, order.argsort()[groups])
    needed = np.isin(np.arange(len(order)), order[last[sizes > 0]])  # each class trains on its last group
    counts = np.bincount(strata)
    spare = np.bincount(strata[~needed], minlength=len(counts))
    return _stratified(strata, counts, spare, fraction, order[np.argsort(needed[order], kind="stable")])


def _one_by_one(labels: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Whether each is held out, by its rank in its class alone. Multiples of the golden ratio spread with no period."""
    counts, ranks = np.bincount(labels), np.empty(len(labels), np.int64)
    ranks[np.argsort(labels, kind="stable")] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return (ranks > 0) & ((rng.random(len(counts))[labels] + ranks * GOLDEN_RATIO) % 1 < fraction)


def group_codes(values: Any, rows: int) -> np.ndarray:
    """A number for each row's group, from any hashable labels."""
    if np.ma.is_masked(values):
        raise ValueError("groups has masked values; give every row a group")
    values = to_host(values) if is_on_device(values) else values
    # NumPy would unpack the tuples in a list, and turn its 1 and "1" into the same text.
    array = np.fromiter(values, object) if isinstance(values, list | tuple) else np.asarray(values)
    if array.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"groups must have one label for each of the {rows} rows, but has shape {array.shape}")
    labels, numbers = array.ravel().tolist(), dict[Any, int]()
    try:
        codes = np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.int64)
    except TypeError as error:
        raise TypeError(f"groups must hold labels such as numbers or strings: {error}") from error
    for label, code in numbers.items():
        if label is None or str(label == label) != "True":  # as NaN, NaT and pandas' NA are not
            raise ValueError(f"groups[{(codes == code).argmax()}] is a missing value; give every row a group")
    return codes
