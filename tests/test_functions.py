"""Users' own activations and losses."""

import json
import math
import os
import pickle

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from scipy.special import expit

import fastnn
from cases import assert_same_weights, examples, python, regressor
from expressions import random_activation, random_loss
from fastnn import SGD, Activation, Dense, Sequential, Trainer
from fastnn_kernels import arrays

DEVICES = [os.environ["FASTNN_TESTED_DEVICE"], "numpy"]
STEP = 1e-6
quiet = np.errstate(all="ignore")


def gaussian(output, y):
    mean, log_std = output[:, 0], output[:, 1]
    return log_std + 0.5 * ((y[:, 0] - mean) * np.exp(-log_std)) ** 2


@pytest.mark.parametrize("seed", range(12))
def test_a_random_activation_matches_numpy_and_finite_differences(seed, tmp_path):
    function, width = quiet(random_activation(seed)), 1 + 3 * seed
    X, model = examples(11, width, 1, seed=seed)[0], Sequential([Activation(function)], dtype="float64")
    for device in DEVICES:
        np.testing.assert_allclose(model.predict(X, device=device), function(X), 1e-12, 1e-14)
        slopes = np.diagonal(model.input_gradient(X, device=device), axis1=1, axis2=2)
        np.testing.assert_allclose(slopes, (function(X + STEP) - function(X - STEP)) / (2 * STEP), 1e-6, 1e-8)
    model.to_onnx(path := tmp_path / "model.onnx")
    np.testing.assert_allclose(onnxruntime.InferenceSession(path).run(None, {"X": X})[0], function(X), 1e-9, 1e-10)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_loss_matches_numpy_and_finite_differences(seed):
    function, outputs, rows, dtype = (
        quiet(random_loss(seed)),
        3 + 3 * seed,
        3 + 2 * seed,
        ["float64", "float32"][seed > 8],
    )
    rng, tolerance = np.random.default_rng(seed), 1e-6 if dtype == "float64" else 1e-4
    output, y, weights = rng.normal(size=(rows, outputs)), rng.normal(size=(rows, outputs + 1)), rng.uniform(size=rows)

    def by_row(output):
        return function(output, y).reshape(rows, -1).mean(1)

    differences = [by_row(output + step) - by_row(output - step) for step in STEP * np.eye(outputs)]
    for device in DEVICES:
        trainer = regressor(Dense(outputs, bias=False), loss=function, dtype=dtype, device=device)
        trainer.model.set_weights([output])
        assert trainer.evaluate(np.eye(rows), y)["loss"] == pytest.approx(by_row(output).mean(), tolerance)
        (gradient,) = trainer.gradients(np.eye(rows), y, sample_weight=weights)
        np.testing.assert_allclose(gradient * rows, (weights * differences).T / (2 * STEP), tolerance, tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_built_in_expressions_match_their_definitions_far_out(dtype):
    z = np.sinh(np.linspace(-7, 7, 2001)).astype(dtype)
    x, tolerance = z.astype(float), 16 * np.finfo(dtype).eps
    softplus, below = np.logaddexp(x, 0), np.minimum(x, 0)
    definitions = {
        "silu": (x * expit(x), expit(x) * (1 + x * expit(-x))),
        "softplus": (softplus, expit(x)),
        "elu": (np.where(x > 0, x, np.expm1(below)), np.exp(below)),
        "mish": (x * np.tanh(softplus), np.tanh(softplus) + x * expit(x) * (1 - np.tanh(softplus) ** 2)),
        "sin": (np.sin(x), np.cos(x)),
    }
    definitions["selu"] = tuple(1.0507009873554805 * np.where(x > 0, 1, 1.6732632423543772) * definitions["elu"])
    for name, (value, slope) in definitions.items():
        ours = arrays.activation(name, z)
        np.testing.assert_allclose(ours[0], value, tolerance, tolerance, err_msg=name)
        np.testing.assert_allclose(ours[1], slope, 4 * tolerance, 4 * tolerance, err_msg=name)


@pytest.mark.parametrize(("dtype", "exact_to"), [("float32", 1e4), ("float64", 1e7)])
def test_sin_and_cos_keep_their_bound_over_the_whole_range(dtype, exact_to):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    sizes = np.exp(rng.uniform(np.log(info.tiny), np.log(info.max) - 1e-3, 200_000))
    x = np.concatenate([sizes, -sizes, rng.uniform(-exact_to, exact_to, 200_000), np.arange(4000) * np.pi / 2])
    x = x.astype(dtype)
    bound = 2 * float(info.eps) * np.where(abs(x) <= exact_to, 1, abs(x.astype(float)))
    for ours, function in zip(arrays.activation("sin", x), (np.sin, np.cos), strict=True):
        assert (abs(ours - function(x.astype(float))) <= bound).all()
        assert abs(ours).max() <= 1
    assert np.isnan(arrays.activation("sin", np.array([np.nan, np.inf, -np.inf], dtype))).all()


@pytest.mark.parametrize("batch_size", [1, 7, None])
def test_hand_written_forms_train_as_the_built_in_ones_do(batch_size):
    X, y = examples(50, 4, 2)
    pairs = ("tanh", "mse"), (lambda z: np.tanh(z), lambda output, y: (output - y) ** 2)
    built_in, own = (
        regressor(Dense(19, f), Dense(2), fastnn.TargetScale(), loss=loss, dtype="float64", batch_size=batch_size)
        for f, loss in pairs
    )
    histories = [trainer.fit(X, y, epochs=3, validation=0.2) for trainer in (built_in, own)]
    np.testing.assert_allclose(*(list(history.values()) for history in histories), 1e-9)
    assert [own.step(X, y) for _ in range(3)] == pytest.approx([built_in.step(X, y) for _ in range(3)])
    assert own.evaluate(X, y) == pytest.approx(built_in.evaluate(X, y))


def test_a_lambda_is_saved_and_pickled_for_a_process_that_has_never_seen_it(tmp_path):
    X, y = examples(40, 3, 1)
    trainer = regressor(Dense(5, lambda z: z + np.sin(z) ** 2), Dense(2), loss=gaussian)
    trainer.fit(X, y, epochs=2)
    trainer.save(tmp_path / "model")
    estimator = fastnn.MLPRegressor(activation=lambda z: z * np.tanh(z), tol=10, n_iter_no_change=1).fit(X, y[:, 0])
    (tmp_path / "pickle").write_bytes(pickle.dumps((X, y, estimator, estimator.predict(X), trainer.model.predict(X))))
    source = """
        import pickle, sys, fastnn
        X, y, estimator, theirs, ours = pickle.load(open(sys.argv[1] + "/pickle", "rb"))
        assert (estimator.predict(X) == theirs).all() and (fastnn.load(sys.argv[1] + "/model")(X) == ours).all()
        trainer = fastnn.Trainer.load(sys.argv[1] + "/model")
        trainer.fit(X, y, epochs=1)
        trainer.save(sys.argv[1] + "/model")
    """
    python(source, tmp_path)
    trainer.fit(X, y, epochs=1)
    assert_same_weights(trainer.model, fastnn.load(tmp_path / "model"))


def test_a_loss_whose_outputs_are_not_predictions_of_y_is_scored_by_itself():
    X, y = examples(60, 3, 1)
    trainer = regressor(Dense(2), loss=gaussian)
    result = fastnn.cross_validate(trainer, X, y, folds=[(np.arange(40), np.arange(40, 60))], epochs=3)
    trainer.fit(X[:40], y[:40], epochs=3)
    assert (result.metric, trainer.evaluate(X[40:], y[40:])) == ("neg_loss", {"loss": pytest.approx(-result.mean)})
    with pytest.raises(ValueError, match="validation y has 2 columns"):
        trainer.fit(X, y, epochs=1, validation=(X, X[:, :2]))
    with pytest.raises(ValueError, match="TargetScale scales each output"):
        regressor(Dense(2), fastnn.TargetScale(), loss=gaussian).fit(X, y, epochs=1)
    with pytest.raises(ValueError, match=r"does not fit 1 output\(s\)"):
        regressor(Dense(1), loss=gaussian).fit(X, y, epochs=1)


def test_a_loss_on_probabilities_and_labels_classifies():
    def focal(p, y):
        return -y * (1 - p) ** 2 * np.log(p) - (1 - y) * p**2 * np.log1p(-p)

    X = examples(200, 2, 1)[0]
    trainer = regressor(Dense(1, "sigmoid"), loss=focal, optimizer=SGD(1.0))
    trainer.fit(X, X[:, 0] > 0, epochs=20, class_weight="balanced")
    assert trainer.evaluate(X, X[:, 0] > 0)["accuracy"] > 0.95


def _through_a_view(output, y):
    first = (errors := output - y)[:, 0]
    first *= 10
    return errors**2


@pytest.mark.parametrize(
    ("loss", "at", "slopes"),
    [
        (lambda z, y: z ** np.array([2, 3]), [-3, -2], [-3, 6]),
        (lambda z, y: 1 / (1 + np.exp(-z)) + z / (1 + np.exp(-z)), [-100, 100], [0, 0.5]),
        (lambda z, y: np.sqrt(((z - y) ** 2).sum(1)), [0, 0], [0, 0]),
        (lambda z, y: np.maximum(z, 0) - z * y + np.log1p(np.exp(-abs(z))), [0, 0], [0.25, 0.25]),
        (lambda z, y: z * (np.where(z > 0, True, False) + (z > 1)), [2, -1], [0.5, 0]),
    ],
)
def test_gradients_at_the_edges(loss, at, slopes):
    for device in DEVICES:
        trainer = regressor(Dense(2, bias=False), loss=loss, device=device)
        trainer.model.set_weights([[at]])
        np.testing.assert_allclose(trainer.gradients([[1]], [[0, 0]])[0][0], slopes, 1e-6, 1e-30)


def test_losses_that_would_not_mean_what_they_seem_are_refused():
    with pytest.raises(TypeError, match="in place"):
        regressor(loss=_through_a_view)
    X, labels = examples(20, 2, 3, "cross_entropy")
    with pytest.raises(ValueError, match="one-hot"):
        regressor(Dense(3, "softmax"), loss=lambda p, y: -(y * np.log(p)).sum(1)).fit(X, labels, epochs=1)
    regressor(Dense(3, "softmax"), loss=lambda p, y: -np.log(p) * (y == np.arange(3))).fit(X, labels, epochs=1)


def _deep(z):
    for _ in range(70):
        z = np.tanh(z)
    return z


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda z: z if z > 0 else 0, "np.where"),
        (lambda z: max(z, 0), "np.maximum"),
        (lambda z: math.exp(z), "np.exp"),
        (np.arctan, "arctan is not supported"),
        (lambda z: z / z.sum(axis=1), "one element at a time"),
        (lambda z: 1.0, "must return an array"),
        (lambda z: sum(np.sin(k * z) for k in range(200)), "256"),
        (_deep, "at most 64 deep"),
        (fastnn.LeakyReLU, "is a class"),
    ],
)
def test_what_cannot_be_traced_is_refused_at_once(function, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        Dense(3, function)


def test_a_loss_must_give_a_value_for_each_row():
    with pytest.raises(TypeError, match=r"mean\(axis=1\)"):
        Trainer(Sequential([Dense(1)]), lambda output, y: np.mean((output - y) ** 2), "adam")


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (["z", *["tanh 0"] * 256], "1 to 256"),
        (["z", *(f"tanh {index}" for index in range(70))], "64 deep"),
        (["z", "system 0"], "not a step"),
        (["z", "tanh 1"], "not a step"),
        (["output", "tanh 0"], "not an activation"),
    ],
)
def test_a_file_is_held_to_the_limits(steps, cause, tmp_path):
    Sequential([Dense(2, np.tanh)], inputs=1).save(path := tmp_path / "model")
    with safetensors.safe_open(path, "numpy") as file:
        tree = json.loads(file.metadata()["fastnn"])
    tree["layers"][0]["activation"]["steps"] = steps
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, {"fastnn": json.dumps(tree)})
    with pytest.raises(ValueError, match=cause):
        fastnn.load(path)
