"""Each kernel on plain arrays, checks and copies included, beside the NumPy reference. One thread each."""

import numpy as np
import pytest
import threadpoolctl

import fastnn_kernels as kernels
from fastnn._backends.reference.functions import ACTIVATIONS, LOSSES
from rivals import Local


@pytest.fixture
def against_numpy(race):
    def run(ours, reference, flops=None):
        with threadpoolctl.threadpool_limits(1):
            race(ours, [Local("reference", reference)], flops=flops, cores=1)

    return run


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("shape", ["1x784x128", "200x30x100", "128x784x128", "512x1024x1024"])
def test_matmul(shape, against_numpy):
    rows, inputs, units = map(int, shape.split("x"))
    x, weights, bias = normal((rows, inputs), (inputs, units), units)
    ours, reference = (lambda: kernels.matmul(x, weights, bias, relu=True), lambda: np.maximum(x @ weights + bias, 0))
    np.testing.assert_allclose(ours(), reference(), atol=1e-3)
    against_numpy(ours, reference, 2 * rows * inputs * units)


@pytest.mark.parametrize("name", ["relu", "sigmoid", "tanh", "gelu", "exp"])
def test_activation(name, against_numpy):
    (z,) = normal((1024, 256))
    ours, reference = lambda: kernels.activation(name, z), lambda: ACTIVATIONS[name](z, None)
    np.testing.assert_allclose(ours(), reference(), rtol=1e-5, atol=1e-5)
    against_numpy(ours, reference)


@pytest.mark.parametrize("name", ["mse", "huber", "poisson", "binary_cross_entropy", "cross_entropy"])
def test_loss(name, against_numpy):
    (outputs,) = normal((8192, 26))
    targets = np.eye(26, dtype=np.float32)[outputs.argmin(1)]

    def reference():
        losses, slopes = LOSSES[name](outputs, targets)
        return losses.sum() / len(outputs), slopes / len(outputs)

    for ours, expected in zip(kernels.loss_and_gradient(name, outputs, targets), reference(), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-9)
    against_numpy(lambda: kernels.loss_and_gradient(name, outputs, targets), reference)


def test_sgd_update(against_numpy):
    weights, gradient = normal((1024, 256), (1024, 256))
    expected = weights - np.float32(0.01) * gradient
    kernels.sgd_update(weights, gradient, 0.01)
    np.testing.assert_allclose(weights, expected, atol=1e-6)
    against_numpy(
        lambda: kernels.sgd_update(weights, gradient, 0.01), lambda: np.subtract(weights, 0.01 * gradient, weights)
    )
