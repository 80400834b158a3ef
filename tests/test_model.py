import numpy as np
import pytest

from cases import assert_same_weights, examples, regressor
from fastnn import BatchNorm, Dense, Dropout, MinMax, RandomizedReLU, Sequential, Standardize, TargetScale, Trainer


def test_weights_have_the_order_and_shapes_of_keras():
    model = Sequential([Dense(20), BatchNorm(), Dense(2, bias=False)], inputs=3)
    assert [array.shape for array in model.get_weights()] == [(3, 20), *[(20,)] * 5, (20, 2)]
    rng = np.random.default_rng(0)
    weights = W, b, gain, shift, mean, variance, V = [rng.uniform(size=array.shape) for array in model.get_weights()]
    model.set_weights(weights)
    X = rng.normal(size=(5, 3))
    np.testing.assert_allclose(
        model.predict(X), (gain * (X @ W + b - mean) / np.sqrt(variance + 1e-3) + shift) @ V, rtol=1e-4
    )


def test_weights_carry_fitted_scalers_and_leave_unfitted_ones_alone():
    X, y = examples(20, 3, 1)
    source, copy, fresh = (regressor(MinMax(), Dense(1), TargetScale(), seed=seed) for seed in range(3))
    source.fit(X, y, epochs=1)
    copy.model.set_weights(source.model.get_weights())
    np.testing.assert_array_equal(copy.model.predict(X), source.model.predict(X))
    fresh.model.set_weights(source.model.get_weights()[2:4])
    fresh.fit(X, y, epochs=0)
    assert_same_weights(fresh.model, source.model)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([np.ones((2, 3))], "has 2 arrays, but 1 were given"),
        ([np.ones((2, 3)), np.ones(2)], r"weights\[1\] has shape \(2,\)"),
        ([np.ones((2, 3)), [1, np.nan, 1]], "NaN"),
        ([np.ones((2, 3)), [1, 1e300, 1]], "too large for float32"),
    ],
)
def test_bad_weights_change_nothing(weights, message):
    model = Sequential([Dense(3)], inputs=2)
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        model.set_weights(weights)
    assert_same_weights(model, before)


@pytest.mark.parametrize(
    ("init", "deviation"),
    [
        ("glorot_uniform", 0.0632),
        ("glorot_normal", 0.0632),
        ("he_uniform", 0.1),
        ("he_normal", 0.1),
        ("random_uniform", 0.0289),
    ],
)
def test_initializers(init, deviation):
    weights, bias = Sequential([Dense(300, init=init)], inputs=200, seed=0).get_weights()
    assert weights.std() == pytest.approx(deviation, rel=0.02)
    assert (np.abs(weights).max() < 1.75 * deviation) == init.endswith("uniform")
    assert not bias.any()


def test_a_drawn_seed_repeats_the_model():
    first, other = (Sequential([Dense(4)], inputs=3) for _ in range(2))
    assert_same_weights(first, Sequential([Dense(4)], inputs=3, seed=first.seed))
    assert first.seed != other.seed


def test_a_layer_added_after_training_leaves_the_others_as_they_were():
    X, y = examples(20, 3, 2)
    trainer = regressor(Standardize(), Dense(2))
    trainer.fit(X, y, epochs=3)
    before = trainer.model.predict(X)
    trainer.model.add(Dense(1))
    np.testing.assert_array_equal(trainer.model.predict(X, layer=-2), before)
    assert len(trainer.fit(X, y[:, 0], epochs=2)["loss"]) == 2


def test_scalers_are_fitted_once(device):
    X, y = examples(5000, 9, 1)
    for scaler, expected in ((Standardize(), (X - X.mean(0)) / X.std(0)), (MinMax(), (X - X.min(0)) / np.ptp(X, 0))):
        trainer = regressor(scaler, Dense(1), dtype="float64", device=device, batch_size=None)
        trainer.fit(X, y, epochs=1)
        trainer.fit(X + 9, y, epochs=1)
        np.testing.assert_allclose(trainer.model.predict(X, layer=0, device=device), expected, atol=1e-12)


def test_target_scale_predicts_in_the_users_units(device):
    model = Sequential([Dense(1), TargetScale(mean=1000, std=10)])
    model.set_weights([[[2]], [1]])
    assert [model.predict([[1]], layer=layer, device=device).item() for layer in (0, 1, None)] == [3, 1030, 1030]


def test_dropout_keeps_the_mean_and_is_off_in_prediction(device):
    X = np.ones((20_000, 1))
    trainer = regressor(Dropout(0.2), Dense(1, trainable=False), device=device)
    trainer.model.set_weights([[[1]], [0]])
    assert trainer.step(X, X) == pytest.approx(0.2 / 0.8, rel=0.03)  # the variance of a scaled mask
    assert trainer.step(X, X) != trainer.step(X, X)
    assert trainer.evaluate(X, X)["loss"] == 0


def test_randomized_relu_draws_its_slope_and_predicts_with_the_mean(device):
    X = -np.ones((20_000, 1))
    trainer = regressor(Dense(1, RandomizedReLU(0.25, 0.75), trainable=False), device=device)
    trainer.model.set_weights([[[1]], [0]])
    assert trainer.step(X, X / 2) == pytest.approx(0.5**2 / 12, rel=0.03)
    assert trainer.evaluate(X, X / 2)["loss"] == 0


def test_summary(capsys):
    model = Sequential([Standardize(), Dense(64, "relu", l2=0.1), Dropout(0.1), Dense(26, "softmax")])
    assert "?" in str(model)
    Trainer(model, "cross_entropy", "adam").fit(np.ones((2, 16)), [0, 1], epochs=1)
    model.summary()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2] == "1 Dense(64, 'relu', l2=0.1) 64 1,088"
    assert lines[-1] == "16 inputs, 2,778 parameters, float32"


def test_batch_norm_statistics_that_were_given_survive_the_next_batch():
    trainer = regressor(BatchNorm(), Dense(1))
    trainer.model.set_weights([[1], [0], [50], [4], [[1]], [0]])
    trainer.step([[0], [0]], [0, 0])
    assert trainer.model.get_weights()[2] == pytest.approx(49.5)
