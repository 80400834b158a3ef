"""Kinds of fault that users of other libraries have met."""

import copy
import gc
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numba.core import event
from sklearn.datasets import load_iris

import fastnn
from cases import assert_same_weights, classifier, examples, regressor
from fastnn import SGD, Adam, BatchNorm, Dense, Dropout, MinMax, Standardize
from fastnn._data.splits import hold_out

reloads = pytest.mark.parametrize("reload", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])


def busy_trainer(device="cpu"):
    layers = [Standardize(), Dense(9), BatchNorm(), Dropout(0.2)]
    return classifier(*layers, optimizer=Adam(fastnn.CosineDecay(0.01, 15)), batch_size=10, device=device)


@reloads
def test_a_reloaded_model_goes_on_learning(reload, device):
    trainer = regressor(optimizer=SGD(0.05), device=device)
    trainer.fit([[2]], [4], epochs=200)
    model = reload(trainer.model)
    fastnn.Trainer(model, "mse", SGD(0.05), device=device).fit([[2]], [1], epochs=200)
    assert [model.predict([[2]]).item(), trainer.model.predict([[2]]).item()] == pytest.approx([1, 4], abs=1e-3)


@reloads
def test_training_in_instalments_equals_one_run(reload, device):
    X, y = examples(60, 4, 3, "cross_entropy")
    whole, parts, losses = busy_trainer(device), busy_trainer(device), []
    for _ in range(3):
        parts = reload(parts)
        losses += parts.fit(X, y, epochs=1, validation=0.2)["val_loss"]
    assert whole.fit(X, y, epochs=3, validation=0.2)["val_loss"] == losses
    assert_same_weights(whole.model, parts.model)


def test_the_best_weights_are_kept_when_the_epochs_run_out(device):
    X = examples(40, 1, 1)[0]
    patient, brief = (regressor(optimizer=SGD(0.05), device=device) for _ in range(2))
    patient.fit(X, 9 * X, epochs=10, validation=(X, -9 * X), patience=100)
    brief.fit(X, 9 * X, epochs=1)
    assert_same_weights(patient.model, brief.model)


def test_reused_layers_optimizers_and_callbacks_remember_nothing():
    X, y = examples(30, 4, 3, "cross_entropy")
    layers, optimizer = [Standardize(), Dense(5), BatchNorm()], Adam(fastnn.StepDecay(0.1, 2, 0.5))
    callbacks = [lambda epoch: epoch.number == 3 and epoch.stop()]
    runs = [
        classifier(*layers, optimizer=optimizer).fit(data, y, epochs=5, callbacks=callbacks) for data in (X, 9 - X, X)
    ]
    assert runs[0] == runs[2] != runs[1]


def test_batch_norm_with_a_last_batch_of_one_row(device):
    X, y = examples(33, 4, 3, "cross_entropy")
    joined, whole = (classifier(BatchNorm(), batch_size=size, shuffle=False, device=device) for size in (32, 33))
    assert joined.fit(X, y, epochs=2) == whole.fit(X, y, epochs=2)
    for refused in (lambda: classifier(BatchNorm(), batch_size=1), lambda: joined.step(X[:1], y[:1])):
        with pytest.raises(ValueError, match="one row has no variance"):
            refused()


def test_batch_norm_statistics_do_not_lag(device):
    X = examples(64, 3, 1)[0]
    trainer = regressor(BatchNorm(), Dense(1), optimizer=SGD(0.02), batch_size=8, device=device)
    loss = trainer.fit(X + 100, X.sum(1), epochs=5)["loss"][-1]
    assert trainer.evaluate(X + 100, X.sum(1))["loss"] < loss + 0.1
    assert trainer.model.get_weights()[2] == pytest.approx(X.mean(0) + 100, abs=0.05)


@pytest.mark.parametrize("layers", [lambda: [Dense(1, "softmax")], lambda: [Dense(1), fastnn.Activation("softmax")]])
def test_softmax_over_one_unit_suggests_sigmoid(layers):
    with pytest.raises(ValueError, match="sigmoid"):
        fastnn.Sequential(layers()).predict([[1]])


def test_a_vector_of_targets_is_a_column(device):
    X = examples(20, 1, 1)[0]
    assert regressor(device=device).fit(X, 2 * X, epochs=3) == regressor(device=device).fit(X, 2 * X[:, 0], epochs=3)


def test_validation_on_sorted_labels_has_every_class_on_both_sides():
    y = load_iris().target
    kept, held = hold_out(len(y), 1 / 3, y, np.random.default_rng(0))
    assert [sorted(np.bincount(y[side])) for side in (kept, held)] == [[33, 33, 34], [16, 17, 17]]
    assert not set(kept) & set(held)


@pytest.mark.parametrize("scaler", [Standardize(), MinMax()])
@pytest.mark.parametrize("constant", [0.5, 0.1, 0.3])
def test_a_constant_column_is_scaled_to_zero(scaler, constant, device):
    X, y = examples(30, 2, 1)
    X[:, 1] = constant
    X[::2, 1] = constant + 0.1 - 0.1
    trainer = regressor(scaler, Dense(1), device=device)
    assert np.isfinite(trainer.fit(X, y, epochs=2)["loss"]).all()
    assert trainer.model.predict([[0, constant], [0, constant + 1]], layer=0)[:, 1] == pytest.approx([0, 1], abs=1e-7)


def test_a_column_with_a_large_offset_is_still_learned(device):
    y = np.linspace(0, 1000, 200)
    trainer = regressor(Standardize(), Dense(1), fastnn.TargetScale(), optimizer=SGD(0.1), device=device)
    trainer.fit(1.7e9 + y[:, None], 1.7e9 + y, epochs=20)
    assert trainer.evaluate(1.7e9 + y[:, None], 1.7e9 + y)["r2"] > 0.99999


@reloads
def test_columns_in_another_order_are_named(reload):
    X, y = examples(9, 3, 1)
    frame, trainer = pd.DataFrame(X, columns=["age", "height", "weight"]), regressor()
    trainer.fit(frame, y, epochs=1)
    swapped, trainer = frame[["age", "weight", "height"]], reload(trainer)
    for call in (
        lambda: trainer.model.predict(swapped),
        lambda: trainer.evaluate(swapped, y),
        lambda: trainer.step(swapped, y),
        lambda: regressor().fit(frame, y, epochs=1, validation=(swapped, y)),
    ):
        with pytest.raises(ValueError, match="'weight' where 'height' was"):
            call()
    with pytest.raises(ValueError, match="missing 'age'; new 'years'"):
        trainer.model.predict(frame.rename(columns={"age": "years"}))
    np.testing.assert_array_equal(trainer.model.predict(X), trainer.model.predict(frame))


def test_moments_never_turn_subnormal_and_the_callers_float_mode_stays():
    X, y = examples(300, 2, 1)
    trainer = regressor(batch_size=1)
    trainer.fit(X, y, epochs=1)
    trainer.fit(X * [1, 0], y, epochs=10)
    means = trainer.__getstate__()["optimizer_state"]["moments"][0]["0.weights"]
    assert means[0] != 0 == means[1]
    assert np.finfo(np.float32).tiny / np.float32(4) > 0


def test_many_models_use_no_more_memory_and_compile_nothing():
    X, y = examples(12, 4, 3, "cross_entropy")

    def fit_models(widths):
        for width in widths:
            classifier(Dense(1 + width % 50, "tanh"), BatchNorm(), Dropout(0.1)).fit(X, y, epochs=1)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = fit_models(range(50))
        with event.install_recorder("numba:compile") as compiled:
            after = fit_models(range(500))
    finally:
        tracemalloc.stop()
    assert after - before < 200_000
    assert not compiled.buffer


def test_divergence_is_not_blamed_on_the_input(device):
    X, y = examples(200, 5, 1)
    trainer = regressor(Dense(20), Dense(1), optimizer=SGD(1), device=device)
    with pytest.raises(fastnn.DivergenceError, match=r"diverged in epoch [12]:"):
        trainer.fit(X, y, epochs=1000)
