"""Raw tables, from frame to predictions, beside boosted trees. Every library is at its defaults, on all the cores."""

import functools
import subprocess
import sys
import time
from importlib.util import find_spec

import numpy as np
import pytest

import fastnn
import raw_tables
import trees
from rivals import SETTLE_SECONDS, Local

CONTESTANTS = {
    "HistGradientBoosting": trees.hist_gradient_boosting,
    **({"LightGBM": trees.lightgbm} if find_spec("lightgbm") else {}),
    "fast": trees.networks,
    "thorough": functools.partial(trees.networks, effort="thorough"),
    **({"CatBoost": trees.catboost} if find_spec("catboost") else {}),
}
TURNS, LONG_SECONDS = 3, 0.7  # a contestant that takes longer has one turn
TABLES = [(group, name) for group, names in raw_tables.GROUPS.items() for name in names]
LARGER_REGRESSIONS = "california checks deliveries hotel loans movies wages chemistry earnings flights weather"


@pytest.fixture(scope="module")
def _warm():
    for name in ("juice", "sacramento"):
        (X, y), (new, _), is_class = raw_tables.split(name)
        for method in CONTESTANTS.values():
            method(X, y, new, is_class)


@pytest.mark.usefixtures("_warm")
@pytest.mark.parametrize(("group", "name"), TABLES)
def test_against_trees(group, name, standings):
    (X, y), (new, expected), is_class = raw_tables.split(name)
    losses, times = {}, {contestant: [] for contestant in CONTESTANTS}
    for _ in range(TURNS):
        for contestant, method in CONTESTANTS.items():
            if max(times[contestant], default=0) < LONG_SECONDS:
                began, predictions = time.perf_counter(), method(X, y, new, is_class)
                times[contestant].append(time.perf_counter() - began)
                losses[contestant] = raw_tables.loss(expected, predictions)
                time.sleep(SETTLE_SECONDS / 2)
    constant = np.tile(np.bincount(y) / len(y), (len(new), 1)) if is_class else np.full(len(new), y.mean())
    assert losses["fast"] < 1.02 * raw_tables.loss(expected, constant)
    standings.add(group, name, is_class, {each: (losses[each], np.median(times[each])) for each in CONTESTANTS})


@pytest.mark.parametrize("name", LARGER_REGRESSIONS.split())
def test_intervals(name, standings):
    (X, y), (new, expected), _ = raw_tables.split(name)
    low, high = fastnn.TabularRegressor(coverage=0.9, random_state=0).fit(X, y).predict_interval(new).T
    assert (low <= high).all()
    standings.coverage[name] = np.mean((low <= expected) & (expected <= high))


@pytest.mark.parametrize("form", ["frame", "dict"])
def test_one_row(form, race):
    (X, y), (new, _), _ = raw_tables.split("adult")
    X, new = trees.as_categories(X, new[:1])
    theirs = trees.ensemble.HistGradientBoostingClassifier().fit(X, y)
    ours, row = fastnn.TabularClassifier(random_state=0).fit(X, y), new if form == "frame" else new.iloc[0].to_dict()
    np.testing.assert_allclose(ours.predict_proba(row), theirs.predict_proba(new), atol=0.15)
    race(lambda: ours.predict(row), [Local("HistGradientBoosting", lambda: theirs.predict(new))], cores=1)


MILLION = """
import re, sys, time, numpy as np, pandas as pd, fastnn
rows, rng = int(sys.argv[1]), np.random.default_rng(0)
fastnn.TabularRegressor().fit(rng.random((2000, 100)), rng.random(2000))
high_water = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = high_water()
X = pd.DataFrame(rng.standard_normal((100, rows), np.float32).T, copy=False)
y = np.sin(2 * X[0]) + X[1] * X[2] + (X[3] > 1) + 0.3 * rng.normal(size=rows)
began, model = time.perf_counter(), fastnn.TabularRegressor(random_state=0).fit(X[10_000:], y[10_000:])
seconds, peak = time.perf_counter() - began, high_water() - before
print(seconds, 1024 * peak / X.memory_usage().sum(), model.score(X[:10_000], y[:10_000]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_a_million_rows(standings):
    """Of 100 columns in float32, each in a process of its own. The peak includes the frame."""
    for rows in (110_000, 1_010_000):
        seconds, peak, score = map(float, subprocess.check_output([sys.executable, "-c", MILLION, str(rows)]).split())
        assert score > 0.8
        standings.notes.append(f"{rows - 10_000:,} rows: {seconds:.2f} s, {peak:.2f}× the frame, R² {score:.3f}")
