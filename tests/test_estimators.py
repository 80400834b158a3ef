"""The estimators beside scikit-learn's own."""

import copy
import inspect
import pickle
import re

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from sklearn import datasets, neural_network
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastnn
from cases import python
from fastnn import MLPClassifier, MLPRegressor
from fastnn_kernels.cpu.threads import available_threads

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

OLDEST = sklearn.__version__.startswith("1.7.")
X, CLASSES = datasets.make_classification(230, 17, n_informative=6, n_classes=3, random_state=0)
TASKS = {
    "multiclass": ("MLPClassifier", np.array(["low", "mid", "top"])[CLASSES], {}),
    "binary": ("MLPClassifier", CLASSES == 1, {}),
    "multilabel": ("MLPClassifier", (X[:, :3] > 0).astype(int), {}),
    "regression": ("MLPRegressor", scale(X[:, 0] * X[:, 1] + X[:, 2]), {}),
    "several targets": ("MLPRegressor", scale(X[:, :3] ** 2), {}),
    "poisson": ("MLPRegressor", np.rint(np.abs(X[:, :2])), {"loss": "poisson"}),
}
RECORDS = ["loss_curve_", "n_iter_", "t_", "loss_", "best_loss_", "validation_scores_", "best_validation_score_"]


def both(task, **parameters):
    name, y, extra = TASKS[task]
    parameters = (
        {"hidden_layer_sizes": (19, 7), "random_state": 3, "max_iter": 20, "batch_size": 50} | extra | parameters
    )
    return getattr(fastnn, name)(**parameters), getattr(neural_network, name)(**parameters), y


def assert_same_predictions(ours, theirs, X=X, atol=1e-8):
    for method in ("predict", "predict_proba", "predict_log_proba"):
        if hasattr(theirs, method):
            mine, expected = getattr(ours, method)(X), getattr(theirs, method)(X)
            assert (mine.dtype, mine.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(mine, expected, atol=atol)
            else:
                np.testing.assert_array_equal(mine, expected)


def assert_same_model(ours, theirs):
    assert {name for name in vars(theirs) if name.endswith("_")} <= set(vars(ours))
    for name in RECORDS:
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name), abs=1e-9), name
    assert_same_predictions(ours, theirs)


@parametrize_with_checks(
    [
        MLPClassifier(max_iter=100),
        MLPRegressor(max_iter=100),
        MLPClassifier(solver="lbfgs", max_iter=20, hidden_layer_sizes=5),
    ]
)
@pytest.mark.filterwarnings("default")
def test_estimator_checks(estimator, check):
    check(estimator)


def test_the_public_tests_of_scikit_learn():
    """Its own test file, where it is installed, with our classes in place of its own."""
    private = "gradient fit learning_rate_warmstart adaptive_learning_rate n_iter_no_change n_iter_no_change_inf"
    source = """
        import sys, pytest, fastnn
        from sklearn import neural_network
        neural_network.MLPClassifier, neural_network.MLPRegressor = fastnn.MLPClassifier, fastnn.MLPRegressor

        class Choose:
            def pytest_collection_modifyitems(self, items):
                items[:] = [item for item in items if item.originalname[5:] not in sys.argv[1].split()]
                assert all(item.module.MLPRegressor is fastnn.MLPRegressor for item in items)
                print("chosen:", len({item.originalname for item in items}))

        tests = ["--pyargs", "sklearn.neural_network.tests.test_mlp"]
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-o", "filterwarnings=", *tests], [Choose()]))
    """
    assert int(re.search(r"chosen: (\d+)", python(source, private))[1]) >= (36 if OLDEST else 37)


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_every_parameter_has_its_place_and_default(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (fastnn, neural_network))
    assert [(p.name, p.kind, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]
    assert all(p.kind is p.KEYWORD_ONLY for p in ours.values() if p.name not in theirs)


@pytest.mark.parametrize("activation", ["identity", "logistic", "tanh", "relu"])
@pytest.mark.parametrize(
    ("solver", "schedule"), [("adam", "constant"), ("sgd", "constant"), ("sgd", "invscaling"), ("sgd", "adaptive")]
)
@pytest.mark.parametrize("task", TASKS)
def test_the_same_seed_gives_the_same_model(task, solver, schedule, activation):
    stalls = {"tol": 0.02, "n_iter_no_change": 2} if schedule == "adaptive" else {}
    ours, theirs, y = both(task, solver=solver, learning_rate=schedule, activation=activation, alpha=0.1, **stalls)
    assert_same_model(ours.fit(X, y), theirs.fit(X, y))


@pytest.mark.parametrize(
    "parameters",
    [
        {"early_stopping": True, "learning_rate_init": 0.02},
        {"tol": 0.01, "n_iter_no_change": 3},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.01, "n_iter_no_change": 1, "nesterovs_momentum": False},
        {"solver": "sgd", "momentum": 0, "shuffle": False, "tol": 0.01, "batch_size": "auto", "hidden_layer_sizes": ()},
    ],
)
@pytest.mark.parametrize("task", TASKS)
def test_both_stop_at_the_same_epoch(task, parameters, device):
    if OLDEST and task == "multiclass" and "early_stopping" in parameters:
        pytest.skip("scikit-learn 1.7 cannot stop early on labels that are text")
    ours, theirs, y = both(task, max_iter=300, **parameters)
    assert_same_model(ours.set_params(device=device).fit(X, y), theirs.fit(X, y))
    assert ours.n_iter_ < 300


@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("task", TASKS)
def test_warm_start_and_partial_fit(task, solver):
    *estimators, y = both(task, solver=solver, learning_rate="invscaling", warm_start=True, max_iter=3)
    for estimator in estimators:
        estimator.fit(X, y).fit(X[::2], y[::2]).partial_fit(X, y).partial_fit(X[:99], y[:99])
    assert_same_model(*estimators)


@pytest.mark.parametrize("task", [task for task in TASKS if task != "several targets"])
def test_lbfgs_with_weights_on_sparse_rows(task, device):
    ours, theirs, y = both(task, solver="lbfgs", max_iter=8, activation="tanh", alpha=0.5)
    for estimator in (ours.set_params(device=device), theirs):
        estimator.fit(scipy.sparse.csc_array(X * (X > 0)), y, sample_weight=np.arange(len(X)))
    assert (ours.loss_, ours.n_iter_) == pytest.approx((theirs.loss_, theirs.n_iter_))
    assert_same_predictions(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("reload", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("edit", ["in place", "element", "list", "swap", "prune"])
def test_edited_weights_are_the_truth(edit, reload):
    ours, theirs, y = both("regression", hidden_layer_sizes=(17, 17), warm_start=True, max_iter=2)
    ours = reload(ours.fit(X, y))
    for estimator in (ours, theirs.fit(X, y)):
        coefs, intercepts = estimator.coefs_, estimator.intercepts_
        if edit == "in place":
            coefs[2][3] = 0.5
        elif edit == "element":
            intercepts[0] = np.ones(17)
            estimator.predict(X)
            intercepts[0][2] = -1
        elif edit == "list":
            estimator.coefs_ = [-array for array in coefs]
        elif edit == "swap":
            coefs[0], coefs[1] = coefs[1], coefs[0]
        else:
            coefs[1], intercepts[1], coefs[2] = coefs[1][:, :5], intercepts[1][:5], coefs[2][:5]
            estimator.set_params(hidden_layer_sizes=(17, 5))
    ours = reload(ours)
    assert_same_predictions(ours, theirs)
    if edit in ("in place", "element", "list"):  # the moments carry on
        assert_same_model(ours.partial_fit(X, y), theirs.partial_fit(X, y))
    assert_same_model(ours.fit(X, y), theirs.fit(X, y))


def test_weights_that_were_set_aside_can_be_put_back():
    estimator = MLPRegressor(max_iter=1).fit(X, CLASSES)
    before, kept = estimator.predict(X), estimator.coefs_[0]
    estimator.coefs_[0] = np.zeros_like(kept)
    assert np.ptp(estimator.predict(X)) == 0
    estimator.coefs_[0] = kept
    np.testing.assert_array_equal(estimator.predict(X), before)


def test_weights_that_form_no_network_are_refused():
    estimator = MLPRegressor(max_iter=1).fit(X, CLASSES)
    estimator.intercepts_[0] = np.ones(3)
    with pytest.raises(ValueError, match="do not form a network"):
        estimator.predict(X)


def test_a_reloaded_estimator_resumes_exactly(tmp_path):
    estimator = MLPClassifier(9, dropout=0.2, batch_norm=True, max_iter=2, random_state=0).fit(X, CLASSES)
    joblib.dump(estimator, tmp_path / "model")
    loaded = joblib.load(tmp_path / "model", mmap_mode="r")
    assert_same_predictions(loaded.partial_fit(X, CLASSES), estimator.partial_fit(X, CLASSES), atol=0)


@pytest.mark.parametrize("task", TASKS)
def test_to_and_from_scikit_learn(task):
    ours, theirs, y = both(task, max_iter=3, warm_start=True)
    frame = pd.DataFrame(X).add_prefix("x")
    exported = ours.set_params(batch_norm=True, dropout=0.1).fit(frame, y).to_sklearn()
    assert type(exported) is type(theirs)
    assert exported.get_params() == theirs.get_params()
    assert_same_predictions(ours, exported, frame)
    imported = type(ours).from_sklearn(theirs.fit(X, y))
    assert_same_model(imported.fit(X, y), theirs.fit(X, y))


def test_an_activation_that_scikit_learn_lacks_is_not_exported():
    with pytest.raises(ValueError, match="no activation 'gelu'"):
        MLPRegressor(activation="gelu", max_iter=1).fit(X, CLASSES).to_sklearn()


@pytest.mark.parametrize(
    "extras",
    [
        {"dropout": 0.2},
        {"batch_norm": True},
        {"batch_norm": True, "solver": "lbfgs"},
        {"activation": "gelu"},
        {"activation": fastnn.RandomizedReLU()},
        {"class_weight": "balanced"},
    ],
    ids=str,
)
def test_an_extra_changes_the_model_and_it_still_learns(extras):
    plain = MLPClassifier(random_state=0, learning_rate_init=0.01, max_iter=60, solver=extras.get("solver", "adam"))
    changed = clone(plain).set_params(**extras)
    assert changed.fit(X, CLASSES).loss_ != plain.fit(X, CLASSES).loss_
    assert changed.score(X, CLASSES) > 0.9


@pytest.mark.parametrize(
    ("loss", "centre"), [("squared_error", 20.2), ("absolute_error", 0), ("huber", 0.5), ("quantile", 100)]
)
def test_each_loss_finds_its_centre(loss, centre):
    estimator = MLPRegressor(
        loss,
        (),
        quantile=0.9,
        solver="sgd",
        learning_rate="adaptive",
        learning_rate_init=0.3,
        max_iter=3000,
        random_state=0,
    )
    assert estimator.fit(np.zeros((5, 1)), [0, 0, 0, 1, 100]).predict([[0]]) == pytest.approx(centre, abs=0.4)


def test_class_weights_are_sample_weights_by_class():
    by_class, by_row, y = *(both("multiclass")[0] for _ in range(2)), TASKS["multiclass"][1]
    by_class.set_params(class_weight={"top": 5}).fit(X, y)
    assert_same_model(by_class, by_row.fit(X, y, sample_weight=1 + 4 * (y == "top")))


def test_a_given_validation_set_is_scored_and_stopped_on():
    from sklearn.metrics import log_loss

    held_out = {"X_val": X[150:], "y_val": CLASSES[150:]}
    estimator = MLPClassifier(random_state=0, learning_rate_init=0.02, early_stopping=True, stop_on="loss")
    curve = estimator.fit(X[:150], CLASSES[:150], **held_out).validation_loss_curve_
    assert estimator.t_ == 150 * len(curve) < 150 * 50
    assert log_loss(CLASSES[150:], estimator.predict_proba(X[150:])) == pytest.approx(min(curve))
    assert estimator.score(*held_out.values()) == estimator.best_validation_score_
    watched = estimator.set_params(early_stopping=False, max_iter=50).fit(X[:150], CLASSES[:150], **held_out)
    assert watched.validation_loss_curve_[: len(curve)] == curve


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"solver": "newton"}, {}, "unknown solver"),
        ({"hidden_layer_sizes": (5, 0)}, {}, "hidden_layer_sizes must be at least 1"),
        ({"max_iter": 2.5}, {}, "max_iter must be an integer"),
        ({"solver": "lbfgs", "dropout": 0.1}, {}, "without noise"),
        ({"batch_norm": True, "batch_size": 1}, {}, "one row has no variance"),
        ({}, {"X": np.ma.masked_less(X[:, :3], 0)}, "masked"),
        ({}, {"X": X[:, :3], "y": X[:, 0]}, "Unknown label type"),
        ({}, {"X_val": X}, "both X_val and y_val"),
        ({}, {"X_val": X, "y_val": CLASSES + 1}, "classes not in"),
    ],
)
def test_a_refused_fit_leaves_the_estimator_as_it_was(parameters, arguments, message):
    estimator = MLPClassifier(max_iter=1).fit(X, CLASSES)
    before = estimator.predict_proba(X)
    with pytest.raises(ValueError, match=message):
        estimator.set_params(**parameters).fit(**{"X": X, "y": CLASSES} | arguments)
    np.testing.assert_array_equal(estimator.predict_proba(X), before)


def threads_allowed(estimator, X, y):
    return available_threads()


def test_in_a_parallel_search_each_worker_keeps_to_its_share_of_the_cores():
    pipeline = make_pipeline(StandardScaler(), CalibratedClassifierCV(MLPClassifier(random_state=0, max_iter=40), cv=2))
    grid, scoring = (
        {"calibratedclassifiercv__estimator__alpha": [1e-4, 1]},
        {"score": "accuracy", "threads": threads_allowed},
    )
    with joblib.parallel_config(n_jobs=2):
        search = GridSearchCV(pipeline, grid, scoring=scoring, refit="score", cv=2).fit(X, CLASSES)
    assert search.best_score_ > 0.45
    assert search.cv_results_["mean_test_threads"].max() <= max(1, joblib.cpu_count() // 2)
