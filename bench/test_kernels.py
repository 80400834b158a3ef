"""Each kernel on plain arrays, checks included, beside the NumPy reference. One thread each, unless it says so."""

import numba
import numpy as np
import pytest
import threadpoolctl

import fastnn_kernels as kernels
from fastnn._backends.reference.functions import ACTIVATIONS, LOSSES
from rivals import Local

PRODUCTS = (
    "1x11x3 1x30x100 1x784x128 1x2050x1999 7x33x19 32x65x1 200x30x100 333x77x5 129x785x127 5000x13x37 513x1025x1023"
)
SHAPES = [(1, 10), (33, 7), (1021, 101), (4099, 513)]


@pytest.fixture
def against_numpy(race):
    def run(ours, reference, size, flops=None):
        calls = int(np.clip(3e5 // size, 1, 300))  # at a go, since a clock costs a tenth of a small one

        def repeated(call):
            return lambda: any(call() is NotImplemented for _ in range(calls))

        with threadpoolctl.threadpool_limits(1):
            rivals = [Local("NumPy", repeated(reference))]
            race(repeated(ours), rivals, flops=flops, cores=1, calls=calls, group="arrays", turns=2)

    return run


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize(
    ("shape", "orders"),
    [(shape, "CC") for shape in PRODUCTS.split()]
    + [(shape, orders) for shape in ("1x30x100", "333x77x5", "129x785x127") for orders in ("FC", "CF")],
)
def test_matmul(shape, orders, against_numpy):
    rows, inputs, units = map(int, shape.split("x"))
    x, weights, bias = map(np.asarray, normal((rows, inputs), (inputs, units), units), [None] * 3, orders + "C")
    ours, reference = (lambda: kernels.matmul(x, weights, bias, relu=True), lambda: np.maximum(x @ weights + bias, 0))
    np.testing.assert_allclose(ours(), reference(), atol=1e-3)
    against_numpy(ours, reference, rows * weights.size // 16, 2 * rows * weights.size)


@pytest.mark.parametrize("shape", ["1x11x3", "7x33x19", "129x785x127"])
def test_a_bare_product(shape, against_numpy):
    rows, inputs, units = map(int, shape.split("x"))
    x, weights = normal((rows, inputs), (inputs, units))
    np.testing.assert_allclose(kernels.matmul(x, weights), x @ weights, atol=1e-3)
    against_numpy(lambda: kernels.matmul(x, weights), lambda: x @ weights, rows * weights.size // 16)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", ["relu", "tanh", "gelu", "exp"])
def test_activation(name, shape, against_numpy):
    (z,), formula = normal(shape), ACTIVATIONS[name]
    ours, reference = lambda: kernels.activation(name, z), lambda: formula(z, None)
    np.testing.assert_allclose(ours(), reference(), rtol=1e-5, atol=1e-5)
    against_numpy(ours, reference, z.size)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", ["mse", "poisson", "cross_entropy"])
def test_loss(name, shape, against_numpy):
    (outputs,) = normal(shape)
    targets = np.eye(shape[1], dtype=np.float32)[outputs.argmin(1)]

    def reference():
        losses, slopes = LOSSES[name](outputs, targets)
        return losses.sum() / len(outputs), slopes / len(outputs)

    for ours, expected in zip(kernels.loss_and_gradient(name, outputs, targets), reference(), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-7)
    against_numpy(lambda: kernels.loss_and_gradient(name, outputs, targets), reference, outputs.size)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sgd_update(shape, against_numpy):
    weights, gradient = normal(shape, shape)
    expected = weights - np.float32(0.01) * gradient
    kernels.sgd_update(weights, gradient, 0.01)
    np.testing.assert_allclose(weights, expected, atol=1e-6)
    ours, reference = (
        lambda: kernels.sgd_update(weights, gradient, 0.01),
        lambda: np.subtract(weights, 0.01 * gradient, weights),
    )
    against_numpy(ours, reference, weights.size)


def test_on_threads(race):
    """Beside NumPy with its threads too."""
    x, weights = normal((1025, 1023), (1023, 1027))
    race(lambda: kernels.matmul(x, weights), [Local("NumPy", lambda: x @ weights)], flops=2 * len(x) * weights.size)


def test_from_njit(race):
    """A small layer, beside the same in Numba's NumPy."""
    x, weights, bias = normal((3, 30), (30, 21), 21)

    def repeated(layer):
        layer = numba.njit(layer)
        return numba.njit(lambda x, weights, bias: sum([layer(x, weights, bias)[0, 0] for _ in range(1000)]))

    ours = repeated(lambda x, weights, bias: kernels.matmul(x, weights, bias, relu=True))
    theirs = repeated(lambda x, weights, bias: np.maximum(x @ weights + bias, 0))
    assert ours(x, weights, bias) == pytest.approx(theirs(x, weights, bias), rel=1e-4)
    race(lambda: ours(x, weights, bias), [Local("Numba", lambda: theirs(x, weights, bias))], calls=1000, cores=1)
