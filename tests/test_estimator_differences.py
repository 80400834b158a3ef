"""One test for each row of the table in docs/scikit-learn.md."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.ensemble import BaggingClassifier
from sklearn.exceptions import ConvergenceWarning

from cases import interrupted
from fastnn import DivergenceError, MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, y = make_classification(201, 6, n_informative=4, n_redundant=0, n_classes=3, random_state=0)


def test_sample_weights_count_at_any_batch_size():
    estimator = MLPRegressor(
        hidden_layer_sizes=(), batch_size=1, solver="sgd", momentum=0, tol=0, max_iter=50, random_state=0
    )
    estimator.fit(np.zeros((200, 1)), np.arange(200) % 2, sample_weight=[1, 9] * 100)
    assert estimator.predict([[0]]) == pytest.approx(0.9, abs=0.02)
    assert BaggingClassifier(MLPClassifier(max_iter=60), random_state=0).fit(X, y).score(X, y) > 0.6


def test_partial_fit_measures_weights_against_all_rows_seen():
    estimator = MLPRegressor(solver="sgd", momentum=0, alpha=0).partial_fit(X, y)
    before = estimator.predict(X)
    np.testing.assert_array_equal(estimator.partial_fit(X[:1], y[:1], sample_weight=[0]).predict(X), before)


def test_ctrl_c_propagates_and_the_estimator_stays_usable():
    estimator = MLPClassifier(max_iter=1, warm_start=True, n_iter_no_change=np.inf).fit(X, y)
    with interrupted(0.2):
        estimator.set_params(max_iter=10**9).fit(X, y)
    assert estimator.set_params(max_iter=1).fit(X, y).score(X, y) > 0.5


def test_a_converged_model_learns_new_targets():
    estimator = MLPRegressor(warm_start=True, max_iter=2000, learning_rate_init=0.01, random_state=0).fit(X, X[:, 0])
    assert estimator.n_iter_ < 2000
    assert estimator.fit(X, -5 * X[:, 1]).score(X, -5 * X[:, 1]) > 0.99


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_partial_fit_honours_a_changed_rate(solver):
    estimator = MLPRegressor(solver=solver, momentum=0).partial_fit(X, y)
    before = estimator.predict(X)
    np.testing.assert_allclose(estimator.set_params(learning_rate_init=1e-20).partial_fit(X, y).predict(X), before)


def test_with_warm_start_partial_fit_takes_a_batch_that_lacks_a_class():
    estimator = MLPClassifier(warm_start=True).partial_fit(X, y, classes=[0, 1, 2])
    assert estimator.partial_fit(X[y == 1], y[y == 1]).t_ == len(y) + np.sum(y == 1)


@pytest.mark.parametrize("first", [{}, {"early_stopping": True}, {"solver": "sgd"}, {"solver": "lbfgs"}])
@pytest.mark.parametrize("second", [{}, {"early_stopping": True}, {"solver": "sgd"}, {"solver": "lbfgs"}])
def test_a_continued_model_can_switch_solver_and_early_stopping(first, second):
    estimator = MLPClassifier(warm_start=True, max_iter=3, random_state=0, **first).fit(X, y)
    before = estimator.predict_proba(X)
    estimator.set_params(**{"solver": "adam", "early_stopping": False} | second).fit(X, y)
    assert estimator.n_iter_ == 3
    assert estimator.set_params(solver="sgd", early_stopping=False).partial_fit(X, y).n_iter_ == 1
    assert not np.array_equal(estimator.predict_proba(X), before)


def test_changed_layers_are_refused_and_prediction_uses_what_was_fitted():
    estimator = MLPClassifier(warm_start=True, max_iter=1).fit(X, y)
    before = estimator.predict_proba(X)
    with pytest.raises(ValueError, match="layer sizes changed"):
        estimator.set_params(hidden_layer_sizes=7).fit(X, y)
    np.testing.assert_array_equal(estimator.set_params(activation="tanh").predict_proba(X), before)


def test_a_diverged_run_stops_at_once():
    estimator = MLPRegressor(activation="identity", solver="sgd", learning_rate_init=5, random_state=0)
    with pytest.raises(DivergenceError, match=r"diverged in epoch \d: .*Solver produced non-finite"):
        clone(estimator).fit(X, y)
    with pytest.warns(ConvergenceWarning, match="diverged"):
        estimator.set_params(early_stopping=True).fit(X, y)
    assert np.isnan(estimator.validation_scores_[-1])
    assert np.isfinite(estimator.predict(X)).all()


def test_lbfgs_reaches_the_minimum_with_several_targets():
    targets, alpha = X[:, :4] ** 2, 30
    estimator = MLPRegressor(hidden_layer_sizes=(), solver="lbfgs", alpha=alpha, tol=1e-9, random_state=0).fit(
        X, targets
    )
    centred = X - X.mean(0)
    ridge = np.linalg.solve(centred.T @ centred + alpha * np.eye(6), centred.T @ targets)
    np.testing.assert_allclose(estimator.coefs_[0], ridge, atol=1e-3)


def test_negative_weights_and_negative_counts_are_refused():
    with pytest.raises(ValueError, match="cannot be negative"):
        MLPRegressor().fit(X, y, sample_weight=y - 1)
    with pytest.raises(ValueError, match="counts of 0 or more"):
        MLPRegressor("poisson").fit(X, y - 1)


@pytest.mark.parametrize("labels", [y, y == 0])
def test_log_probabilities_are_finite_when_confident(labels):
    log_probabilities = MLPClassifier(max_iter=5).fit(X, labels).predict_log_proba(X * 1e6)
    assert -np.inf < log_probabilities.min() < -1000
