"""The kernels on plain arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fastnn_kernels as kernels
from fastnn._backends.reference import functions, randomness
from fastnn_kernels.cpu.shuffle import permutation

dtypes = st.sampled_from([np.float32, np.float64])
sizes = st.integers(1, 40) | st.integers(1, 600) | st.sampled_from([16, 64, 256])


def assert_close(ours, exact, dtype, scale=1.0):
    assert ours.dtype == dtype
    np.testing.assert_allclose(ours, exact, rtol=50 * np.finfo(dtype).eps, atol=50 * np.finfo(dtype).eps * scale)


def normal(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


@given(sizes, sizes, sizes, dtypes, st.booleans(), st.booleans(), st.sampled_from("CF"))
def test_matmul(rows, inputs, units, dtype, biased, relu, order):
    x, weights, bias = normal(dtype, (rows, inputs), (inputs, units), units)
    exact = x.astype(float) @ weights + biased * bias
    ours = kernels.matmul(
        np.asarray(x, order=order), np.asarray(weights, order=order), bias if biased else None, relu=relu
    )
    assert_close(ours, np.maximum(exact, 0) if relu else exact, dtype, inputs**0.5)


def test_matmul_on_every_edge_of_the_tiles():
    x, weights = normal(np.float32, (14, 5), (5, 150))
    whole = kernels.matmul(x, weights)
    assert_close(whole, x.astype(float) @ weights, np.float32)
    for rows in range(1, 15):
        for units in range(1, 151, 3):
            np.testing.assert_array_equal(kernels.matmul(x[:rows], weights[:, :units]), whole[:rows, :units])


@pytest.mark.parametrize("name", ["identity", "threshold", "sigmoid", "tanh", "relu", "leaky_relu", "gelu", "exp"])
@given(rows=st.integers(1, 5), columns=sizes, dtype=dtypes)
def test_activation(name, rows, columns, dtype):
    settings = {"slope": 0.25} if name == "leaky_relu" else {}
    (z,) = normal(dtype, (rows, columns))
    exact = functions.ACTIVATIONS[name](z.astype(float), None, *settings.values())
    for ours, reference in zip(kernels.activation(name, z, **settings), exact, strict=True):
        assert_close(ours, np.broadcast_to(reference, z.shape), dtype)


@pytest.mark.parametrize("name", functions.LOSSES)
@given(rows=st.integers(1, 40), columns=st.integers(1, 70), dtype=dtypes)
def test_loss_and_gradient(name, rows, columns, dtype):
    settings = {"q": 0.25} if name == "quantile" else {}
    (outputs,) = normal(dtype, (rows, columns))
    targets = np.random.default_rng(1).dirichlet(np.ones(columns), rows).astype(dtype)
    losses, slopes = functions.LOSSES[name](outputs.astype(float), targets.astype(float), *settings.values())
    loss, gradient = kernels.loss_and_gradient(name, outputs, targets, **settings)
    assert loss == pytest.approx(losses.sum() / rows, rel=100 * float(np.finfo(dtype).eps))
    assert_close(gradient, slopes / rows, dtype)


@pytest.mark.parametrize("name", ["cross_entropy", "binary_cross_entropy"])
def test_a_confident_mistake_has_an_exact_loss(name):
    loss, gradient = kernels.loss_and_gradient(name, np.float32([[5000, -5000]]), np.float32([[0, 1]]))
    assert (loss, gradient.tolist()) == (10_000, [[1, -1]])


@given(sizes, sizes, dtypes, st.sampled_from([np.s_[:], np.s_[::-1], np.s_[:, ::2]]))
def test_sgd_update_changes_only_the_view_it_is_given(rows, columns, dtype, part):
    weights, gradient = normal(dtype, (rows, columns), (rows, columns))
    exact = weights.astype(float)
    exact[part] -= 0.25 * gradient[part]
    kernels.sgd_update(weights[part], gradient[part], 0.25)
    assert_close(weights, exact, dtype)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.matmul(np.ones((2, 3)), np.ones((4, 2))), "cannot multiply"),
        (lambda: kernels.matmul(np.ones((2, 3)), np.ones((3, 2)), np.ones(3)), "bias has shape"),
        (lambda: kernels.matmul(np.ones((0, 3)), np.ones((3, 2))), "x is empty"),
        (lambda: kernels.activation("relu", [1j]), "real numbers"),
        (lambda: kernels.activation("dropout", [1.0]), "unknown name"),
        (lambda: kernels.activation("leaky_relu", [1.0]), "takes the settings"),
        (lambda: kernels.loss_and_gradient("mse", np.ones((2, 1)), np.ones(2)), "one shape"),
        (lambda: kernels.sgd_update(np.ones(2), np.ones(2), None), "real number"),
        (lambda: kernels.sgd_update(np.ones(2), np.ones(3), 0.1), "gradient has shape"),
        (lambda: kernels.sgd_update(np.broadcast_to(1.0, 2), np.ones(2), 0.1), "writeable"),
    ],
)
def test_bad_arrays_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@given(st.integers(1, 70) | st.integers(1, 50_000), st.integers(0, 2**32 - 1))
def test_an_epoch_visits_each_row_once_in_the_reference_order(rows, key):
    order = permutation(rows, key)
    np.testing.assert_array_equal(np.sort(order), np.arange(rows))
    np.testing.assert_array_equal(order, randomness.permutation(rows, key))


@pytest.mark.parametrize("rows", [5, 64, 100])
def test_shuffles_favour_no_place_and_no_neighbour(rows):
    orders = np.array([permutation(rows, key) for key in range(4000)])
    places = np.bincount((orders * rows + np.arange(rows)).ravel())
    neighbours = np.bincount((orders[:, 1:] * rows + orders[:, :-1]).ravel())
    for counts in (places, neighbours[neighbours > 0]):
        assert stats.chisquare(counts).pvalue > 1e-4
