"""Which rows are held out for validation."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fastnn._data.splits import group_codes, hold_out


def held(labels, fraction=0.2, seed=0, **options):
    kept, out = hold_out(len(labels), fraction, labels, np.random.default_rng(seed), **options)
    assert sorted([*kept, *out]) == list(range(len(labels)))
    return np.isin(np.arange(len(labels)), out)


def test_the_first_split_is_fixed_by_its_seed():
    assert np.flatnonzero(held(np.arange(20) % 3)).tolist() == [2, 3, 4, 6]


@pytest.mark.parametrize("grouped", [False, True])
def test_appending_moves_no_row(grouped):
    rng = np.random.default_rng(0)
    labels, groups = rng.integers(2 + np.arange(300) // 50), rng.integers(20 + np.arange(300) // 2)
    before = held(labels[:100], groups=groups[:100] if grouped else None)
    for rows in range(100, 301):
        after = held(labels[:rows], groups=groups[:rows] if grouped else None, first_rows=100)
        np.testing.assert_array_equal(after[: len(before)], before)
        assert not (grouped and set(groups[:rows][after]) & set(groups[:rows][~after]))
        before = after


@pytest.mark.parametrize("seed", range(5))
def test_appended_rows_track_the_fraction_of_each_class_with_no_period(seed):
    labels = np.concatenate([np.zeros(10, int), np.arange(3000) % 3, np.arange(3, 50)])
    out = held(labels, seed=seed, first_rows=10)
    for label in range(3):
        own = out[10:][labels[10:] == label]
        assert abs(own.cumsum() - 0.2 * np.arange(1, 1001)).max() < 4
        assert all(0.1 < own[start::period].mean() < 0.3 for period in (2, 5, 7) for start in range(period))
    assert not out[[11, 12, *range(-47, 0)]].any()  # the first rows of their classes


def test_groups_are_held_out_whole_and_stratified_however_they_are_numbered():
    groups = np.random.default_rng(0).permutation(600) // 10
    labels = (groups < 20).astype(int)
    out = held(labels, groups=groups)
    assert not set(groups[out]) & set(groups[~out])
    assert np.bincount(labels[out]).tolist() == [80, 40]
    np.testing.assert_array_equal(held(labels, groups=1000 - 7 * groups), out)


def test_every_class_keeps_a_row_when_groups_mix_them():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        labels = rng.integers(6, size=14)
        assert set(labels[~held(labels, 0.9, seed, groups=np.arange(14) // 2)]) == set(labels)


@pytest.mark.parametrize("labels", [[0, 0, 0, 0], [0, 0, 1, 1]])
def test_too_few_groups(labels):
    with pytest.raises(ValueError, match=r"[12] group\(s\) are too few"):
        held(np.array(labels), groups=np.array(labels))


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.Categorical, pd.DataFrame, pl.Series, pa.array])
def test_groups_in_any_form(form):
    for labels in (["b", "a", "b"], [7, 2**60, 7]):
        assert group_codes(form(labels), 3).tolist() == [0, 1, 0]
        with pytest.raises(ValueError, match="groups must have one label for each of the 4 rows"):
            group_codes(form(labels), 4)
        with pytest.raises(ValueError, match=r"groups\[3\] is a missing value"):
            group_codes(form([*labels, None]), 4)


def test_groups_of_any_hashable_labels():
    assert group_codes([1, "1", (1, 2), (1, 2), 1], 5).tolist() == [0, 1, 2, 2, 0]
    for missing in (np.nan, pd.NA, pd.NaT):
        with pytest.raises(ValueError, match=r"groups\[1\] is a missing value"):
            group_codes([1, missing], 2)
    with pytest.raises(TypeError, match="groups must hold labels"):
        group_codes([{}, {}], 2)
