"""The kernels on plain arrays."""

import hypothesis
import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fastnn_kernels as kernels
from fastnn._backends.reference import functions, randomness
from fastnn_kernels.cpu.shuffle import permutation
from guards import guarded_copy

dtypes = st.sampled_from([np.float32, np.float64])
sizes = st.integers(1, 40) | st.integers(1, 600) | st.sampled_from([16, 64, 256])
LAYOUTS = {
    "by rows": lambda array: guarded_copy(array),
    "by columns": lambda array: guarded_copy(array.T).T,
    "rows reversed": lambda array: guarded_copy(array[::-1])[::-1],
    "inside a larger": lambda array: np.pad(array, 3, constant_values=np.nan)[3:-3, 3:-3],
    "every other": lambda array: array.repeat(2, 1)[:, ::2],
    "a field of records": lambda array: np.array(
        [(row, 0) for row in array], [("x", array.dtype, array.shape[1:]), ("id", "i2")]
    )["x"],
    "mostly zeros": lambda array: guarded_copy(np.multiply(array, array > 1.5, array)),
}
layouts = st.sampled_from(list(LAYOUTS))


def assert_close(ours, exact, dtype, scale=1.0):
    assert ours.dtype == dtype
    np.testing.assert_allclose(ours, exact, rtol=50 * np.finfo(dtype).eps, atol=50 * np.finfo(dtype).eps * scale)


def normal(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


@given(sizes, sizes, sizes, dtypes, st.booleans(), st.booleans(), layouts, layouts)
@hypothesis.settings(max_examples=300)
def test_matmul(rows, inputs, units, dtype, biased, relu, first, second):
    x, weights, bias = normal(dtype, (rows, inputs), (inputs, units), units)
    x, weights = LAYOUTS[first](x), LAYOUTS[second](weights)
    exact = x.astype(float) @ weights + biased * bias
    ours = kernels.matmul(x, weights, guarded_copy(bias) if biased else None, relu=relu)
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
    for ours, reference in zip(kernels.activation(name, guarded_copy(z), **settings), exact, strict=True):
        assert_close(ours, np.broadcast_to(reference, z.shape), dtype)


@pytest.mark.parametrize("name", functions.LOSSES)
@given(rows=st.integers(1, 40), columns=st.integers(1, 70), dtype=dtypes)
def test_loss_and_gradient(name, rows, columns, dtype):
    settings = {"q": 0.25} if name == "quantile" else {}
    (outputs,) = normal(dtype, (rows, columns))
    targets = np.random.default_rng(1).dirichlet(np.ones(columns), rows).astype(dtype)
    losses, slopes = functions.LOSSES[name](outputs.astype(float), targets.astype(float), *settings.values())
    loss, gradient = kernels.loss_and_gradient(
        name, *map(guarded_copy, (outputs, targets)), **settings, out=guarded_copy(outputs)
    )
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


@given(sizes, st.integers(32, 600), st.integers(17, 200), dtypes, st.sampled_from("CF"))
def test_skipping_zeros_changes_no_bit(rows, inputs, units, dtype, order):
    x, weights = normal(dtype, (rows + 16, inputs), (inputs, units))
    sparse = np.asarray(x * (x > 1.7), order=order)
    # Each row of it lies among so many full ones that nothing is skipped.
    crowded = np.asarray(x.repeat(40, 0), order=order)
    crowded[7::40] = sparse
    np.testing.assert_array_equal(kernels.matmul(sparse, weights), kernels.matmul(crowded, weights)[7::40])


def test_out_may_have_any_strides_or_be_an_input():
    x, weights = normal(np.float32, (20, 20), (20, 20))
    for call in (
        lambda x, out: kernels.matmul(x, weights, out=out),
        lambda x, out: kernels.activation("tanh", x, out=(out, np.empty_like(x)))[0],
        lambda x, out: kernels.activation("tanh", x, out=(np.empty_like(x), out))[1],
        lambda x, out: kernels.loss_and_gradient("cross_entropy", x, weights, out=out)[1],
    ):
        expected, shared = call(x, np.empty_like(x)), np.append(x, x[0, 0])
        for source, out in (
            (x, np.empty_like(x).T),
            (own := x.copy(), own),
            (shared[:-1].reshape(20, 20), shared[1:].reshape(20, 20)),
        ):
            assert call(source, out) is out
            np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("shape", [(700, 300, 401), (3, 2100, 2000), (300_001, 40, 3)])
def test_threads_change_no_bit(shape):
    x, weights, bias = normal(np.float32, shape[:2], shape[1:], shape[2])

    def results(threads):
        z = kernels.matmul(x, weights, bias, threads=threads)
        kernels.sgd_update(moved := x.copy(), x, 0.1, threads=threads)
        return (
            z,
            moved,
            *kernels.activation("silu", x, threads=threads),
            *kernels.loss_and_gradient("mse", x, moved, threads=threads),
        )

    alone = results(1)
    assert_close(alone[0], x.astype(float) @ weights + bias, np.float32, shape[1] ** 0.5)
    assert alone[-2] == pytest.approx(0.01 * np.square(x, dtype=float).sum() / len(x), rel=1e-5)
    for ours, expected in zip(results(3), alone, strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_from_njit():
    def step(x, weights, bias, y, z):
        value, slope = kernels.activation("leaky_relu", kernels.matmul(x, weights, bias, out=z), slope=0.1)
        loss, gradient = kernels.loss_and_gradient("cross_entropy", value, y)
        kernels.sgd_update(weights, kernels.matmul(x.T, gradient * slope), 0.1)
        return loss

    arrays, compiled = normal(np.float32, (9, 5), (5, 19), 19, (9, 19), (19, 9)), numba.njit(step)
    arrays[-1] = arrays[-1].T
    copies = [array.copy("K") for array in arrays]
    assert compiled(*arrays) == step(*copies)
    for ours, expected in zip(arrays, copies, strict=True):
        np.testing.assert_array_equal(ours, expected)
    with pytest.raises(ValueError, match="matmul needs shapes"):
        compiled(arrays[0][:, 1:].copy(), *arrays[1:])
    with pytest.raises(numba.TypingError, match="all float32 or all float64"):
        compiled(arrays[0].astype(float), *arrays[1:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.matmul(np.ones((2, 3)), np.ones((4, 2))), "cannot multiply"),
        (lambda: kernels.matmul(np.ones((2, 3)), np.ones((3, 2)), np.ones(3)), "bias has shape"),
        (lambda: kernels.matmul(np.ones((0, 3)), np.ones((3, 2))), "x is empty"),
        (lambda: kernels.matmul(np.ones((2, 3)), np.ones((3, 2)), np.ones(0)), "bias is empty"),
        (lambda: kernels.matmul(np.ones((2, 3)), np.ones((3, 2)), np.ma.array([1.0, 1], mask=[0, 1])), "masked"),
        (lambda: kernels.matmul(np.ones((2, 3)), np.ones((3, 2)), out=np.ones((2, 3))), "out has shape"),
        (lambda: kernels.matmul(np.ones((2, 3)), np.ones((3, 2)), out=np.ones((2, 2), "f4")), "writeable float64"),
        (lambda: kernels.matmul(np.ones((2, 3)), np.ones((3, 2)), threads=0), "threads must be"),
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
