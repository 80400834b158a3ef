"""Inputs that could give a wrong model without a word: each gives the right one, or is refused with the reason."""

import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from sklearn.datasets import load_wine

import fastnn
from cases import assert_same_weights, classifier, examples, regressor
from fastnn import SGD, Adam, BatchNorm, Dense, Dropout, MinMax, MLPClassifier, MLPRegressor, Standardize, TargetScale

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y = examples(48, 3, 2)
LABELS = np.arange(48) % 3
COUNTED = np.arange(48) % 5 != 0
FOLD = [(np.arange(36), np.arange(36, 48))]


def by_fit(make, X, y, **arguments):
    (trainer := make()).fit(X, y, **arguments)
    return trainer.model


def by_search(make, X, y, **arguments):
    return fastnn.grid_search(make, {}, X, y, folds=2, **arguments).best_model


def by_ensemble(make, X, y, **arguments):
    return fastnn.Ensemble(make(), members=2).fit(X, y, **arguments).models[0]


# Each gives a model that was trained from the seed of `make()`, on all the rows.
every_way = pytest.mark.parametrize("train", [by_fit, by_search, by_ensemble])


# Batch norm's statistics.


def normalizing(**settings):
    layers = Dense(6, "tanh"), Dropout(0.3), BatchNorm(), Dense(5, "tanh"), BatchNorm(), Dense(2)
    return regressor(*layers, optimizer=Adam(0.05), batch_size=8, **settings)


def assert_statistics_are_of(rows, model):
    weights = model.get_weights()
    for layer, position in ((2, 4), (4, 10)):
        inputs = model.predict(rows, layer=layer - 1).astype(float)
        np.testing.assert_allclose(weights[position : position + 2], [inputs.mean(0), inputs.var(0)], 1e-4, 1e-5)


@every_way
def test_batch_norm_ends_with_the_statistics_of_the_rows_that_count(train, device):
    model = train(lambda: normalizing(device=device), X, Y, epochs=3, sample_weight=2.0 * COUNTED)
    assert_statistics_are_of(X[COUNTED], model)


def test_batch_norm_is_exact_for_validation_callbacks_and_the_best_epoch(device):
    def check(epoch):
        assert_statistics_are_of(X[:32], epoch.trainer.model)
        assert epoch.val_loss == pytest.approx(epoch.trainer.evaluate(X[32:], Y[32:])["loss"], rel=1e-5)

    watched, unwatched = normalizing(device=device), normalizing(device=device)
    arguments = {"epochs": 30, "validation": (X[32:], Y[32:]), "patience": 2}
    history = watched.fit(X[:32], Y[:32], callbacks=[check], **arguments)
    assert history.best_epoch < len(history["loss"])
    assert unwatched.fit(X[:32], Y[:32], **arguments) == history
    assert_statistics_are_of(X[:32], unwatched.model)


def test_a_fold_is_scored_with_the_statistics_of_its_training_rows():
    (alone := normalizing()).fit(X[:36], Y[:36], epochs=3)
    assert_statistics_are_of(X[:36], alone.model)
    score = fastnn.cross_validate(normalizing(), X, Y, folds=FOLD, epochs=3).mean
    assert score == pytest.approx(alone.evaluate(X[36:], Y[36:])["r2"], rel=1e-4)


def test_ten_epochs_of_batch_norm_are_five_and_five(device):
    whole, halves = normalizing(device=device), normalizing(device=device)
    whole.fit(X, Y, epochs=10), halves.fit(X, Y, epochs=5), halves.fit(X, Y, epochs=5)
    assert whole.step(X, Y) == halves.step(X, Y)
    assert_same_weights(whole.model, halves.model)


def test_batch_norm_classifies_raw_wine():
    rows, labels = load_wine(return_X_y=True)
    assert MLPClassifier(batch_norm=True, random_state=0).fit(rows, labels).score(rows, labels) > 0.95


def test_an_estimators_fit_is_exact_and_its_partial_fit_keeps_moving_averages():
    def normalized(estimator, rows):  # the rate is so low that the gain stays 1 and the shift 0
        folded = estimator.to_sklearn()
        return rows @ folded.coefs_[0] + folded.intercepts_[0]

    parameters = {"hidden_layer_sizes": (4,), "batch_norm": True, "learning_rate_init": 1e-12, "random_state": 0}
    hidden = normalized(MLPRegressor(batch_size=4, max_iter=2, **parameters).fit(100 * X, Y), 100 * X)
    np.testing.assert_allclose([hidden.mean(0), hidden.var(0)], [[0] * 4, [1] * 4], atol=1e-4)
    online = MLPRegressor(**parameters).partial_fit(X, Y).partial_fit(X + 10, Y)
    np.testing.assert_allclose(normalized(online, X + 10 / 1.99).mean(0), 0, atol=1e-4)


def test_step_keeps_moving_averages(device):
    trainer = regressor(BatchNorm(momentum=0.5), Dense(2), device=device)
    trainer.step(X, Y), trainer.step(X + 3, Y)
    np.testing.assert_allclose(trainer.model.get_weights()[2], X.mean(0) + 2, rtol=1e-5)


# Groups. Each has an input of its own, whose weight moves only if one of its rows is trained on.

GROUPS = np.tile(np.arange(20), 10)
GROUPED = np.eye(20)[GROUPS], GROUPS % 2


def memorizer(loss="mse", seed=0, **settings):
    layer = Dense(1, "identity" if loss == "mse" else "sigmoid", bias=False)
    return regressor(layer, loss=loss, optimizer=SGD(0.5), seed=seed, **settings)


def unseen_groups(model):
    drawn = fastnn.Sequential(model.layers, inputs=20, seed=model.seed)
    return np.count_nonzero(model.get_weights()[0] == drawn.get_weights()[0])


@every_way
@pytest.mark.parametrize("loss", ["mse", "binary_cross_entropy"])
def test_validation_holds_out_whole_groups(train, loss, device):
    names = np.char.add("site ", GROUPS.astype(str))
    model = train(lambda: memorizer(loss, device=device), *GROUPED, epochs=2, validation=0.2, groups=names)
    assert 3 <= unseen_groups(model) <= 5


def test_each_fold_stops_on_groups_that_it_does_not_train_on():
    arguments = {"epochs": 8, "validation": 0.2, "patience": 2, "groups": GROUPS}
    for history in fastnn.cross_validate(memorizer(), *GROUPED, folds=2, **arguments).histories:
        assert len(set(history["val_loss"])) == 1
    assert fastnn.grid_search(memorizer, {"seed": [0]}, *GROUPED, folds=2, **arguments).table[0]["epochs"] <= 3
    for model in fastnn.Ensemble(memorizer(), folds=2).fit(*GROUPED, **arguments).models:
        assert 10 < unseen_groups(model) < 15


# Frozen layers.


def pretrained(scaler=Standardize, first=False, second=True):
    def layers(first, second):
        return scaler(), Dense(4, "tanh", trainable=first), Dense(3, "tanh", trainable=second), Dense(2)

    (source := regressor(*layers(True, True), seed=7)).fit(3 * X + 1, Y, epochs=2)
    (trainer := regressor(*layers(first, second))).model.set_weights(source.model.get_weights())
    return trainer


@pytest.mark.parametrize("scaler", [Standardize, MinMax])
def test_frozen_layers_and_their_scaler_are_kept(scaler):
    unfitted = pickle.loads(pickle.dumps(fastnn.Ensemble(pretrained(scaler), folds=2)))
    refitted = pickle.loads(pickle.dumps(unfitted.fit(X, Y, epochs=1))).fit(X, Y, epochs=1)
    others = [train(lambda: pretrained(scaler), X, Y, epochs=1) for train in (by_search, by_ensemble)]
    for model in [*unfitted.models, *refitted.models, *others]:
        assert_same_weights(model.get_weights()[:4], pretrained(scaler).model.get_weights()[:4])


def test_a_fold_keeps_the_frozen_layers_and_draws_the_others_afresh():
    alone = pretrained()
    drawn = fastnn.Sequential(alone.model.layers, inputs=3, seed=0).get_weights()
    alone.model.set_weights(alone.model.get_weights()[:4] + drawn[2:])
    alone.fit(X[:36], Y[:36], epochs=2)
    score = fastnn.cross_validate(pretrained(), X, Y, folds=FOLD, epochs=2).mean
    assert score == pytest.approx(alone.evaluate(X[36:], Y[36:])["r2"], rel=1e-4)


def test_a_scaler_that_feeds_a_trainable_layer_is_fitted_afresh():
    weights = by_ensemble(lambda: pretrained(first=True, second=False), X, Y, epochs=1).get_weights()
    np.testing.assert_allclose(weights[0], X.mean(0))
    assert_same_weights(weights[4:6], pretrained().model.get_weights()[4:6])


def test_frozen_layers_that_the_seed_drew_differ_between_members():
    (trainer := regressor(Dense(4, "tanh", trainable=False), Dense(2))).fit(X, Y, epochs=1)
    first, second = fastnn.Ensemble(trainer, members=2).fit(X, Y, epochs=1).models
    assert not np.array_equal(first.get_weights()[0], second.get_weights()[0])


# Rows of weight 0.

WEIGHTS = COUNTED * (1.0 + LABELS)
junk = pytest.mark.parametrize("junk", [-9999, 1e20])
BODIES = {
    "plain": (Dense(5, "gelu"), Dense(2)),
    "standardize": (Standardize(), Dense(2), TargetScale()),
    "min-max": (MinMax(), Dense(2)),
    "batch norm": (Dense(5, "relu"), BatchNorm(), Dropout(0.2), Dense(2)),
}


def spoilt(table, junk, counted=COUNTED):
    return np.where(counted[:, None], table, junk).astype(table.dtype)


@junk
@pytest.mark.parametrize("body", BODIES)
def test_a_row_of_weight_zero_changes_no_bit_of_a_trainer(body, junk, device):
    def run(X, y):
        trainer = regressor(*BODIES[body], batch_size=8, device=device)
        histories = [
            trainer.fit(X, y, epochs=2, sample_weight=WEIGHTS, patience=1, validation=validation)
            for validation in (0.25, (X, y, WEIGHTS), None)
        ]
        losses = [trainer.step(X[:8], y[:8], sample_weight=WEIGHTS[:8]) for _ in range(3)]
        return histories, losses, [array.tobytes() for array in trainer.model.get_weights()]

    assert run(spoilt(X, junk), Y) == run(X, spoilt(Y, junk)) == run(X, Y)


@junk
@every_way
def test_a_class_of_weight_zero_changes_no_bit(train, junk, device):
    def run(X):
        layers = Standardize(), Dense(5, "tanh"), BatchNorm()
        return train(lambda: classifier(*layers, device=device), X, LABELS, epochs=2, class_weight={0: 1, 1: 2, 2: 0})

    assert_same_weights(run(spoilt(X, junk, LABELS != 2)), run(X))


@junk
@pytest.mark.parametrize("scoring", [None, "neg_mean_absolute_error"])
def test_a_row_of_weight_zero_changes_no_bit_of_a_search(scoring, junk):
    def run(X, y):
        arguments = {"folds": 3, "epochs": 2, "sample_weight": WEIGHTS, "validation": 0.25, "scoring": scoring}
        folds = fastnn.cross_validate(regressor(*BODIES["standardize"]), X, y, **arguments)
        search = fastnn.grid_search(lambda body: regressor(*BODIES[body]), {"body": [*BODIES]}, X, y, **arguments)
        return folds.scores.tolist(), folds.histories, list(search.table), search.best_model.get_weights()

    np.testing.assert_equal(run(spoilt(X, junk), spoilt(Y, junk)), run(X, Y))


@junk
@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("how", ["fit", "partial_fit", "early_stopping", "lbfgs", "class_weight"])
def test_a_row_of_weight_zero_changes_no_bit_of_an_estimator(how, batch_norm, junk):
    def run(X, y):
        shared = {"hidden_layer_sizes": (5,), "max_iter": 3, "batch_norm": batch_norm, "random_state": 0}
        if how == "class_weight":
            estimator = MLPClassifier(class_weight={False: 0, True: 1}, **shared).fit(X, COUNTED)
            return estimator.predict_proba(single), estimator.loss_
        solver, stops = "lbfgs" if how == "lbfgs" else "adam", how == "early_stopping"
        estimator = MLPRegressor(solver=solver, early_stopping=stops, validation_fraction=0.3, **shared)
        for _ in range(2):
            (estimator.partial_fit if how == "partial_fit" else estimator.fit)(X, y, sample_weight=WEIGHTS)
        curves = stops and (estimator.validation_scores_, estimator.validation_loss_curve_)
        return estimator.predict(single), estimator.loss_, curves

    single = X.astype(np.float32)
    np.testing.assert_equal(run(spoilt(single, junk), spoilt(Y, junk)), run(single, Y))


def test_a_row_of_weight_zero_keeps_its_place_in_its_batch(device):
    fitted = regressor(Dense(2), optimizer=SGD(0.1), batch_size=8, shuffle=False, device=device)
    fitted.fit(X, Y, epochs=1, sample_weight=COUNTED)
    stepped = regressor(Dense(2), optimizer=SGD(0.1), device=device)
    for batch in np.arange(48).reshape(6, 8):
        rows = batch[COUNTED[batch]]
        stepped.step(X[rows], Y[rows], sample_weight=np.full(len(rows), len(rows) / 8))
    np.testing.assert_allclose(fitted.model.predict(X), stepped.model.predict(X), atol=1e-5)


def test_batch_norm_survives_batches_in_which_one_row_or_none_counts(device):
    counted = np.arange(48) >= 15
    first, second = (
        by_fit(lambda: normalizing(shuffle=False, device=device), rows, Y, epochs=2, sample_weight=counted)
        for rows in (X, spoilt(X, 1e20, counted))
    )
    assert_same_weights(first, second)
    assert_statistics_are_of(X[counted], first)


def test_balanced_counts_sample_weights(device):
    def make():
        return classifier(Dense(1), classes=2, optimizer=SGD(0.5), batch_size=None, device=device)

    def chance(estimator, rows, _):
        return estimator.predict_proba(rows)[0, 1]

    rows, labels, weights = np.zeros((8, 1)), np.tile([0, 1], 4), np.tile([9, 1], 4)
    arguments = {"epochs": 40, "class_weight": "balanced", "sample_weight": weights}
    found = [train(make, rows, labels, **arguments).predict(rows)[0, 1] for train in (by_fit, by_search, by_ensemble)]
    found.append(fastnn.cross_validate(make(), rows, labels, folds=2, scoring=chance, **arguments).mean)
    estimator = MLPClassifier((), solver="lbfgs", class_weight="balanced", random_state=0)
    found.append(chance(estimator.fit(rows, labels, sample_weight=weights), rows, None))
    assert found == pytest.approx([0.5] * 5, abs=0.01)


# Scalers and targets.

STATISTICS = "statistics|mean|minimum"


@pytest.mark.parametrize("layers", [(Standardize(), Dense(2)), (MinMax(), Dense(2)), (Dense(2), TargetScale())])
def test_a_scaler_is_not_fitted_on_one_row(layers, device):
    trainer = regressor(*layers, device=device)
    for refused in (
        lambda: trainer.fit(X[:1], Y[:1], epochs=1),
        lambda: trainer.fit(X[:2], Y[:2], epochs=1, validation=0.5),
        lambda: trainer.fit(X, Y, epochs=1, sample_weight=np.arange(48) == 3),
        lambda: fastnn.cross_validate(trainer, X, Y, folds=[([0], [1, 2])], epochs=1),
        lambda: fastnn.Ensemble(trainer).fit(X[:1], Y[:1], epochs=1),
    ):
        with pytest.raises(ValueError, match=STATISTICS):
            refused()
    untouched = regressor(*layers, device=device)
    for rows in (slice(None), slice(1)):  # once it is fitted, one row is enough
        assert trainer.fit(X[rows], Y[rows], epochs=1) == untouched.fit(X[rows], Y[rows], epochs=1)


RAMP = np.linspace(0, 1, 48)[:, None], np.linspace(1, 101, 48)


@every_way
@pytest.mark.parametrize("activation", ["relu", "exp", "sigmoid", "tanh"])
def test_an_output_that_cannot_reach_the_scaled_targets_is_refused(train, activation, device):
    for last in ([Dense(1, activation)], [Dense(1), fastnn.Activation(activation)]):
        with pytest.raises(ValueError, match="TargetScale"):
            train(lambda last=last: regressor(*last, TargetScale(), device=device), *RAMP, epochs=1)


def test_given_statistics_decide_whether_a_bounded_output_is_refused(device):
    reaching = regressor(Dense(1, "sigmoid"), TargetScale(0, 110), optimizer=Adam(0.3), device=device)
    reaching.fit(*RAMP, epochs=30)
    assert reaching.evaluate(*RAMP)["r2"] > 0.9
    with pytest.raises(ValueError, match="TargetScale"):
        regressor(Dense(1, "relu"), TargetScale(51, 30), device=device).step(*RAMP)


NAMED = pd.DataFrame(Y, columns=["price", "weight"])
SWAPPED = NAMED[["weight", "price"]]


@pytest.mark.parametrize("first_call", ["fit", "step"])
def test_a_trainer_refuses_target_columns_in_another_order(first_call, device, tmp_path):
    trained = regressor(Dense(2), device=device)
    trained.fit(X, NAMED, epochs=1) if first_call == "fit" else trained.step(X, NAMED)
    trained.save(path := tmp_path / "trainer")
    on_the_model = fastnn.Trainer(fastnn.load(path), "mse", "adam")
    for trainer in (trained, fastnn.Trainer.load(path), pickle.loads(pickle.dumps(trained)), on_the_model):
        for call in (trainer.step, trainer.evaluate, lambda *data, trainer=trainer: trainer.fit(*data, epochs=1)):
            with pytest.raises(ValueError, match="order"):
                call(X, SWAPPED)
        assert_same_weights(trainer.model, fastnn.load(path))
        assert trainer.evaluate(X, NAMED) == trainer.evaluate(X, Y)


def test_validation_targets_and_the_models_of_searches_keep_to_the_order():
    with pytest.raises(ValueError, match="order"):
        regressor(Dense(2)).fit(X, NAMED, epochs=1, validation=(X, SWAPPED))
    with pytest.raises(ValueError, match="order"):
        MLPRegressor(max_iter=1).fit(X, NAMED, X_val=X, y_val=SWAPPED)
    for train in (by_search, by_ensemble):
        model = train(lambda: regressor(Dense(2)), X, NAMED, epochs=1)
        with pytest.raises(ValueError, match="order"):
            fastnn.Trainer(model, "mse", "adam").evaluate(X, SWAPPED)


@pytest.mark.parametrize("method", ["partial_fit", "fit", "score"])
@pytest.mark.parametrize("kind", [MLPRegressor, MLPClassifier])
def test_an_estimator_refuses_target_columns_in_another_order(kind, method):
    named, swapped = ((frame > 0).astype(int) for frame in (NAMED, SWAPPED))
    fitted = kind(max_iter=1, warm_start=True, random_state=0).fit(X, named)
    for estimator in (fitted, pickle.loads(pickle.dumps(fitted))):
        getattr(estimator, method)(X, named)
        with pytest.raises(ValueError, match="order"):
            getattr(estimator, method)(X, swapped)
    fitted.set_params(warm_start=False).fit(X, swapped)
    assert fitted.score(X, swapped) == fitted.score(X, swapped.to_numpy())


@pytest.mark.parametrize("shift", [1, -1])
def test_a_threshold_refuses_targets_that_it_cannot_give(shift, device):
    trainer, good = regressor(Dense(1, "threshold"), loss="half_squared_error", device=device), LABELS % 2
    for _ in range(3):
        trainer.step(X[:4], good[:4])
    for refused in (
        lambda: trainer.step(X[:4], good[:4] + shift),
        lambda: trainer.fit(X, good + shift, epochs=1),
        lambda: trainer.fit(X, good, epochs=1, validation=(X, good + shift)),
        lambda: trainer.evaluate(X, good + shift),
        lambda: fastnn.cross_validate(trainer, X, good + shift, folds=2, epochs=1),
        lambda: fastnn.Ensemble(trainer).fit(X, good + shift, epochs=1),
    ):
        with pytest.raises(ValueError, match=r"y\[|threshold"):
            refused()


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_early_stopping_trains_on_every_class(class_weight):
    """Each row has an input of its own, whose weights depend on the rate only if the row is trained on."""
    shared = {"early_stopping": True, "validation_fraction": 0.3, "max_iter": 1, "alpha": 0}
    for seed in range(20):
        slow, fast = (
            MLPClassifier((), learning_rate_init=rate, class_weight=class_weight, random_state=seed, **shared)
            .fit(np.eye(42), np.repeat([0, 1, 2], [20, 20, 2]))
            .coefs_[0]
            for rate in (0.01, 0.1)
        )
        trained = (slow != fast).any(1)
        assert trained[40:].any(), seed
        assert 28 <= trained.sum() <= 31


@pytest.mark.parametrize("scaler", [Standardize, MinMax])
@pytest.mark.parametrize(("offset", "dtype", "name"), [(1.7e9, "float64", "double"), (0, "float32", "float")])
def test_onnx_takes_float64_only_where_a_column_needs_it(scaler, offset, dtype, name, tmp_path):
    rows = np.column_stack([X, offset + np.linspace(0, 1000, 48)])
    by_fit(lambda: regressor(scaler(), Dense(2)), rows, Y, epochs=1).save(tmp_path / "model")
    (model := fastnn.load(tmp_path / "model")).to_onnx(path := str(tmp_path / "model.onnx"))
    session = onnxruntime.InferenceSession(path)
    assert session.get_inputs()[0].type == f"tensor({name})"
    np.testing.assert_allclose(session.run(None, {"X": rows.astype(dtype)})[0], model.predict(rows), atol=1e-5)
    model.to_onnx(path, input_dtype="float32")
    assert onnxruntime.InferenceSession(path).get_inputs()[0].type == "tensor(float)"


# Answers and messages that help.


@pytest.mark.parametrize(("units", "classes"), [(3, 3), (2, 2), (1, 2)])
def test_the_log_loss_of_a_fold_that_lacks_a_class(units, classes):
    def make():
        return classifier(classes=units) if units > 1 else regressor(Dense(1, "sigmoid"), loss="binary_cross_entropy")

    labels = np.arange(48) % classes
    scored = 36 + np.flatnonzero(labels[36:] != 0)
    (alone := make()).fit(X[:36], labels[:36], epochs=1)
    expected = pytest.approx(-alone.evaluate(X[scored], labels[scored])["loss"], rel=1e-4)
    arguments = {"folds": [(np.arange(36), scored)], "epochs": 1, "scoring": "neg_log_loss"}
    assert fastnn.cross_validate(make(), X, labels, **arguments).mean == expected
    assert fastnn.grid_search(make, {}, X, labels, **arguments).best_score == expected


def test_keras_name_for_uniform_weights_is_answered_with_ours():
    with pytest.raises(ValueError, match=r"(?i)mean\W+random_uniform|^(?!.*he_uniform).*random_uniform"):
        Dense(3, init="uniform")


@pytest.mark.parametrize(
    ("description", "field"),
    [
        (Dense(3), "trainable"),
        (Dropout(0.1), "rate"),
        (BatchNorm(), "momentum"),
        (fastnn.Activation("relu"), "name"),
        (Standardize(), "mean"),
        (MinMax(), "minimum"),
        (SGD(), "momentum"),
        (Adam(), "learning_rate"),
        (fastnn.RMSprop(), "rho"),
    ],
)
def test_assigning_to_a_field_says_what_to_do(description, field):
    with pytest.raises(AttributeError, match=r"dataclasses\.replace"):
        setattr(description, field, 0)


@pytest.mark.skipif("sparse_interface" not in sklearn.get_config(), reason="a setting of later versions")
@pytest.mark.parametrize(("interface", "kind"), [("sparray", "csr_array"), ("spmatrix", "csr_matrix")])
def test_sparse_predictions_follow_scikit_learns_setting(interface, kind):
    with sklearn.config_context(sparse_interface=interface):
        estimator = MLPClassifier(max_iter=1, random_state=0).fit(X, scipy.sparse.csr_array((Y > 0).astype(int)))
        assert type(estimator.predict(X)) is getattr(scipy.sparse, kind)
