"""The estimators for raw tables, and what a model of one exports."""

import ctypes
import datetime
import json
import pickle
import shutil
import subprocess

import numba
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastnn
from cases import regressor
from fastnn import Dense, Encode, TabularClassifier, TabularRegressor
from fastnn._data.values import in_seconds
from fastnn._training import progress
from raw_cases import shop

(X, Y), (NEW_X, NEW_Y) = shop(1500), shop(1000, seed=1)
LABELS, NEW_LABELS = (np.where(y > 1, "stay", "leave") for y in (Y, NEW_Y))
CONTRADICTED = {
    "check_sample_weight_equivalence_on_dense_data": "a row of weight 2 is not drawn twice",
    "check_dataframe_column_names_consistency": "columns are matched by name",
}


@parametrize_with_checks([TabularClassifier(), TabularRegressor()], expected_failed_checks=lambda _: CONTRADICTED)
@pytest.mark.filterwarnings("default")
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def classifier():
    return TabularClassifier(random_state=0).fit(X, LABELS)


@pytest.fixture(scope="module")
def thorough():
    return TabularRegressor("thorough", coverage=0.8, random_state=0).fit(X, Y)


def test_they_learn(classifier, thorough):
    assert classifier.score(NEW_X, NEW_LABELS) > 0.93
    assert thorough.score(NEW_X, NEW_Y) > 0.97
    assert cross_val_score(TabularRegressor(), pl.from_pandas(X), Y, cv=2).min() > 0.95


def test_the_model_depends_on_neither_threads_nor_the_library(classifier):
    for threads, table, y in ((1, pl.from_pandas(X), pl.Series(LABELS)), (3, pa.table(X), pa.array(LABELS))):
        other = TabularClassifier(random_state=0, threads=threads).fit(table, y)
        np.testing.assert_array_equal(other.predict_proba(NEW_X), classifier.predict_proba(NEW_X))


def test_one_row_in_any_form(classifier):
    expected = classifier.predict_proba(NEW_X)[:1]
    row = NEW_X.iloc[0].to_dict()
    for form in (row, [row], NEW_X[:1], pl.from_pandas(NEW_X[:1]), pa.table(NEW_X[:1]), [list(row.values())]):
        np.testing.assert_allclose(classifier.predict_proba(form), expected, atol=1e-6)


@pytest.mark.parametrize("effort", ["fast", "thorough"])
def test_identifiers_and_noise_score_as_chance(effort):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": [f"u{row}" for row in range(6000)], "shop": rng.integers(400, size=6000).astype(str)})
    labels, noise = rng.integers(2, size=6000), rng.normal(size=6000)
    for columns in (["id"], ["id", "shop"]):
        old, new = table[columns][:3000], table[columns][3000:]
        found = TabularClassifier(effort, random_state=0).fit(old, labels[:3000]).predict_proba(new)
        assert roc_auc_score(labels[3000:], found[:, 1]) == pytest.approx(0.5, abs=0.03)
        assert -0.03 < TabularRegressor(effort, random_state=0).fit(old, noise[:3000]).score(new, noise[3000:]) < 0.005


def test_a_column_of_many_levels_is_learned():
    rng = np.random.default_rng(0)
    shops = rng.integers(1500, size=30_000)
    y, table = rng.normal(size=1500)[shops] + 0.5 * rng.normal(size=30_000), pd.DataFrame({"shop": shops.astype(str)})
    assert TabularRegressor(random_state=0).fit(table[:24_000], y[:24_000]).score(table[24_000:], y[24_000:]) > 0.74


AWKWARD = {
    "20 rows": (X[:20], Y[:20]),
    "2 rows": (X[:2], np.array([0.0, 3.0])),
    "one column": (X[["price"]], Y),
    "wide": (np.random.default_rng(0).normal(size=(30, 400)), Y[:30]),
    "huge values": (X.assign(price=np.where(Y > 1, 1.7e308, -np.inf), age=X.age * 1e300), Y * 1e100),
    "two of a class": (X, 3.0 * (np.arange(len(X)) < 2)),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_tables_give_sound_models(case):
    table, y = AWKWARD[case]
    predictions = TabularRegressor(random_state=0).fit(table, y).predict(table)
    assert np.abs(predictions - y).mean() <= np.abs(y - y.mean()).mean() * 1.1
    labels = y > np.median(y)
    probabilities = TabularClassifier(random_state=0).fit(table, labels).predict_proba(table)
    assert probabilities[:, 1].mean() == pytest.approx(labels.mean(), abs=0.1)


def test_a_constant_target():
    model = TabularRegressor(coverage=0.9).fit(X, np.full(len(X), 0.1))
    assert (model.predict(NEW_X) == 0.1).all()
    assert (model.predict_interval(NEW_X) == 0.1).all()
    with pytest.raises(ValueError, match="one class, 'a'"):
        TabularClassifier().fit(X, ["a"] * len(X))


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA, ""])
def test_a_missing_target_is_refused(gap):
    for kind, y in ((TabularClassifier, LABELS), (TabularRegressor, Y)):
        with pytest.raises(ValueError, match=r"y\[3\] is"):
            kind().fit(X, [*y[:3].tolist(), gap, *y[4:].tolist()])


@pytest.mark.parametrize(
    "y",
    [
        [np.nan, "a", "b", "a"],
        pa.chunked_array([pa.array([None, "a", "b", "a"]).dictionary_encode()]),
        pl.Series([None, 1, 2, 1]),
        np.ma.array([1, 1, 2, 1], mask=[1, 0, 0, 0]),
    ],
    ids=["list", "arrow", "polars", "masked"],
)
def test_a_missing_label_is_no_class(y):
    with pytest.raises(ValueError, match=r"y\[0\] is"):
        TabularClassifier().fit(X[:4], y)


def test_labels_that_are_not_plain(tmp_path):
    days = [datetime.date(2020, 1, 1 + row % 2) for row in range(20)]
    for copy in copies(TabularClassifier().fit(X[:20], days), tmp_path):
        assert copy.classes_.tolist() == days[:2]
    model = TabularClassifier().fit(X, bands := pd.cut(pd.Series(Y), 2))
    assert np.mean(model.predict(X) == np.asarray(bands)) > 0.9
    with pytest.raises(ValueError, match="cannot hold labels such as Interval"):
        model.save(tmp_path / "model")


def test_weights():
    flat = pd.DataFrame({"x": np.ones(1000)})
    y, weights = np.arange(1000) % 10 == 0, np.where(np.arange(1000) % 10, 1e-6, 9e-6)
    for model, given in (("balanced", None), ({True: 9}, None), (None, weights)):
        found = TabularClassifier(class_weight=model, random_state=0).fit(flat, y, given).predict_proba(flat[:1])
        assert found[0, 1] == pytest.approx(0.5, abs=0.04)
    assert TabularRegressor(random_state=0).fit(flat, y, weights).predict(flat[:1]) == pytest.approx(0.5, abs=0.04)
    with pytest.raises(ValueError, match="class_weight names 'yes'"):
        TabularClassifier(class_weight={"yes": 2}).fit(flat, y)


def test_intervals_cover_and_follow_the_noise():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.random(30_000), "noisy": rng.choice(["no", "yes"], 30_000)})
    noise = np.where(table.noisy == "yes", 1, 0.2)
    y = np.column_stack([table.x + noise * rng.normal(size=30_000), rng.exponential(size=30_000)])
    model = TabularRegressor(coverage=0.9, random_state=0).fit(table[:15_000], y[:15_000])
    low, high = np.moveaxis(model.predict_interval(table[15_000:]), 2, 0)
    covered, noisy = (low <= y[15_000:]) & (y[15_000:] <= high), noise[15_000:] == 1
    np.testing.assert_allclose([covered.mean(0), covered[noisy].mean(0), covered[~noisy].mean(0)], 0.9, atol=0.025)
    assert (high - low)[noisy, 0].mean() > 3.5 * (high - low)[~noisy, 0].mean()


def test_intervals_need_a_coverage_and_enough_rows():
    with pytest.raises(ValueError, match="fitted with a coverage"):
        TabularRegressor().fit(X[:50], Y[:50]).predict_interval(X)
    with pytest.raises(ValueError, match="needs 38 rows"):
        TabularRegressor(coverage=0.9).fit(X[:37], Y[:37])


def test_a_long_fit_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_watched", lambda: True)
    TabularClassifier().fit(X, LABELS)
    assert "100%" in capsys.readouterr().err


def copies(model, folder):
    model.save(folder / "model")
    return fastnn.load(folder / "model"), pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    "labels", [["tensor", "type"], np.array(["a", "b"]), [3, -1], [True, False], np.arange(2).astype("M8[D]")], ids=str
)
def test_a_file_holds_the_labels(labels, tmp_path):
    y = [labels[row] for row in (Y[:200] > 1).astype(int)]
    y = np.array(y) if isinstance(labels, np.ndarray) else y
    model = TabularClassifier(class_weight={np.array(labels).tolist()[0]: 2}).fit(
        X[:200].rename(columns={"age": "type"}), y
    )
    for copy in copies(model, tmp_path):
        assert (copy.get_params(), copy.classes_.dtype) == (model.get_params(), model.classes_.dtype)
        np.testing.assert_array_equal(copy.predict(X.to_numpy()), model.predict(X.to_numpy()))
        np.testing.assert_array_equal(copy.feature_names_in_, model.feature_names_in_)


def test_a_file_holds_the_intervals(thorough, tmp_path):
    for copy in copies(thorough, tmp_path):
        np.testing.assert_array_equal(copy.predict_interval(NEW_X), thorough.predict_interval(NEW_X))


def run_onnx(model, table, folder):
    model.to_onnx(folder / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    session, feed = onnxruntime.InferenceSession(folder / "model.onnx"), {}
    for each in session.get_inputs():
        column = table if isinstance(table, np.ndarray) else table[each.name.replace("unnamed", "")]
        if each.type == "tensor(string)":
            feed[each.name] = column.fillna("").to_numpy(object)
        else:
            feed[each.name] = (
                in_seconds(column.to_numpy())[0] if column.dtype.kind == "M" else np.asarray(column, float)
            )
    return session.run(None, feed)[0], list(feed), session.get_modelmeta().custom_metadata_map


def test_onnx_takes_the_raw_columns(classifier, thorough, tmp_path):
    table = NEW_X.assign(
        price=NEW_X.price.mask(NEW_Y > 3, np.inf).mask(NEW_Y < -1), plan=NEW_X.plan.mask(NEW_Y > 2, "new")
    )
    outputs, names, metadata = run_onnx(classifier, table, tmp_path)
    np.testing.assert_allclose(outputs, classifier.predict_proba(table), atol=1e-5)
    assert names == ["price", "age", "plan", "member", "joined"]
    assert json.loads(metadata["classes"]) == ["leave", "stay"]
    np.testing.assert_allclose(run_onnx(thorough, table, tmp_path)[0][:, 0], thorough.predict(table), atol=1e-4)


@pytest.mark.parametrize(
    "table", [X.set_axis(["Y", "_0", "", "X", "_c1", "a", "b"], axis=1), X[["customer"]], X[["plan"]]]
)
def test_onnx_with_awkward_columns(table, tmp_path):
    model = TabularRegressor(random_state=0).fit(table, Y)
    np.testing.assert_allclose(run_onnx(model, table, tmp_path)[0][:, 0], model.predict(table), atol=1e-4)


@pytest.mark.parametrize("kind", ["estimator", "ensemble"])
def test_numbers_with_gaps_export_everywhere(kind, tmp_path):
    rows, new = (table[["price", "age", "member"]].assign(flat=1).to_numpy(float) for table in (X, NEW_X[:50]))
    new[0], new[1] = np.inf, np.nan
    if kind == "estimator":
        model = TabularRegressor("thorough").fit(rows, Y[:, None])
    else:  # whose members have an encoder each
        model = fastnn.Ensemble(regressor(Encode(), Dense(5, "tanh"), Dense(1)), folds=2).fit(rows, Y, epochs=3)
    expected, outputs = model.predict(new), np.zeros((50, 1))
    np.testing.assert_allclose(run_onnx(model, new, tmp_path)[0], expected, atol=1e-5)

    @numba.njit
    def predict_each(predictor, rows, outputs):
        for row in range(len(rows)):
            predictor.predict(rows[row], outputs[row])

    predict_each(pickle.loads(pickle.dumps(model.to_numba())), new, outputs)
    np.testing.assert_allclose(outputs, expected, atol=1e-5)

    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    model.to_c(tmp_path / "model.c")
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "model.c", "-o", "model.so", "-lm"], cwd=tmp_path, check=True)
    outputs, new = np.zeros((50, 1)), np.ascontiguousarray(new)
    for row, out in zip(new, outputs, strict=True):
        ctypes.CDLL(tmp_path / "model.so").model_predict(row.ctypes, out.ctypes)
    np.testing.assert_allclose(outputs, expected, atol=1e-5)


def test_c_and_numba_refuse_text_by_name(classifier, tmp_path):
    for export in (classifier.to_numba, lambda: classifier.to_c(tmp_path / "model.c")):
        with pytest.raises(ValueError, match="the column 'plan' is text"):
            export()
