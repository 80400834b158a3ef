"""What a fit costs beside its steps: between epochs, and in Python, which holds the GIL."""

import time

import pytest
from sklearn.datasets import load_breast_cancer

import fastnn
from fastnn_kernels.cpu import epochs
from rivals import Local
from workloads import WORKLOADS

REPEATS = 4000
X, y = (array[:500] for array in load_breast_cancer(return_X_y=True))
SEARCHES = {
    "with patience": {"epochs": 200, "validation": 0.15, "patience": 20},
    "20 epochs": {"epochs": 20},
    "1,000 epochs": {"epochs": 1000},
}


def test_an_epoch_of_8_rows(race):
    """With validation on 8 more and patience, beside one step on 8 rows. The epoch has one such step in it."""
    workload = WORKLOADS["tiny"]._replace(batch=8, rows=8 * REPEATS)
    (X, y), by_epochs, by_steps = workload.data(), workload.trainer(), workload.trainer()

    def ours():
        return by_epochs.fit(X[:8], y[:8], epochs=REPEATS, validation=(X[8:16], y[8:16]), patience=REPEATS)

    assert len(ours()["val_loss"]) == REPEATS
    race(ours, [Local("a step", lambda: by_steps.fit(X, y, epochs=1))], calls=REPEATS, cores=1)


def build(units, rate):
    layers = [fastnn.Standardize(), fastnn.Dense(units, "relu"), fastnn.Dense(1, "sigmoid")]
    return fastnn.Trainer(fastnn.Sequential(layers, seed=0), "binary_cross_entropy", fastnn.Adam(rate))


def search(name, threads):
    grid = {"units": [16, 32, 64, 128], "rate": [1e-4, 3e-4, 1e-3]}
    return fastnn.grid_search(build, grid, X, y, folds=10, threads=threads, progress=False, **SEARCHES[name]).best_score


def share_with_the_gil(call, monkeypatch):
    """Of one thread's time, all that is spent outside the compiled loop over epochs."""
    advance, inside = epochs.advance, []

    def timed(*arguments):
        began, running = time.perf_counter(), advance(*arguments)
        inside.append(time.perf_counter() - began)
        return running

    with monkeypatch.context() as patch:
        patch.setattr(epochs, "advance", timed)
        began = time.perf_counter()
        call()
        return 1 - sum(inside) / (time.perf_counter() - began)


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_on_500_rows(name, race, monkeypatch):
    assert search(name, None) == search(name, 1) > 0.95
    note = f"GIL held {share_with_the_gil(lambda: search(name, 1), monkeypatch):.1%}"
    race(lambda: search(name, None), [Local("one core", lambda: search(name, 1))], note=note)
