"""The kinds of fault in test_faults.py, and their neighbours, through the estimators and the searches."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.datasets import load_digits, load_iris
from sklearn.model_selection import KFold, LeaveOneOut

import fastnn
from cases import classifier, examples, regressor
from fastnn import SGD, BatchNorm, Dense, Ensemble, MLPClassifier, MLPRegressor, Standardize, cross_validate

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = examples(40, 3, 1)[0]
Y = X @ [1, 2, 3]
SEARCHES = [
    lambda trainer, X, y: cross_validate(trainer, X, y, folds=2, epochs=20).scores,
    lambda trainer, X, y: fastnn.grid_search(lambda _: trainer, {"_": [0]}, X, y, folds=2, epochs=20).best_score,
    lambda trainer, X, y: Ensemble(trainer, 2).fit(X, y, epochs=20).predict(X),
]


@pytest.mark.parametrize("search", SEARCHES)
def test_a_search_meets_each_fault(search):
    np.testing.assert_array_equal(search(regressor(), X, Y), search(regressor(), X, Y[:, None]))
    awkward = np.column_stack([1.7e9 + 100 * Y, np.full(40, 0.5)])
    assert np.max(search(regressor(Standardize(), Dense(1), optimizer=SGD(0.2)), awkward, Y)) > 0.99
    assert np.isfinite(search(regressor(BatchNorm(), Dense(1), batch_size=19), X[:39], Y[:39])).all()
    for label in (3, -1, 1.5):
        with pytest.raises(ValueError, match=f"is {label}"):
            search(classifier(), X, [label, *[0] * 39])
    with pytest.raises(fastnn.DivergenceError):
        search(regressor(Dense(20), Dense(1), optimizer=SGD(1)), X, Y)


def test_the_estimators_meet_each_fault():
    estimator = MLPRegressor(hidden_layer_sizes=(), solver="sgd", learning_rate_init=0.02).partial_fit([[2]], [4])
    for reloaded in (copy.deepcopy(estimator), pickle.loads(pickle.dumps(estimator))):
        assert [reloaded.partial_fit([[2]], [1]) for _ in range(200)][-1].predict([[2]]) == pytest.approx(1, abs=0.01)

    brief = MLPRegressor(batch_norm=True, batch_size=13, max_iter=5, learning_rate_init=1e-6, random_state=0)
    brief.fit(X + 100, Y)
    assert np.mean((brief.predict(X + 100) - Y) ** 2) / 2 == pytest.approx(brief.loss_, rel=0.1)
    assert (
        MLPClassifier(early_stopping=True, validation_fraction=1 / 3, learning_rate_init=0.02, random_state=0)
        .fit(*load_iris(return_X_y=True))
        .best_validation_score_
        > 0.9
    )
    with pytest.raises(ValueError, match="one row has no variance"):
        MLPRegressor(batch_norm=True, batch_size=1).fit(X, Y)
    with pytest.raises(ValueError, match="sigmoid"):
        MLPRegressor(hidden_layer_sizes=1, activation="softmax").fit(X, Y)


def test_swapped_columns_are_refused_by_all():
    frame = pd.DataFrame(X, columns=list("abc"))
    best = fastnn.grid_search(lambda seed: regressor(seed=seed), {"seed": [0]}, frame, Y, epochs=1).best_model
    for fitted in (MLPRegressor(max_iter=1).fit(frame, Y), Ensemble(regressor(), 2).fit(frame, Y, epochs=1), best):
        with pytest.raises(ValueError, match="order"):
            fitted.predict(frame[["b", "a", "c"]])


def test_a_partial_fit_that_diverges_leaves_no_trace():
    shaken, calm = (MLPRegressor(solver="sgd", random_state=0).partial_fit(X, Y) for _ in range(2))
    with pytest.raises(fastnn.DivergenceError):
        shaken.partial_fit(X[:1] * 1e200, Y[:1], sample_weight=[1e6])
    assert shaken.partial_fit(X, Y).loss_curve_ == calm.partial_fit(X, Y).loss_curve_


@pytest.mark.parametrize("seed", range(2))
def test_scikit_learn_trains_on_from_the_exported_weights(seed):
    digits, labels = load_digits(return_X_y=True)
    ours = MLPClassifier((32,), early_stopping=True, learning_rate_init=0.01, random_state=seed).fit(
        digits / 16, labels
    )
    theirs = ours.to_sklearn().set_params(warm_start=True, max_iter=2, learning_rate_init=1e-9)
    assert theirs.fit(digits / 16, labels).score(digits / 16, labels) > 0.9


def test_exported_sparse_labels_stay_sparse():
    ours = MLPClassifier(max_iter=2).fit(X, scipy.sparse.csr_matrix(X > 0, dtype=int))
    assert (ours.to_sklearn().predict(X) != ours.predict(X)).nnz == 0


def test_scorers_get_probabilities_as_they_are_and_two_labels_as_labels():
    trainer, chance = regressor(Dense(1, "sigmoid"), loss="binary_cross_entropy"), 0.5 + np.tanh(Y) / 9
    fold = np.arange(20), np.arange(20, 40)
    result = cross_validate(trainer, X, chance, folds=[fold], epochs=1, scoring="neg_mean_squared_error")
    trainer.fit(X[:20], chance[:20], epochs=1)
    assert result.mean == pytest.approx(-np.mean((trainer.model.predict(X[20:])[:, 0] - chance[20:]) ** 2))
    two = regressor(Dense(2, "sigmoid"), loss="binary_cross_entropy", optimizer=SGD(1))
    assert cross_validate(two, X, X[:, :2] > 0, folds=2, epochs=50, scoring="roc_auc").mean > 0.9


def test_scores_that_mean_nothing_choose_nothing():
    for settings, cause in (({"folds": LeaveOneOut()}, "one row"), ({"scoring": lambda *_: np.nan}, "NaN")):
        with pytest.raises(ValueError, match=cause):
            fastnn.grid_search(lambda seed: regressor(seed=seed), {"seed": [0, 1]}, X, Y, epochs=1, **settings)


def test_an_ensemble_of_huge_outputs_has_no_nan():
    trainer = regressor(Dense(1, "exp"), loss="poisson")
    ensemble = pickle.loads(pickle.dumps(Ensemble(trainer, folds=KFold(3).split(X)).fit(X, abs(Y), epochs=1)))
    mean, spread = ensemble.predict(np.vstack([np.eye(3) * size for size in (60, -60, 900, -900)]), return_std=True)
    assert np.isfinite(spread[:6]).all()
    assert mean.max() == spread.max() == np.inf
