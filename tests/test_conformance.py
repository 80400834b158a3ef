"""Every component follows the reference for ten steps, on shapes that fill no vector or tile."""

import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fastnn
from cases import ACTIVATIONS, BODIES, LOSSES, OPTIMIZERS, TWIN, examples, last_layer
from expressions import random_activation, random_loss
from fastnn import SGD, Activation, BatchNorm, Dense, Dropout
from fastnn.model import built
from fastnn_kernels.cpu import program
from fastnn_kernels.cpu.schedule import batching
from raw_cases import ragged

TOLERANCES = {"float32": 2e-4, "float64": 1e-10}
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCES)
DEVICE = os.environ.get("FASTNN_TESTED_DEVICE", "cpu")  # conftest.py sets it
pytestmark = [pytest.mark.usefixtures("cuda_method")] if DEVICE == "cuda" else []
GENTLE = SGD(0.02, momentum=0.5)


def assert_follows_reference(layers, loss, X, y, dtype, batch_size, optimizer=GENTLE, epochs=2, **fit):
    def results(device):
        model = fastnn.Sequential(layers, seed=1, dtype=dtype)
        trainer = fastnn.Trainer(model, loss, optimizer, batch_size=batch_size, device=device)
        history = trainer.fit(X, y, epochs=epochs, **fit)
        taps = range(len(layers))[
            -1 if DEVICE == "cuda" else layers[0].encodes :
        ]  # on CUDA each is a kernel to compile
        predictions = [model.predict(X, layer=layer, device=device) for layer in taps]
        return [*history.values(), *model.get_weights(), trainer.evaluate(X, y)["loss"], *predictions]

    for ours, reference in zip(in_both_orders(results) if TWIN else results(DEVICE), results("numpy"), strict=True):
        np.testing.assert_allclose(ours, reference, rtol=0, atol=TOLERANCES[dtype] * max(1, np.abs(reference).max()))


def in_both_orders(results):
    """Of the twin's threads and blocks. Only a race can make them differ."""
    from fastnn_kernels.cuda.twin import Twin

    forwards = results(DEVICE)
    with mock.patch.object(Twin, "backwards", True):
        for first, second in zip(forwards, results(DEVICE), strict=True):
            np.testing.assert_array_equal(first, second, "a race")
    return forwards


def five_batches(batch_size, inputs, outputs, loss="mse"):
    return examples(5 * batch_size - batch_size // 3, inputs, outputs, loss)


@both_dtypes
@pytest.mark.parametrize("batch_size", [1, 13])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activation(activation, batch_size, dtype):
    layers = [Dense(19, activation, init="random_uniform"), Dense(3, activation, init="random_uniform")]
    X, y = five_batches(batch_size, 5, 3)
    assert_follows_reference(layers, "huber", X, y > 0 if activation == "threshold" else y, dtype, batch_size)


@both_dtypes
@pytest.mark.parametrize(("batch_size", "outputs"), [(1, 3), (11, 2), (19, 1), (23, 21), (101, 5)])
@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_loss(loss, batch_size, outputs, dtype):
    outputs = max(outputs, 2 * (loss == "cross_entropy"))
    X, y = five_batches(batch_size, 6, outputs, loss)
    weights = np.random.default_rng(1).uniform(0, 2, len(X))
    layers = [Dense(17, "tanh"), last_layer(loss, outputs)]
    assert_follows_reference(layers, loss, X, y, dtype, batch_size, sample_weight=weights)


@pytest.mark.parametrize("seed", range(6))
def test_own_functions(seed):
    layers = [Dense(19, random_activation(seed), init="random_uniform"), Dense(outputs := 3 + 4 * seed)]
    batch_size, dtype = [1, 13, 70][seed % 3], list(TOLERANCES)[seed % 2]
    X, y = five_batches(batch_size, 5, outputs + 1)
    optimizer, weights = SGD(0.002, clip_norm=1), np.random.default_rng(1).uniform(0, 2, len(X))
    assert_follows_reference(layers, random_loss(seed), X, y, dtype, batch_size, optimizer, sample_weight=weights)


def test_lbfgs_with_metrics():
    layers, (X, y) = [Dense(9, "tanh", l2=0.01), BatchNorm(), Dense(2)], examples(40, 3, 2)
    options = {"validation": 0.25, "monitor": "r2", "patience": 5}
    assert_follows_reference(layers, "mse", X, y, "float64", None, fastnn.LBFGS(), 4, **options)


@both_dtypes
def test_cross_entropy_against_probabilities(dtype):
    X, _ = five_batches(9, 4, 19)
    y = np.random.default_rng(0).dirichlet(np.ones(19), len(X))
    assert_follows_reference([Dense(19, "softmax")], "cross_entropy", X, y, dtype, 9)


@both_dtypes
@pytest.mark.parametrize("batch_size", [1, 14, 107])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=range(len(OPTIMIZERS)))
def test_optimizer(optimizer, batch_size, dtype):
    layers = [Dense(21, "tanh", l2=0.01), Dense(2)]
    assert_follows_reference(layers, "mse", *five_batches(batch_size, 7, 2), dtype, batch_size, optimizer)


@both_dtypes
@pytest.mark.parametrize("batch_size", [1, 15, 110, 1100])
@pytest.mark.parametrize("body", BODIES)
def test_layers(body, batch_size, dtype):
    if batch_size == 1 and "batch norm" in body:
        batch_size = 5
    X, y = five_batches(batch_size, 18, 3, "cross_entropy")
    assert_follows_reference([*BODIES[body], Dense(3, "softmax")], "cross_entropy", X, y, dtype, batch_size)


@both_dtypes
@pytest.mark.parametrize(
    ("after", "columns", "batch_size", "optimizer"),
    [
        ([Dense(3, bias=False)], 1, 1, GENTLE),
        ([Dense(115, "relu", l1=0.01), Dropout(0.2), Dense(3)], 19, 13, OPTIMIZERS[5]),
        ([Dense(21, "tanh"), BatchNorm(), Dense(3)], 7, 1100, OPTIMIZERS[-1]),
        ([Dense(34, "gelu", trainable=False), Dense(3)], 4, 70, GENTLE),
    ],
)
def test_an_encoded_table(after, columns, batch_size, optimizer, dtype):
    X, y = five_batches(batch_size + 4, 1, 3)
    X = ragged(len(X), columns, seed=columns)
    assert_follows_reference([fastnn.Encode(), *after], "mse", X, y, dtype, batch_size, optimizer, validation=0.1)


@both_dtypes
def test_target_scale_and_validation(dtype):
    X, y = examples(90, 3, 18)
    layers = [fastnn.Standardize(), Dense(18), fastnn.TargetScale()]
    assert_follows_reference(layers, "mse", 1e4 + X, 50 + 9 * y, dtype, 14, validation=0.25)


@pytest.mark.parametrize(("rows", "batch_size"), [(3, 1), (9, 3), (70, 70), (530, 530), (1100, 1100)])
def test_layers_larger_than_a_cache_block(rows, batch_size):
    layers = [Dense(531, "relu"), Dense(300, "tanh"), Dense(277)]
    assert_follows_reference(layers, "mse", *examples(rows, 263, 277), "float64", batch_size)


@both_dtypes
@pytest.mark.parametrize("batch_size", [1, 6, 21, 1500])
def test_narrow_layers_between_wide_ones(batch_size, dtype):
    layers = [Dense(300, "tanh"), Dense(7, "tanh", l2=0.01), Dense(200, "tanh"), Dense(19)]
    assert_follows_reference(layers, "mse", *examples(2 * batch_size + 1, 3, 19), dtype, batch_size)


@pytest.mark.parametrize("batch_size", [1, 4, 9, 12])
def test_a_layer_of_several_units_stored_by_unit(batch_size):
    layers = [Dense(48, "tanh"), Dense(5, "tanh", l2=0.01), Dense(33)]
    assert built(fastnn.Sequential(layers), 2).architecture.layout.segments["1.weights"].transposed
    assert_follows_reference(layers, "mse", *examples(batch_size + 2, 2, 33), "float32", batch_size)


@pytest.mark.parametrize("body", ["batch norm", "dropout", "residual with batch norm"])
def test_a_batch_of_many_small_chunks(body, monkeypatch):
    monkeypatch.setattr(batching, "MAX_CHUNK_ROWS", 7)
    monkeypatch.setattr(program, "for_training", program.for_training.__wrapped__)
    if DEVICE == "cuda":
        monkeypatch.setattr("fastnn_kernels.cuda.methods.MOST_WHOLE_ROWS", 7)
        monkeypatch.setattr("fastnn_kernels.cuda.methods.FIT_ROWS", 7)
    assert_follows_reference([*BODIES[body], Dense(2)], "mse", *examples(65, 6, 2), "float64", 32)


@pytest.mark.parametrize(("inputs", "units", "rows"), [(1, 1, 1), (2, 18, 3), (17, 2, 6)])
def test_the_smallest_shapes(inputs, units, rows):
    assert_follows_reference(
        [Dense(units, "tanh"), Dense(1)], "mse", *examples(rows, inputs, 1), "float64", None, epochs=10
    )


widths = st.integers(2, 70)
hidden_layers = st.one_of(
    st.builds(Dense, widths, st.sampled_from(["relu", "tanh", "identity", "softmax"]), bias=st.booleans()),
    st.sampled_from([Dropout(0.25), BatchNorm(), Activation("relu"), Activation("gelu"), fastnn.LayerNorm()]),
    st.sampled_from([fastnn.Residual([Activation("tanh")]), fastnn.Residual([BatchNorm(), Dropout(0.25)])]),
)


@settings(suppress_health_check=list(HealthCheck))
@given(
    st.lists(hidden_layers, max_size=4),
    widths,
    widths,
    st.integers(3, 150),
    st.integers(3, 300),
    st.sampled_from(LOSSES),
)
def test_random_network(hidden, inputs, outputs, batch_size, rows, loss):
    X, y = examples(min(rows, 10 * batch_size), inputs, outputs, loss)
    assert_follows_reference(
        [*hidden, last_layer(loss, outputs)], loss, X, y, "float64", batch_size, SGD(1e-3), epochs=1
    )
