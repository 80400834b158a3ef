"""A frame of any library gives the result of the clean array, or is refused by the name of its column."""

import datetime
import tracemalloc
from decimal import Decimal

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import fastnn
from cases import assert_same_weights, python, regressor
from fastnn import Dense, MinMax, Sequential, Standardize

LIBRARIES = {
    "pandas": pa.Table.to_pandas,
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "arrow": lambda table: table,
    "record batch": lambda table: table.to_batches()[0],
    "narwhals": nw.from_native,
}
in_each_library = pytest.mark.parametrize("make", LIBRARIES.values(), ids=LIBRARIES)
COLUMNS = {
    "float": pa.array([0.1, 0.2, 0.7]),
    "single": pa.array([0.5, 1.5, 2.5], pa.float32()),
    "flag": pa.array([True, False, True]),
    "signed": pa.array([-1, 2**24 + 1, 3]),
    "unsigned": pa.array([1, 2**63, 3], pa.uint64()),
    "decimal": pa.array([Decimal("0.10"), Decimal("2.35"), Decimal("-7.01")]),
    "category": pa.array([5, 7, 5]).dictionary_encode(),
}


def read(X):
    return Sequential([fastnn.Activation("identity")], dtype="float64").predict(X)


@in_each_library
@pytest.mark.parametrize(
    "names", [*([name] for name in COLUMNS), list(COLUMNS)[:5], ["single", "flag"], ["signed", "unsigned"], [*COLUMNS]]
)
def test_a_frame_gives_the_clean_array(names, make):
    clean = np.array([COLUMNS[name].to_pylist() for name in names], float).T
    np.testing.assert_array_equal(read(make(pa.table({name: COLUMNS[name] for name in names}))), clean)


@in_each_library
@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([datetime.date(2020, 1, 1)] * 2, r"X\[0, 1\] \(column 'bad'\) is a date"),
        ([datetime.datetime(2020, 1, 1)] * 2, "'bad'.* is a date"),
        ([datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)] * 2, "'bad'.* is a date"),
        ([datetime.timedelta(1)] * 2, "'bad'.* is a duration"),
        ([datetime.time(1)] * 2, "'bad'.* is a time of day"),
        (["7", "8"], "'bad'.* is the text '7'"),
        (pa.array(["7", "8"]).dictionary_encode(), "'bad'.* is the text '7'"),
        ([[1], [2]], "'bad'.* not a real number"),
        *[([value, None], r"X\[1, 1\] \(column 'bad'\) is NaN") for value in (1, 1.5, True, Decimal(1))],
        (pa.array([1, None]).dictionary_encode(), r"X\[1, 1\] \(column 'bad'\) is NaN"),
    ],
)
def test_a_bad_column_is_refused_by_name(column, message, make):
    with pytest.raises(ValueError, match=message):
        read(make(pa.table({"good": [1, 2], "bad": column})))


@pytest.mark.parametrize("series", [pd.Series, pl.Series, pa.array, lambda values: pa.chunked_array([values])])
@pytest.mark.parametrize("argument", ["y", "sample_weight"])
def test_series_are_read_as_columns_are(argument, series):
    def fit(values):
        return regressor().fit(np.eye(2), **{"y": [0, 1], argument: values}, epochs=1)

    assert fit(series([1, 3])) == fit(series([Decimal(1), Decimal(3)])) == fit([1, 3])
    with pytest.raises(ValueError, match=rf"{argument}\[0\] is a date"):
        fit(series([datetime.date(2020, 1, 1)] * 2))
    with pytest.raises(ValueError, match=rf"{argument}\[1\] is NaN"):
        fit(series([1, None]))


def test_a_lazy_frame_is_refused():
    with pytest.raises(TypeError, match=r"X is a lazy frame.*collect"):
        read(pl.LazyFrame({"a": [1.0]}))


@pytest.mark.parametrize("names", [["a", "a"], [0, (1, 2)], pd.MultiIndex.from_tuples([("a", 1), ("a", 2)])])
def test_pandas_names_may_be_anything(names):
    frame = pd.DataFrame({0: [1.5, 2], 1: pd.Categorical([3, 4])}).set_axis(names, axis=1)
    np.testing.assert_array_equal(read(frame), [[1.5, 3], [2, 4]])
    assert list(frame.columns) == list(names)


@in_each_library
def test_a_file_has_the_names_and_none_of_the_values(make, tmp_path):
    table, trainer = pa.table({"age": [31337.0, 2], "pay": [3.0, 4]}), regressor()
    trainer.fit(make(table), [0, 1], epochs=1)
    trainer.model.save(tmp_path / "model")
    trainer.model.to_onnx(tmp_path / "model.onnx")
    for content in map(type(tmp_path).read_bytes, tmp_path.iterdir()):
        assert b"age" in content
        assert b"31337" not in content
    trainer.model.predict(make(table.slice(1)))
    with pytest.raises(ValueError, match="another order"):
        trainer.model.predict(make(table.select(["pay", "age"])))


@pytest.mark.parametrize("rows", [20_000, 60_000])  # below and above the size that is copied to make rows contiguous
def test_dummies_cost_one_copy(rows):
    numbers = np.arange(rows)
    frame = pd.DataFrame({"x": numbers / rows, "n": pd.array(numbers % 3), "kind": pd.Categorical(numbers % 48)})
    frame, trainer, clean = pd.get_dummies(frame), regressor(), regressor()
    clean.fit(frame.to_numpy(float), numbers % 2, epochs=1)
    tracemalloc.start()
    try:
        trainer.fit(frame, numbers % 2, epochs=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.4 * 8 * frame.size
    assert_same_weights(trainer.model, clean.model)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8", "?"])
def test_a_frame_of_one_type_is_not_copied(dtype):
    frame, model = pd.DataFrame(np.ones((20_000, 200), dtype)), Sequential([Dense(1)])
    model.predict(frame[:999])
    tracemalloc.start()
    try:
        model.predict(frame)
        assert tracemalloc.get_traced_memory()[1] < 0.9 * frame.size * np.dtype(dtype).itemsize
    finally:
        tracemalloc.stop()


def test_arrays_import_no_library_of_frames():
    source = """
        import sys, scipy.linalg  # which Numba imports, and which in older versions brings scipy.sparse
        before = set(sys.modules)
        import fastnn as f
        f.Trainer(f.Sequential([f.Dense(1)]), "mse", "sgd").fit([[1.0], [2.0]], [1, 2], epochs=1)
        print({"narwhals", "pandas", "scipy.sparse"} & set(sys.modules) - before)
    """
    assert python(source) == "set()\n"


def test_a_subclass_of_a_sparse_matrix_is_sparse():
    class View(scipy.sparse.csr_matrix):
        pass

    X, y = np.eye(6), np.arange(6) % 2
    for make in (regressor, lambda: fastnn.MLPClassifier(random_state=0, tol=9)):
        first, second = make(), make()
        for each, kind in ((first, View), (second, scipy.sparse.csr_matrix)):
            each.fit(kind(X), y, **{"epochs": 1} if make is regressor else {})
        assert_same_weights(*(each.model if make is regressor else each.coefs_ for each in (first, second)))


def scaled(scaler, X, row):
    trainer = regressor(scaler(), Dense(1))
    trainer.fit(X, np.zeros(len(X)), epochs=1)
    return trainer.model.predict([row], layer=0)[0, 0]


@pytest.mark.parametrize("scaler", [Standardize, MinMax])
@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, lambda X: pd.DataFrame(X).astype({1: int})])
@pytest.mark.parametrize("kind", [np.float16, np.float32, np.float64])
def test_rounding_is_not_scaled_up(kind, form, scaler):
    X = np.array([[0.3, 0], [np.nextafter(kind(0.3), kind(1)), 1]], kind)
    assert scaled(scaler, form(X), [0.31, 0]) == pytest.approx(0.01, abs=1e-3)


@pytest.mark.parametrize(
    "ends", [(1.7e9, 1.7e9 + 1000), (1.7e9, 1.7e9 + 128), (1e7, 1e7 + 1), (2000, 2001), (0.3, 0.3 + 1e-9), (0, 2**-24)]
)
def test_a_small_true_difference_is_scaled(ends):
    assert scaled(MinMax, np.array(ends)[:, None], [ends[1]]) == pytest.approx(1)
