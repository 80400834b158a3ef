"""The reference's gradients are the slopes of its losses."""

import numpy as np
import pytest

import fastnn
from cases import ACTIVATIONS, BODIES, LOSSES, examples, last_layer
from fastnn import Dense
from fastnn._training import preparation
from fastnn._training.options import Options
from fastnn.trainer import loss_of

STEP = 1e-6


def assert_matches_finite_differences(layers, loss):
    rng = np.random.default_rng(0)
    model = fastnn.Sequential(layers, seed=0, dtype="float64")
    loss, given = loss_of(fastnn.Trainer(model, loss, "sgd")), examples(9, 5, 3, loss)
    data, network = preparation.examples(model, loss, *given, rng.uniform(0, 2, 9))
    data, _ = preparation.Split(data, None, loss, Options(epochs=1), 0, classes=3).fitted(network)

    def evaluate():
        return network.backend("numpy").open(data).loss_and_gradients(np.arange(9), loss.objective(3), (5, 0))

    for parameter in evaluate()[1]:
        network.arrays[parameter.name] += rng.normal(0, 0.1, parameter.shape)
    checked = 0
    for parameter, gradient in evaluate()[1].items():
        array, direction = network.arrays[parameter.name], rng.normal(size=parameter.shape)
        array += STEP * direction
        above = evaluate()[0]
        array -= 2 * STEP * direction
        below = evaluate()[0]
        array += STEP * direction
        assert (gradient * direction).sum() == pytest.approx((above - below) / (2 * STEP), rel=1e-5, abs=1e-8)
        checked += 1
    assert checked >= 2


# The threshold's gradient is straight-through by design: see the perceptron test.
@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "threshold"], ids=str)
def test_activation(activation):
    assert_matches_finite_differences([Dense(4, activation), Dense(3)], "mse")


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_loss(loss):
    assert_matches_finite_differences([Dense(4, "tanh"), last_layer(loss, 3)], loss)


@pytest.mark.parametrize("body", BODIES)
def test_layers(body):
    assert_matches_finite_differences([*BODIES[body], Dense(3)], "mse")
