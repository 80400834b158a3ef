"""Data as users hold it gives the result of a clean array. Bad input names its cause and changes nothing."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import fastnn
from cases import assert_same_weights, classifier, regressor
from fastnn import SGD, Adam, BatchNorm, Dense, Dropout, Sequential, Standardize, TargetScale, Trainer
from fastnn._data import tables

CLEAN = np.random.default_rng(0).integers(0, 100, (23, 19)).astype(np.float64)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.ndarray(array.shape, array.dtype, b"." + array.tobytes(), 1)


def mixed_frame(array):
    return pd.DataFrame(array).astype({0: "Int64", 1: "float32", 2: "uint8", 3: "category"})


FORMS = {
    "list": np.ndarray.tolist,
    "frame": pd.DataFrame,
    "mixed frame": mixed_frame,
    "column-major": np.asfortranarray,
    "strided": lambda array: np.repeat(np.repeat(array, 2, 0), 3, 1)[::2, ::3],
    "reversed": lambda array: array[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only,
    "unaligned": unaligned,
    "unmasked": np.ma.masked_invalid,
    "decimals": np.vectorize(Decimal),
    **{code: lambda array, code=code: array.astype(code) for code in ["O", ">f8", ">i2", "g", *"bBhHiIqQef"]},
}


def outcome(X, scaled):
    trainer = regressor(*[Standardize()] * scaled, Dense(19), *[TargetScale()] * scaled, batch_size=5)
    return (trainer.fit(X, X, epochs=2), trainer.model.predict(X).tobytes(), trainer.step(X, X), trainer.evaluate(X, X))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_clean_result(form, scaled, monkeypatch):
    monkeypatch.setattr(tables, "SMALL_BYTES", 0)
    assert outcome(FORMS[form](CLEAN), scaled) == outcome(CLEAN, scaled)


def test_booleans_and_memory_maps(tmp_path):
    np.save(tmp_path / "flags.npy", CLEAN > 50)
    assert outcome(np.load(tmp_path / "flags.npy", mmap_mode="r"), True) == outcome(1.0 * (CLEAN > 50), True)


@pytest.mark.parametrize("dtype", ["f2", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_the_whole_range_of_each_dtype_is_read(dtype):
    values = np.frombuffer(np.random.default_rng(0).bytes(8 * 19 * 2000), dtype).reshape(-1, 19)
    values = np.where(np.isfinite(values), values, 0)
    identity = Sequential([fastnn.Activation("identity")], dtype="float64")
    np.testing.assert_array_equal(identity.predict(values), values.astype(np.float64))


X, y = np.arange(8.0).reshape(4, 2), np.array([0, 1, 2, 0])


def with_cell(value):
    rows = X.tolist()
    rows[2][1] = value
    return rows


BAD_FEATURES = [
    (with_cell(np.nan), r"X\[2, 1\] is NaN"),
    (with_cell(-np.inf), r"X\[2, 1\] is infinite"),
    (with_cell(1e39), r"X\[2, 1\] is 1e\+39, too large for float32"),
    (with_cell(None), r"X\[2, 1\] is None, a missing value"),
    (with_cell("7"), r"X\[2, 1\] is the text '7'"),
    (with_cell(1j), "complex"),
    (with_cell([1, 2]), "unequal lengths"),
    (pd.DataFrame(with_cell("tall"), columns=["age", "height"]), r"column 'height'\) is the text"),
    (pd.DataFrame(with_cell(None), dtype="Float64"), r"X\[2, 1\].*(missing|NaN)"),
    (np.ma.masked_equal(X, 5), "masked"),
    (list(np.ma.masked_equal(X, 5)), "masked"),
    (X.astype("datetime64[s]"), "datetime64"),
    (np.ones((4, 3)), "X has 3 columns, but the model takes 2"),
    (np.ones((0, 2)), "no rows"),
    ([], "no rows"),
    (np.ones(4), "two dimensions"),
    (np.ones((4, 2, 1)), "two dimensions"),
    ("table.csv", "must be an array"),
]


@pytest.mark.parametrize("call", ["fit", "validation", "step", "evaluate", "predict"])
@pytest.mark.parametrize(("bad", "message"), BAD_FEATURES, ids=[message for _, message in BAD_FEATURES])
def test_bad_features(bad, message, call):
    trainer = classifier()
    trainer.fit(X, y, epochs=1)
    before = trainer.model.get_weights()
    calls = {
        "fit": lambda: trainer.fit(bad, y, epochs=1),
        "validation": lambda: trainer.fit(X, y, epochs=1, validation=(bad, y)),
        "step": lambda: trainer.step(bad, y),
        "evaluate": lambda: trainer.evaluate(bad, y),
        "predict": lambda: trainer.model.predict(bad),
    }
    with pytest.raises((ValueError, TypeError), match=message):
        calls[call]()
    assert_same_weights(trainer.model, before)


@pytest.mark.parametrize("order", "CF")
def test_a_nan_is_found_at_the_end_of_a_large_table(order):
    table = np.zeros((5000, 100), np.float32, order)
    table[-1, -1] = np.nan
    with pytest.raises(ValueError, match=r"X\[4999, 99\] is NaN"):
        classifier().model.predict(table)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": [0, 1, 2]}, "y has 3 rows, but its X has 4"),
        ({"y": [0, 1, 3, 0]}, r"y\[2\] is 3, but the last layer has 3 units, so labels must be 0, 1 or 2"),
        ({"y": [0, -1, 2, 0]}, r"y\[1\] is -1"),
        ({"y": [0, 1.5, 2, 0]}, r"y\[1\] is 1.5"),
        ({"y": [0, 2**32, 2, 0]}, r"y\[1\] is 4294967296"),
        ({"y": [0, np.nan, 2, 0]}, r"y\[1\] is NaN"),
        ({"y": ["a", "b", "c", "a"]}, "text"),
        ({"y": np.ones((4, 2))}, "2 column"),
        ({"y": np.ones((4, 3))}, r"y\[0\] sums to 3"),
        ({"y": [[2, -1, 0]] * 4}, "between 0 and 1"),
        ({"sample_weight": [1, -1, 1, 1]}, r"sample_weight\[1\] is -1"),
        ({"sample_weight": [1, 1]}, "each of the 4 rows"),
        ({"sample_weight": [0] * 4}, "zero for every row"),
        ({"class_weight": {3: 1.0}}, "names the class 3"),
        ({"class_weight": {0: -1}}, r"class_weight\[0\]"),
        ({"class_weight": "even"}, "balanced"),
        ({"validation": 1.0}, "validation must be"),
        ({"validation": X}, "validation must be"),
        ({"validation": (X, [0, 1, 2, 9])}, r"validation y\[3\] is 9"),
        ({"X": X[:3], "y": y[:3], "validation": 0.5}, "too few"),
        ({"X": X * 1e200}, "statistics overflow"),
        ({"epochs": 1.5}, "epochs must be an integer"),
        ({"patience": -1}, "patience must be at least 0"),
        ({"callbacks": [3]}, "callbacks"),
    ],
)
def test_a_refused_first_fit_leaves_the_model_unbuilt(arguments, message):
    trainer = classifier(Standardize())
    with pytest.raises((ValueError, TypeError), match=message):
        trainer.fit(**{"X": X, "y": y, "epochs": 1} | arguments)
    assert trainer.model.inputs is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Dense(3, "Relu"), "unknown activation 'Relu' .did you mean 'relu'"),
        (lambda: Dense(3, init="zeros"), "unknown initializer"),
        (lambda: Dense(0), "units must be at least 1"),
        (lambda: Dense(3, l2=np.nan), "l2 must be a finite number"),
        (lambda: Dropout(1), r"rate must be a finite number in \[0, 1\)"),
        (lambda: fastnn.RandomizedReLU(0.5, 0.1), "high must be"),
        (lambda: fastnn.Quantile(1), "q must be"),
        (lambda: SGD(-1), "learning_rate"),
        (lambda: Adam(epsilon=0), "epsilon"),
        (lambda: Standardize(mean=[1]), "both mean and std"),
        (lambda: Sequential([Standardize([1, 2, 3], 1), Dense(1)]).predict(X), "for 2 columns"),
        (lambda: Sequential([fastnn.MinMax(1, 0), Dense(1)]).predict(X), "negative spread"),
        (lambda: Sequential([Dense(1), Standardize()]), "must be the first layer"),
        (lambda: Sequential([TargetScale(), Dense(1)]), "must be the last layer"),
        (lambda: Sequential([Dense]), "is not a layer"),
        (lambda: Sequential(dtype="float16"), "dtype must be"),
        (lambda: Sequential().predict(X), "no layers"),
        (lambda: Sequential([Dense(1)]).get_weights(), "no weights yet"),
        (lambda: Sequential([Dense(1)]).predict(X, layer=1), "layers are 0 to 0"),
        (lambda: Sequential([Dense(9, "exp"), Dense(9)], seed=0).predict(X * 1e9), r"X\[0\] overflows float32"),
        (lambda: regressor(loss="l2"), "unknown loss"),
        (lambda: regressor(optimizer="lion"), "unknown optimizer"),
        (lambda: regressor(device="tpu"), "unknown device"),
        (lambda: regressor(batch_size=0), "batch_size must be at least 1"),
        (lambda: regressor(Dense(3), loss="cross_entropy"), "needs a last layer of 'softmax'"),
        (lambda: regressor(Dense(3, "softmax"), BatchNorm(), loss="cross_entropy"), "ends in 'BatchNorm'"),
        (lambda: regressor(Dense(2, "softmax"), loss="binary_cross_entropy"), "needs a last layer of 'sigmoid'"),
        (lambda: regressor(Dense(1, "exp"), TargetScale(), loss="poisson"), "remove TargetScale"),
        (lambda: regressor(Dense(1, "exp"), loss="poisson").step(X, -y), "counts of 0 or more"),
        (lambda: regressor(Dense(1, "sigmoid"), loss="binary_cross_entropy").step(X, y), r"y\[2\] is 2"),
        (lambda: regressor(Dense(3)).step(X, y), "1 column.*3 unit"),
        (lambda: regressor().fit(X, y, epochs=1, class_weight="balanced"), "use sample_weight"),
        (lambda: SGD(lambda step: -1.0), "one finite rate of 0 or more"),
        (lambda: SGD(lambda step: 0.1 if step < 5 else 0.01), "takes an array"),
        (lambda: Trainer(Sequential([Dropout(0.1)]), "mse", "sgd").step(X, X), "nothing to learn"),
    ],
)
def test_bad_descriptions(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
