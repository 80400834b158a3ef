"""`fit` beside scikit-learn's, with the same parameters and seed, on standardised real tables."""

import functools
import warnings

import numpy as np
import pytest
import scipy.sparse
from sklearn import datasets, neural_network
from sklearn.preprocessing import scale

import fastnn
import tables
from rivals import at_each_thread_count

# The large tables get fewer than the default 200 epochs, so that scikit-learn finishes. It is the same work an epoch.
EPOCHS = {"adult": 10, "letters": 10, "california": 10, "digits": 200, "iris": 200}
SETTINGS = {
    "default-float64": ("float64", {}),
    "default-float32": ("float32", {}),
    "batch32-float32": ("float32", {"batch_size": 32}),
    "lbfgs-float64": ("float64", {"solver": "lbfgs"}),
}


@functools.cache
def table(name):
    loader = getattr(datasets, f"load_{name}", None)
    X, y = loader(return_X_y=True) if loader else map(np.asarray, getattr(tables, name)()[0])
    return np.ascontiguousarray(scale(X.astype(float))), scale(y) if name == "california" else y


def fitter(ours, name, setting):
    (X, y), (dtype, parameters) = table(name), SETTINGS[setting]
    X, y = X.astype(dtype), y.astype(dtype) if name == "california" else y
    kind = getattr(fastnn if ours else neural_network, "MLPRegressor" if name == "california" else "MLPClassifier")
    epochs = EPOCHS[name] * (2 if "lbfgs" in setting and EPOCHS[name] < 200 else 1)

    def fit():
        with warnings.catch_warnings(action="ignore"):
            return kind(random_state=0, max_iter=epochs, **parameters).fit(X, y).loss_

    return fit


@pytest.mark.parametrize("name", EPOCHS)
@pytest.mark.parametrize("setting", SETTINGS)
def test_estimator(setting, name, race):
    ours, peers = fitter(True, name, setting), at_each_thread_count("scikit-learn", fitter, False, name, setting)
    assert ours() == pytest.approx(peers[-1].answer(), rel=0.03, abs=0.005)
    race(ours, peers, group=None if name == "iris" else setting, turns=2)


def sparse_fitter(ours):
    X = scipy.sparse.random_array((20_000, 100_000), density=1e-3, format="csr", dtype=np.float32, rng=0)
    estimator = (fastnn if ours else neural_network).MLPClassifier(random_state=0, max_iter=1)

    def fit():
        with warnings.catch_warnings(action="ignore"):
            return estimator.fit(X, np.arange(20_000) % 2).loss_

    return fit


def test_sparse_epoch(race):
    ours, peer = sparse_fitter(True), at_each_thread_count("scikit-learn", sparse_fitter, False)[-1]
    assert ours() == pytest.approx(peer.answer(), rel=1e-3)
    race(ours, [peer], turns=1)
