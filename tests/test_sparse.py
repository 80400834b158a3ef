import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from cases import assert_same_weights, classifier, examples, regressor
from fastnn import SGD, Adam, BatchNorm, Dense, Standardize


def sparse_examples(rows, inputs=45):
    X, y = examples(rows, inputs, 3, "cross_entropy")
    return np.where(np.abs(X) > 1.9, X, 0), y  # some rows are empty


@pytest.mark.parametrize("batch_size", [1, 13, 140, 1200])
@pytest.mark.parametrize(
    "first",
    [
        [Dense(21, "relu", l2=0.01)],
        [Dense(2, "relu")],
        [Dense(150, "relu")],
        [Dense(9, "tanh", bias=False)],
        [Dense(7, bias=False), BatchNorm()],
    ],
    ids=str,
)
@pytest.mark.parametrize("optimizer", [Adam(0.01, epsilon=1e-4), SGD(0.1)], ids=["adam", "sgd"])
def test_sparse_rows_train_as_dense_ones(first, batch_size, optimizer, device):
    batch_size = max(batch_size, 4 * len(first) - 3)
    X, y = sparse_examples(3 * batch_size + 7)
    results = []
    for table in (X, scipy.sparse.csr_array(X)):
        trainer = classifier(*first, dtype="float64", optimizer=optimizer, batch_size=batch_size, device=device)
        history = trainer.fit(table, y, epochs=2, validation=0.2)
        results.append([*history.values(), *trainer.model.get_weights(), trainer.model.predict(table, device=device)])
    for dense, sparse in zip(*results, strict=True):
        np.testing.assert_allclose(sparse, dense, atol=1e-10)


@pytest.mark.parametrize("units", [3, 40])
@pytest.mark.parametrize("batch_size", [20, None])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_the_same_bits_on_any_team(units, batch_size, optimizer, whole_teams):
    X, y = sparse_examples(1500)
    trainers = [
        classifier(Dense(units, "relu"), optimizer=optimizer, batch_size=batch_size, threads=count) for count in (1, 3)
    ]
    for trainer in trainers:
        trainer.fit(scipy.sparse.csr_array(X), y, epochs=1)
    assert_same_weights(*(trainer.model for trainer in trainers))
    assert 3 in whole_teams


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("units", "batch_size"), [(37, 50), (150, 130), (64, 1500)])
def test_a_dense_array_of_mostly_zeros(units, batch_size, dtype, whole_teams):
    X, y = sparse_examples(2 * batch_size + 9, 301)
    X[::3, :20] = 1  # so that blocks differ in whether skipping pays
    settings = {"dtype": dtype, "batch_size": batch_size, "optimizer": SGD(0.1)}
    reference, *ours = (
        classifier(Dense(units, "tanh"), **settings, **place)
        for place in ({"device": "numpy"}, {"threads": 1}, {"threads": 3})
    )
    for trainer in (reference, *ours):
        trainer.fit(X, y, epochs=2)
    assert_same_weights(*(trainer.model for trainer in ours))
    for found, expected in zip(ours[0].model.get_weights(), reference.model.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("form", ["csr_matrix", "csc_array", "coo_array", "lil_matrix", "dok_array"])
@pytest.mark.parametrize("dtype", [bool, np.int16, np.float64])
def test_any_format_and_dtype(form, dtype):
    X = sparse_examples(9)[0].astype(dtype)
    model = classifier().model
    np.testing.assert_allclose(model.predict(getattr(scipy.sparse, form)(X)), model.predict(X), atol=1e-6)


def test_repeated_entries_add_up():
    model = regressor().model
    assert model.predict(scipy.sparse.csr_array(([1.0, 2.0], [1, 1], [0, 2]), (1, 2))) == pytest.approx(
        model.predict([[0, 3]])
    )


@pytest.mark.parametrize(
    ("first", "values", "columns", "starts", "message"),
    [
        (Dense(2), [np.nan], [0], [0, 1, 1], r"X.data\[0\] is NaN"),
        (Dense(2), [1j], [0], [0, 1, 1], "complex"),
        (Dense(2), [1], [7], [0, 1, 1], "outside its 3 columns"),
        (Dense(2), [1], [0], [0, 5, 1], "indptr"),
        (Standardize(), [1], [0], [0, 1, 1], "first layer must be Dense"),
    ],
)
def test_bad_sparse_input(first, values, columns, starts, message):
    with pytest.raises(ValueError, match=message):
        classifier(first).fit(scipy.sparse.csr_array((values, columns, starts), (2, 3)), [0, 1], epochs=1)


def test_a_wide_table_is_never_dense():
    X = scipy.sparse.csr_array((np.ones(200_000), np.arange(200_000) * 997 % 100_000, np.arange(2001) * 100))
    trainer = classifier(Dense(16, "relu"), batch_size=500)
    trainer.step(X[:2], [0, 1])
    tracemalloc.start()
    try:
        trainer.fit(X, np.arange(2000) % 3, epochs=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 25e6  # the gradient is 6.4 MB, and one dense batch would be 200 MB
