"""8 candidates × 10 folds of small networks at batch 32, on the whole of the adult table."""

import functools
import warnings
from importlib.util import find_spec

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale

import fastnn
import peers
import tables
from rivals import Local, at_each_thread_count

HIDDEN, RATES = [(16,), (32,), (64,), (32, 16)], [1e-3, 3e-3]
EPOCHS, BATCH = 3, 32
FOLDS = StratifiedKFold(10, shuffle=True, random_state=0)


@functools.cache
def table():
    X, y = map(np.concatenate, zip(*tables.adult(), strict=True))
    return np.ascontiguousarray(scale(X), np.float32), y


def build(hidden, rate):
    layers = [*(fastnn.Dense(units, "relu") for units in hidden), fastnn.Dense(1, "sigmoid")]
    return fastnn.Trainer(
        fastnn.Sequential(layers, seed=0), "binary_cross_entropy", fastnn.Adam(rate), batch_size=BATCH
    )


def ours(threads=None):
    grid = {"hidden": HIDDEN, "rate": RATES}
    return fastnn.grid_search(
        build, grid, *table(), folds=FOLDS, epochs=EPOCHS, threads=threads, progress=False
    ).best_score


def scikit_learn():
    estimator = MLPClassifier(batch_size=BATCH, max_iter=EPOCHS, alpha=0, random_state=0)
    search = GridSearchCV(estimator, {"hidden_layer_sizes": HIDDEN, "learning_rate_init": RATES}, cv=FOLDS, n_jobs=-1)
    with warnings.catch_warnings(action="ignore"):
        return search.fit(*table()).best_score_


def jax_search():
    X, y = table()
    return peers.jax_search(X, y, list(FOLDS.split(X, y)), HIDDEN, RATES, EPOCHS, BATCH)


def test_search_against_scikit_learn(race):
    accuracies = []
    race(ours, [Local("GridSearchCV", lambda: accuracies.append(scikit_learn()))], turns=1)
    assert ours() == pytest.approx(accuracies[0], abs=0.003)


@pytest.mark.skipif(not find_spec("optax"), reason="needs the peers extra")
def test_search_against_jax(race):
    rivals = at_each_thread_count("JAX vmap", jax_search)
    for rival in rivals:
        assert ours() == pytest.approx(rival.answer(), abs=0.003)
    race(ours, rivals, turns=1, note=f"accuracy {ours():.4f}")


def test_search_against_one_core(race):
    assert ours() == ours(threads=1)
    race(ours, [Local("one core", lambda: ours(threads=1))])
