import io
import sys

import matplotlib
import numpy as np
import pytest
from scipy import stats
from sklearn import datasets, metrics

import fastnn
from cases import assert_same_weights, classifier, examples, last_layer, regressor
from fastnn import SGD, Adam, Dense, DivergenceError, Standardize, TargetScale
from fastnn._data.splits import hold_out
from fastnn._training import progress


def one_neuron(rate, device):
    trainer = regressor(
        Dense(1, bias=False), dtype="float64", loss="half_squared_error", optimizer=SGD(rate), device=device
    )
    trainer.model.set_weights([[[1], [1]]])
    return trainer


def test_a_neuron_worked_by_hand(device):
    trainer = one_neuron(0.01, device)
    assert trainer.fit([[3, 4]], [41], epochs=50)["loss"][:2] == pytest.approx([578, 325.125], abs=1e-12)
    assert trainer.model.get_weights()[0].ravel() == pytest.approx([5.079998, 6.439997], abs=1e-6)


def test_divergence_names_the_epoch_and_goes_back_to_the_best_state(device):
    trainer, epochs = one_neuron(lambda step: np.where(step < 3, 0.01, 1), device), []
    with pytest.raises(DivergenceError, match="learning rate") as raised:
        trainer.fit([[3, 4]], [41], epochs=50, callbacks=[epochs.append])
    assert f"epoch {len(epochs) + 1}:" in str(raised.value)
    shorter = one_neuron(0.01, device)
    shorter.fit([[3, 4]], [41], epochs=3)
    assert_same_weights(trainer.model, shorter.model)


def test_the_optimizer_goes_back_too(device):
    X, y = examples(20, 3, 1)
    upset, calm = (regressor(optimizer=Adam(0.1), batch_size=5, device=device) for _ in range(2))
    for trainer in (upset, calm):
        trainer.fit(X, y, epochs=1)
    with pytest.raises(DivergenceError):
        upset.fit(X, y * 1e30, epochs=1)
    upset.optimizer = SGD(1e30)
    with pytest.raises(DivergenceError):
        upset.fit(X, y, epochs=1)
    upset.optimizer = calm.optimizer
    assert upset.fit(X, y, epochs=2) == calm.fit(X, y, epochs=2)


def test_an_overflow_in_the_last_update_is_seen(device):
    trainer = regressor(optimizer=SGD(1e30), device=device)
    with pytest.raises(DivergenceError, match="update overflowed"):
        trainer.step([[1e10]], [0])
    assert np.isfinite(trainer.model.get_weights()[0]).all()


def test_threshold_with_per_sample_descent_is_the_perceptron_rule(device):
    X = np.random.default_rng(0).integers(-4, 5, (40, 3)).astype(float)
    y = X @ [1, -2, 1] >= 1
    trainer = regressor(
        Dense(1, "threshold"), loss="half_squared_error", optimizer=SGD(1), batch_size=1, shuffle=False, device=device
    )
    trainer.model.set_weights([np.zeros((3, 1)), [0]])
    trainer.fit(X, y, epochs=30)
    weights, bias = np.zeros(3), 0
    for x, target in list(zip(X, y, strict=True)) * 30:
        error = int(target) - (x @ weights + bias >= 0)
        weights, bias = weights + error * x, bias + error
    assert [array.ravel().tolist() for array in trainer.model.get_weights()] == [weights.tolist(), [bias]]
    assert trainer.evaluate(X, y)["accuracy"] == 1


@pytest.mark.parametrize("batch_size", [1, 4, None])
def test_a_weight_of_two_doubles_a_rows_pull(batch_size, device):
    X, y = examples(12, 3, 1)
    weighted, faster = (
        regressor(optimizer=SGD(rate), batch_size=batch_size, device=device) for rate in (1 / 64, 1 / 32)
    )
    weighted.fit(X, y, epochs=2, sample_weight=np.full(12, 2))
    faster.fit(X, y, epochs=2)
    assert_same_weights(weighted.model, faster.model)


@pytest.mark.parametrize(("class_weight", "by_class"), [({2: 3}, [1, 1, 3]), ("balanced", [12 / 15, 12 / 13, 12 / 8])])
@pytest.mark.parametrize("one_hot", [False, True])
def test_class_weights_multiply_sample_weights(class_weight, by_class, one_hot):
    X, y, weights = examples(9, 2, 3)[0], np.repeat([0, 1, 2], [6, 2, 1]), np.arange(9.0)
    targets = np.eye(3)[y] if one_hot else y
    ours = classifier().fit(X, targets, epochs=2, class_weight=class_weight, sample_weight=weights)
    assert ours == classifier().fit(X, targets, epochs=2, sample_weight=weights * np.take(by_class, y))


def test_steps_equal_an_unshuffled_epoch(device):
    X, y = examples(30, 4, 3, "cross_entropy")
    stepped, fitted = (
        classifier(Dense(8), fastnn.Dropout(0.5), batch_size=10, shuffle=False, device=device) for _ in range(2)
    )
    losses = [stepped.step(X[at : at + 10], y[at : at + 10]) for at in (0, 10, 20)]
    assert fitted.fit(X, y, epochs=1)["loss"] == pytest.approx([np.mean(losses)])
    assert_same_weights(stepped.model, fitted.model)


def test_step_refuses_an_unfitted_scaler_and_takes_a_given_one():
    with pytest.raises(ValueError, match="Standardize is not fitted"):
        regressor(Standardize(), Dense(1)).step([[1.0]], [1.0])
    assert regressor(Standardize(mean=3, std=2), Dense(1)).step([[3.0]], [2.0]) == 4


def test_weight_decay_spares_biases_and_frozen_layers(device):
    trainer = regressor(Dense(1, trainable=False), Dense(1), optimizer=SGD(0.5, weight_decay=0.5), device=device)
    trainer.model.set_weights([[[2]], [1], [[2]], [1]])
    trainer.step([[1]], [7])
    assert [array.item() for array in trainer.model.get_weights()] == [2, 1, 1.5, 1]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (fastnn.StepDecay(1, 2, 0.5), [1, 1, 0.5, 0.5, 0.25]),
        (fastnn.ExponentialDecay(1, 2, 0.25), [1, 0.5, 0.25, 0.125, 0.0625]),
        (fastnn.CosineDecay(1, 2, 0.5), [1, 0.75, 0.5, 0.5, 0.5]),
        (fastnn.WarmUp(1, 4), [0.25, 0.5, 0.75, 1, 1]),
        (fastnn.WarmUp(fastnn.StepDecay(1, 1, 0.5), 2), [0.5, 1, 1, 0.5, 0.25]),
        (lambda step: 1 / (1 + step), [1, 1 / 2, 1 / 3, 1 / 4, 1 / 5]),
    ],
)
def test_schedules_count_steps(schedule, rates):
    trainer, biases = regressor(loss="mae", optimizer=SGD(schedule), dtype="float64"), [0]
    for _ in rates:
        trainer.step([[0]], [100])
        biases.append(trainer.model.get_weights()[1].item())
    assert np.diff(biases) == pytest.approx(rates)


def test_patience_stops_and_restores_the_best_epoch(device):
    X, y = examples(60, 10, 1)
    trainer = regressor(Dense(50, "relu"), Dense(1), optimizer=Adam(0.01), device=device)
    history = trainer.fit(X[:40], y[:40], epochs=500, validation=(X[40:], y[40:]), patience=3)
    assert history.best_epoch == np.argmin(history["val_loss"]) + 1 == len(history["loss"]) - 3
    assert trainer.evaluate(X[40:], y[40:])["loss"] == pytest.approx(min(history["val_loss"]))


def test_without_validation_patience_keeps_the_weights_that_score_best():
    X, y = examples(30, 2, 1)
    trainer, scores = regressor(optimizer=SGD(lambda step: 0.3 + (step > 1)), batch_size=None), []
    trainer.fit(X, y, epochs=9, patience=3, callbacks=[lambda _: scores.append(trainer.evaluate(X, y)["loss"])])
    assert trainer.evaluate(X, y)["loss"] == min(scores) < scores[-1]


@pytest.mark.parametrize(("rows_a_class", "fraction", "held"), [(14, 0.1, 140), (2, 0.05, 10), (3, 0.9, 200)])
def test_a_stratified_split_keeps_its_fraction(rows_a_class, fraction, held):
    labels = np.repeat(np.arange(100), rows_a_class)
    kept, held_out = hold_out(len(labels), fraction, labels, np.random.default_rng(0))
    assert (len(held_out), len(set(labels[kept]))) == (held, 100)


def test_a_layer_added_during_a_fit_is_refused():
    with pytest.raises(ValueError, match="layers were changed during its fit"):
        regressor().fit(*examples(8, 2, 1), epochs=2, callbacks=[lambda epoch: epoch.trainer.model.add(Dense(1))])


def test_the_best_epoch_is_restored_when_a_callback_raises():
    X, y = examples(30, 2, 1)
    trainer, seen = regressor(optimizer=SGD(0.1)), []

    def watch(epoch):
        seen.append((epoch.val_loss, epoch.trainer.model.get_weights()))
        if epoch.number == 5:
            raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        trainer.fit(X, y + 5, epochs=9, validation=(X, y - 5), patience=9, callbacks=[watch])
    assert_same_weights(trainer.model, seen[0][1])


def test_a_callback_can_change_the_optimizer_and_stop():
    def freeze_then_stop(epoch):
        epoch.trainer.optimizer = Adam(0)
        if epoch.number == 3:
            epoch.stop()

    losses = regressor().fit(*examples(8, 2, 1), epochs=9, callbacks=[freeze_then_stop])["loss"]
    assert len(losses) == 3
    assert losses[0] > losses[1] == losses[2]


def test_held_out_rows_reach_neither_the_weights_nor_the_scalers():
    X, y = examples(40, 2, 1)

    def fitted(X, y):
        trainer = regressor(Standardize(), Dense(1), TargetScale())
        trainer.fit(X, y, epochs=1, validation=0.25)
        return np.concatenate([array.ravel() for array in trainer.model.get_weights()])

    nudges = np.eye(40)[:, :, None]
    assert sum(np.array_equal(fitted(X + nudge, y + nudge), fitted(X, y)) for nudge in nudges) == 10


@pytest.mark.parametrize(
    ("loss", "outputs"), [("cross_entropy", 4), ("binary_cross_entropy", 1), ("poisson", 2), ("mse", 2)]
)
def test_evaluate_agrees_with_scikit_learn(loss, outputs, device):
    X, y = examples(50, 3, outputs, loss)
    trainer = regressor(last_layer(loss, outputs), loss=loss, dtype="float64", device=device)
    figures, predicted = trainer.evaluate(X, y), trainer.model.predict(X)
    if loss == "mse":
        expected = {"loss": metrics.mean_squared_error(y, predicted), "r2": metrics.r2_score(y, predicted)}
    elif loss == "poisson":
        likelihood = stats.poisson.logpmf(y, predicted).sum(1).mean()
        expected = {
            "loss": np.mean(predicted - y * np.log(predicted)),
            "r2": metrics.r2_score(y, predicted),
            "log_likelihood": likelihood,
        }
    else:
        chosen, log_loss = (predicted.argmax(1) if outputs > 1 else predicted > 0.5, metrics.log_loss(y, predicted))
        expected = {"loss": log_loss, "accuracy": metrics.accuracy_score(y, chosen), "log_likelihood": -log_loss}
    assert figures == pytest.approx(expected)


def test_it_learns_digits():
    X, y = datasets.load_digits(return_X_y=True)
    trainer = classifier(Standardize(), Dense(64, "relu"), classes=10)
    trainer.fit(X[::2], y[::2], epochs=40)
    assert trainer.evaluate(X[1::2], y[1::2])["accuracy"] > 0.94


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "long", "wanted", "shown"),
    [
        (Terminal, True, None, True),
        (Terminal, False, None, False),
        (Terminal, True, False, False),
        (io.StringIO, True, None, False),
        (io.StringIO, False, True, True),
    ],
)
def test_when_progress_shows(stream, long, wanted, shown, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0 if long else 1e6)
    regressor().fit(*examples(8, 2, 1), epochs=3, progress=wanted)
    assert ("3.0/3 epochs" in sys.stderr.getvalue()) == shown


def test_the_history_plots_both_curves():
    matplotlib.use("agg")
    history = regressor().fit(*examples(20, 2, 1), epochs=4, validation=0.2)
    assert [list(line.get_ydata()) for line in history.plot().lines] == list(history.values())
