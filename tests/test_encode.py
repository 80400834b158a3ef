"""Encode: what it makes of each column, however the table is held, and that it learns from training rows alone."""

import datetime
import decimal
import io
import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

import fastnn
from cases import assert_same_weights, regressor
from fastnn import Dense, Encode, Trainer
from fastnn._data import values
from raw_cases import ragged, shop

X, Y = shop()


def trainer(*hidden, **settings):
    return regressor(Encode(), *(hidden or [Dense(16, "relu")]), Dense(1), fastnn.TargetScale(), **settings)


def fitted(table, y=Y, **options):
    (made := trainer()).fit(table, y, **{"epochs": 2} | options)
    return made.model


def columns(table):
    y = np.arange(len(table) if not isinstance(table, dict) else len(next(iter(table.values()))))
    return {column.name: column for column in fitted(table, y, epochs=0).network.encoder.columns}


def as_csv():
    return io.BytesIO(X.to_csv(index=False).encode())


def as_parquet():
    return io.BytesIO(X.to_parquet())


HOLDERS = {
    "pandas csv": lambda: pd.read_csv(as_csv()),
    "pandas csv nullable": lambda: pd.read_csv(as_csv(), dtype_backend="numpy_nullable", parse_dates=["joined"]),
    "pandas arrow": lambda: pd.read_parquet(as_parquet(), dtype_backend="pyarrow"),
    "pandas objects": lambda: X.astype(object),
    "pandas categories": lambda: X.astype(
        {"plan": pd.CategoricalDtype(["unused", *sorted(set(X.plan.dropna()))[::-1]])}
    ),
    "pandas zoned": lambda: X.assign(
        joined=X.joined.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo").dt.as_unit("ns")
    ),
    "polars csv": lambda: pl.read_csv(as_csv()),
    "polars csv dates": lambda: pl.read_csv(as_csv(), try_parse_dates=True),
    "polars parquet": lambda: pl.read_parquet(as_parquet()).with_columns(pl.col("plan").cast(pl.Categorical)),
    "polars zoned": lambda: pl.from_pandas(HOLDERS["pandas zoned"]()),
    "arrow csv": lambda: pyarrow.csv.read_csv(as_csv()),
    "arrow parquet": lambda: pyarrow.parquet.read_table(as_parquet(), read_dictionary=["plan", "country"]),
    "arrow chunks": lambda: pa.Table.from_batches(pa.Table.from_pandas(X).to_batches(70)),
    "arrow batch": lambda: pa.RecordBatch.from_pandas(HOLDERS["pandas zoned"]()),
    "dicts": lambda: X.to_dict("records"),
    "dict of columns": lambda: X.to_dict("list"),
    "array of objects": lambda: X.to_numpy(),
    "lists": lambda: X.to_numpy().tolist(),
}


@pytest.fixture(scope="module")
def model():
    return fitted(X)


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_holder_gives_the_same_model(holder, model):
    table = HOLDERS[holder]()
    assert_same_weights(fitted(table), model)
    np.testing.assert_array_equal(model.predict(table), model.predict(X))
    few = {name: column[:8] for name, column in table.items()} if isinstance(table, dict) else table[:8]
    np.testing.assert_array_equal(model.predict(few), model.predict(X)[:8])


def test_the_summary_says_what_each_column_got(model):
    lines = [" ".join(line.split()) for line in str(model).splitlines()]
    assert lines[1:8] == [
        "price number 16 bins",
        "age number 16 bins, gaps",
        "plan text 4 levels",
        "member number 1 bin, gaps",
        "joined date 16 bins, month, weekday, hour, gaps",
        "customer text ignored: constant, or no level has 5 rows",
        "country text ignored: constant, or no level has 5 rows",
    ]


def test_other_kinds_of_column():
    steps = np.arange(40)
    found = columns(
        {
            "wait": steps.astype("m8[m]"),
            "opens": [datetime.time(hour % 24) for hour in range(40)],
            "closes": [f"{hour % 24:02}:30" for hour in range(40)],
            "day": [datetime.date(2020, 1, 6) + datetime.timedelta(7 * week) for week in range(40)],
            "cost": [decimal.Decimal(step) / 4 for step in range(40)],
            "mixed": [1, "1", 1.0, "a"] * 10,
            "no such day": ["2021-02-30", "2021-02-28"] * 20,
            "nothing": [None, ""] * 20,
            "flat": np.ones(40),
            "only gaps differ": [np.nan, 3.0] * 20,
        }
    )
    assert found["wait"].ramps[0].knots[-1] == 39 * 60
    assert (found["opens"].kind, found["closes"].kind) == ("time of day",) * 2
    assert [ramp.part for ramp in found["day"].ramps] == ["value", "month"]
    assert found["cost"].ramps[0].knots[-1] == 9.75
    assert (found["mixed"].levels, found["no such day"].kind) == (("1", "a"), "text")
    assert [found[name].treatment for name in list(found)[-3:]] == ["ignored: empty", "ignored: constant", "gaps"]


def test_the_parts_of_a_date_are_the_calendars():
    dates = pd.DatetimeIndex(np.random.default_rng(0).integers(-(10**10), 10**11, 20_000).astype("M8[s]"))
    seconds, _ = values.in_seconds(dates.to_numpy())
    for part, expected in (("month", dates.month - 1), ("weekday", dates.day_of_week), ("hour", dates.hour)):
        np.testing.assert_array_equal(values.PARTS[part](seconds), expected)


@pytest.mark.parametrize("seed", range(8))
def test_positions_and_centres_follow_numpy(seed, monkeypatch):
    monkeypatch.setattr("fastnn._encoder.encoder.BLOCK_ROWS", 70)
    monkeypatch.setattr("fastnn._encoder.encoder.TEAM_CELLS", 1)
    rng = np.random.default_rng(seed)
    table = ragged(int(rng.integers(30, 600)), int(rng.integers(1, 40)), seed)
    encoder = fitted(table, np.arange(len(table)), epochs=0).network.encoder
    positions, encoding = encoder.positions(fastnn.model.raw_table(table, "X"), np.dtype(float)), encoder.encoding
    for cell, (index, (_, knots, gap)) in enumerate(encoder.ramps):
        x = table.iloc[:, index].to_numpy()
        expected = np.where(np.isnan(x), gap, np.interp(x, knots, range(len(knots))) if len(knots) else 0)
        np.testing.assert_allclose(positions[:, cell], expected, atol=1e-12)
        inputs = (expected[:, None] - np.arange(max(1, len(knots) - 1))).clip(0, 1)
        np.testing.assert_allclose(encoding.centre[slice(*encoding.starts[cell : cell + 2])], inputs.mean(0))
    for cell, index in enumerate(encoder.texts, len(encoder.ramps)):
        expected = pd.Index(encoder.columns[index].levels).get_indexer(table.iloc[:, index]) + 1
        np.testing.assert_array_equal(positions[:, cell], expected)


def test_a_rare_value_of_a_long_column_is_not_lost_to_sampling():
    flag = np.zeros(100_000)
    flag[777] = 1
    assert columns({"flag": flag})["flag"].ramps[0].knots.tolist() == [0, 1]


@pytest.mark.parametrize("rows", [1, 20])
def test_what_training_did_not_have(rows, model):
    def predicted(**changes):
        return model.predict(X[:rows].assign(**changes))

    for beyond, last in ((np.inf, X.price.max()), (-1e300, X.price.min()), (np.nan, np.sort(X.price)[200])):
        np.testing.assert_allclose(predicted(price=beyond), predicted(price=last), atol=1e-6)
    np.testing.assert_array_equal(predicted(plan="gold"), predicted(plan=7))
    np.testing.assert_array_equal(
        predicted(plan=np.nan, joined=np.nan, age=None), predicted(plan="", joined=pd.NaT, age="")
    )
    assert (predicted(plan="gold") != predicted(plan="basic")).all()
    shuffled = X[:rows].iloc[:, ::-1].drop(columns="customer").assign(extra=[[1]] * rows)
    np.testing.assert_array_equal(model.predict(shuffled), predicted())


def test_numbers_match_levels_by_value():
    codes = ["007", "12", "A"] * 10
    model = fitted({"code": codes}, np.arange(30) % 3)
    np.testing.assert_array_equal(model.predict({"code": [7, 12.0] * 6}), model.predict({"code": codes[:2] * 6}))
    assert columns(pd.DataFrame({"zip": pd.Categorical([501, 99950] * 5)}))["zip"].levels == ("501", "99950")


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.drop(columns="plan"), "lacks the column 'plan'"),
        (
            lambda table: table.assign(price="free"),
            "'price' of X is of the kind 'text', as 'free' is, but was .* 'number'",
        ),
        (lambda table: table.assign(joined=5.0), "'joined' of X is of the kind 'number'"),
        (lambda table: table.assign(plan=[["a"]] * len(table)), "'plan' of X holds a nested value"),
        (lambda table: table.assign(age=1j), "'age' of X holds complex"),
        (lambda table: table.rename(columns={"age": "price"}), "more than one column named 'price'"),
        (lambda table: table.to_numpy()[:, 1:], "X has 6 columns, but the model was fitted on 7"),
        (lambda table: table[:0], "X has no rows"),
    ],
)
def test_a_bad_table_is_refused_by_name(change, message, rows, model):
    with pytest.raises(ValueError, match=message):
        model.predict(change(X[:rows]))


@pytest.mark.parametrize("holder", [pd.DataFrame, pl.DataFrame, pa.table, dict])
@pytest.mark.parametrize("nested", [[1, 2], {"a": 1}])
def test_nested_values_are_refused_in_training(holder, nested):
    with pytest.raises(ValueError, match="'tags' of X holds a nested value"):
        fitted(holder({"n": range(20), "tags": [nested] * 20}), np.arange(20))


@pytest.mark.parametrize("values", [[True, False], np.float32([0.1, 0.7]), [3, 2**40]], ids=str)
def test_categories_that_are_not_text(values):
    frame = pd.DataFrame({"c": pd.Categorical([*values] * 10 + [None] * 5)})
    model, table = fitted(frame, np.arange(25) % 2), pa.table(frame)
    expected = model.predict(frame)
    assert len(np.unique(expected)) == 3
    for form in (table, table.to_pandas(types_mapper=pd.ArrowDtype), table.to_pylist(), {"c": table["c"]}):
        np.testing.assert_array_equal(model.predict(form), expected)
        np.testing.assert_array_equal(fitted(table, np.arange(25) % 2).predict(form), expected)


@pytest.mark.parametrize(
    ("values", "mark"), [(Y, "?"), (Y.astype(str), "NA"), (X.joined.dropna().astype(str), "0000-00-00")]
)
def test_a_column_that_a_mark_would_spoil_is_refused(values, mark):
    with pytest.raises(ValueError, match=f"'c' of X holds numbers or dates, but for '{re.escape(mark)}'"):
        columns({"c": [*values, mark]})
    assert columns({"id": Y.astype(str)})["id"].treatment.startswith("ignored")


def test_periods_and_long_identifiers():
    assert columns(pd.DataFrame({"day": pd.period_range("2020-01-01", periods=50)}))["day"].kind == "date"
    assert columns(pa.table({"id": [None, *range(2**60 + 1, 2**61, 2**55)]}))["id"].treatment == "16 bins, gaps"


def test_names_are_never_passed_over():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 3)))
    with pytest.raises(ValueError, match="lacks the column '2'"):
        fitted(frame[[1, 2]]).predict(frame[[0, 1]])
    with pytest.raises(ValueError, match="dict of dicts"):
        fitted(frame.to_dict())
    model, backwards = fitted(X), X[:20].iloc[:, ::-1]
    for rows in (list(backwards.itertuples()), [row for _, row in backwards.iterrows()]):
        np.testing.assert_array_equal(model.predict(rows), model.predict(X[:20]))


def test_a_scorer_gets_its_rows_of_a_dict_of_columns():
    scoring = {"rows": lambda model, X, y: len(X["price"])}
    assert fastnn.cross_validate(trainer(), X.to_dict("list"), Y, folds=2, epochs=1, scoring=scoring).mean == 200


def test_a_nested_value_after_text_is_refused_too():
    with pytest.raises(ValueError, match="'tags' of X holds a nested value"):
        fitted(pd.DataFrame({"tags": ["a"] * 19 + [(1, 2)]}), np.arange(20))


def test_where_it_may_stand(model):
    for layers in ([Dense(2), Encode()], [Encode(), fastnn.Dropout(0.1)], [Encode(), fastnn.Standardize()]):
        with pytest.raises(ValueError, match="Encode"):
            fastnn.Sequential(layers)
    unfitted = trainer()
    for call in (unfitted.model.predict, lambda X: unfitted.step(X, Y), lambda X: unfitted.evaluate(X, Y)):
        with pytest.raises(ValueError, match="Encode is not fitted"):
            call(X)
    for call in (model.input_gradient, lambda X: model.predict(X, layer=0), lambda X: model[:1]):
        with pytest.raises(ValueError, match="Encode"):
            call(X)
    np.testing.assert_array_equal(model[:2].predict(X), model.predict(X, layer=1))


def test_an_array_of_the_cells_width_is_still_encoded():
    rows = 1e6 * np.random.default_rng(0).normal(size=(40, 3))
    ours, reference = trainer(), trainer(device="numpy")
    for each in (ours, reference):
        each.fit(rows, rows[:, 0], epochs=1)
        for _ in range(3):
            each.step(rows[:2], rows[:2, 0])
    for _ in range(2):
        np.testing.assert_allclose(
            ours.model.predict(rows[:1]), reference.model.predict(rows[:1], device="numpy"), 1e-4
        )


def test_only_training_rows_are_learned_from():
    table = pd.DataFrame({"x": np.arange(60.0), "word": ["a", "b"] * 25 + ["held out"] * 10})
    y, kept = np.arange(60.0), np.arange(60) < 50
    ensemble = fastnn.Ensemble(trainer(), folds=[(kept, ~kept)]).fit(table, y, epochs=1)
    apart = fitted(table[kept], y[kept], validation=(table[~kept], y[~kept]))
    for model in (ensemble.models[0], apart, fitted(table, y, sample_weight=kept)):
        x, word = model.network.encoder.columns
        assert (x.ramps[0].knots[-1], word.levels) == (49, ("a", "b"))


def test_a_search_scores_as_separate_fits_do():
    folds = [(np.arange(400) % 2 == side, np.arange(400) % 2 != side) for side in (0, 1)]
    result = fastnn.cross_validate(trainer(), X, Y, folds=folds, epochs=3)
    for score, (kept, held) in zip(result.scores, folds, strict=True):
        (alone := trainer()).fit(X[kept], Y[kept], epochs=3)
        assert score == pytest.approx(alone.evaluate(X[held], Y[held])["r2"], abs=1e-6)
    search = fastnn.grid_search(
        lambda bins: regressor(Encode(bins), Dense(1)), {"bins": [1, 8]}, pl.from_pandas(X), Y, epochs=60, folds=2
    )
    assert search.best_params == {"bins": 8}
    assert search.best_model.predict(X).shape == (400, 1)


def test_a_frozen_first_layer_keeps_its_encoder(model):
    copy = pickle.loads(pickle.dumps(model))
    copy.freeze(1)
    ensemble = fastnn.Ensemble(Trainer(copy, "mse", "adam"), 2).fit(*shop(seed=1), epochs=1)
    np.testing.assert_array_equal(ensemble.models[1].predict(X, layer=1), model.predict(X, layer=1))


def test_a_checkpoint_resumes_bit_for_bit_on_any_threads(tmp_path, whole_teams):
    whole, part = (trainer(Dense(70, "relu"), fastnn.BatchNorm(), threads=threads) for threads in (1, 3))
    whole.fit(X, Y, epochs=4, validation=0.2)
    part.fit(X, Y, epochs=2, validation=0.2)
    part.save(tmp_path / "run")
    (part := Trainer.load(tmp_path / "run", threads=2)).fit(X, Y, epochs=2, validation=0.2)
    assert_same_weights(whole.model, part.model)
    assert {2, 3} <= set(whole_teams)


def test_rare_levels_stay_out_of_the_file(tmp_path):
    fitted(X.assign(plan=X.plan.mask(X.index < 4, "Ada's own"))).save(tmp_path / "model")
    content = (tmp_path / "model").read_bytes()
    assert b"basic" in content
    assert b"Ada" not in content
    assert b"c0-1" not in content
