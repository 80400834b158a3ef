"""The reference's gradients are the slopes of its losses."""

import numpy as np
import pytest

import fastnn
from cases import ACTIVATIONS, BODIES, LOSSES, examples, last_layer
from fastnn import Dense, losses, preparation
from fastnn._backends.reference.engine import Draw

STEP = 1e-6


def assert_matches_finite_differences(layers, loss):
    rng = np.random.default_rng(0)
    model = fastnn.Sequential(layers, seed=0, dtype="float64")
    data, network = preparation.examples(model, loss, *examples(9, 5, 3, loss), rng.uniform(0, 2, 9))
    network.set_statistics(preparation.missing_statistics(network, data))
    by_stage = network.layout.views(network.parameters)
    for arrays in by_stage:
        for array in arrays[:2]:
            array += rng.normal(0, 0.1, array.shape)

    def evaluate():
        engine, objective = network.backend("numpy").open(network.scaled(data)), losses.objective(loss, 3)
        return engine.loss_and_gradients(np.arange(9), objective, Draw(5, 0))

    checked = 0
    for arrays, gradients in zip(by_stage, evaluate()[1], strict=True):
        for array, gradient in zip(arrays, gradients, strict=False):
            direction = rng.normal(size=array.shape)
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
