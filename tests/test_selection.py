import copy
import pickle
import tracemalloc

import matplotlib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numba.core import event
from sklearn import metrics
from sklearn.datasets import load_iris
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

from cases import assert_same_weights, classifier, examples, interrupted, last_layer, regressor
from fastnn import (
    SGD,
    BatchNorm,
    Dense,
    DivergenceError,
    Dropout,
    Ensemble,
    Standardize,
    TargetScale,
    cross_validate,
    grid_search,
)
from fastnn._backends import cpu
from fastnn.selection.folds import make_folds

X, y = load_iris(return_X_y=True)
FOLDS = list(KFold(3, shuffle=True, random_state=0).split(X))
EVERYTHING = {"epochs": 40, "validation": 0.25, "patience": 2, "class_weight": "balanced"}


def build(units=8, rate=0.1, **settings):
    return classifier(
        Standardize(), Dense(units, "relu"), BatchNorm(), Dropout(0.1), optimizer=SGD(rate), batch_size=16, **settings
    )


def test_each_fold_equals_training_alone_and_the_trainer_is_untouched(device):
    trainer, weights = build(device=device), np.random.default_rng(0).uniform(size=150)
    trainer.fit(X * 7, y, epochs=1)
    before = trainer.model.get_weights()
    result = cross_validate(trainer, X, y, folds=FOLDS, sample_weight=weights, **EVERYTHING)
    for (trained, scored), score, history in zip(FOLDS, result.scores, result.histories, strict=True):
        alone = build(device=device)
        assert alone.fit(X[trained], y[trained], sample_weight=weights[trained], **EVERYTHING) == history
        assert alone.evaluate(X[scored], y[scored])["accuracy"] == score
    assert len({len(history["loss"]) for history in result.histories}) > 1
    assert (result.mean, result.std) == (np.mean(result.scores), np.std(result.scores))
    assert_same_weights(trainer.model, before)


def test_nothing_leaks_from_the_scored_rows():
    _, scored = FOLDS[0]
    spoiled_X, spoiled_y = X.copy(), y.copy()
    spoiled_X[scored], spoiled_y[scored] = 1000, 0
    clean, spoiled = (
        Ensemble(build(), folds=FOLDS).fit(*data, **EVERYTHING).models for data in ((X, y), (spoiled_X, spoiled_y))
    )
    assert_same_weights(clean[0], spoiled[0])
    assert not np.array_equal(clean[1].predict(X), spoiled[1].predict(X))


def test_a_search_ranks_its_candidates_and_refits_the_best():
    grid = {"units": [2, 20], "rate": [1e-5, 0.1]}
    search = grid_search(build, grid, pd.DataFrame(X, columns=list("abcd")), y, folds=3, **EVERYTHING)
    frame = pd.DataFrame(search.table)
    assert frame["rank"].tolist() == [1, 2, 3, 4]
    assert frame["mean"].is_monotonic_decreasing
    for row in search.table:
        scores = cross_validate(build(row["units"], row["rate"]), X, y, folds=3, **EVERYTHING).scores
        assert [row[f"fold_{fold}"] for fold in range(3)] == scores.tolist()
    assert search.best_params["rate"] == 0.1
    alone = build(**search.best_params)
    alone.fit(X, y, **EVERYTHING)
    assert_same_weights(search.best_model, alone.model)
    assert str(pickle.loads(pickle.dumps(search))).split()[:4] == ["rank", "rate", "units", "mean"]
    with pytest.raises(ValueError, match="another order"):
        search.best_model.predict(pd.DataFrame(X, columns=list("bacd")))


def test_results_do_not_depend_on_threads():
    tables = [
        grid_search(build, {"units": [3, 40, 9]}, X, y, threads=count, scoring="neg_log_loss", **EVERYTHING).table
        for count in (1, 2, 5)
    ]
    assert tables[0] == tables[1] == tables[2]


def test_the_longest_fits_start_first(monkeypatch):
    widths, open_session = [], cpu.Backend.open
    monkeypatch.setattr(
        cpu.Backend,
        "open",
        lambda self, *data: widths.append(self.architecture.taps[1].width) or open_session(self, *data),
    )
    grid_search(build, {"units": [20, 90, 50]}, X, y, folds=2, epochs=1, threads=1)
    assert list(dict.fromkeys(widths)) == [90, 50, 20]


def linear(rate):
    return regressor(Standardize(), Dense(1), TargetScale(), optimizer=SGD(rate))


def test_a_candidate_that_diverges_is_reported_and_ranked_last():
    search = grid_search(linear, {"rate": [50, 0.1, 1e-9]}, X, y, epochs=30)
    assert [row["rate"] for row in search.table] == [0.1, 1e-9, 50]
    assert np.isnan(search.table[-1]["mean"])
    assert "diverged in epoch" in search.table[-1]["diverged"]
    with pytest.raises(DivergenceError, match="every candidate"):
        grid_search(linear, {"rate": [50]}, X, y, epochs=30)
    with pytest.raises(DivergenceError, match="in fold 0"):
        cross_validate(linear(50), X, y, epochs=30)


def test_a_winner_that_diverges_on_all_rows_gives_way():
    late = {"late": lambda step: np.where(step < 90, 0.1, 1e6), "slow": 1e-3}
    search = grid_search(lambda rate: linear(late[rate]), {"rate": list(late)}, X, y, folds=2, epochs=30)
    assert search.best_params == {"rate": "slow"}
    assert "on all rows" in search.table[-1]["diverged"]


@pytest.mark.parametrize(
    ("loss", "outputs", "scoring", "expected"),
    [
        ("mse", 2, None, metrics.r2_score),
        ("mse", 1, "neg_mean_absolute_error", lambda y, p: -metrics.mean_absolute_error(y, p)),
        ("binary_cross_entropy", 1, "roc_auc", metrics.roc_auc_score),
        ("binary_cross_entropy", 3, None, lambda y, p: np.mean(y == (p > 0.5))),
        ("binary_cross_entropy", 3, "f1_macro", lambda y, p: metrics.f1_score(y, p > 0.5, average="macro")),
        ("cross_entropy", 3, "neg_log_loss", lambda y, p: -metrics.log_loss(y, p)),
        (
            "cross_entropy",
            3,
            lambda model, X, y: np.mean(model.predict(X.copy()) == y),
            lambda y, p: np.mean(p.argmax(1) == y),
        ),
    ],
)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
def test_scorers_and_splitters(loss, outputs, scoring, expected, form):
    X, y = examples(90, 4, outputs, loss)
    trainer = regressor(last_layer(loss, outputs), loss=loss, dtype="float64")
    result = cross_validate(trainer, form(X), y, folds=TimeSeriesSplit(2), epochs=2, scoring=scoring)
    trainer.fit(X[:60], y[:60], epochs=2)
    assert result.scores[1] == pytest.approx(expected(y[60:], trainer.model.predict(X[60:])))


def test_default_folds_are_shuffled_stratified_and_keep_groups():
    scored = []
    cross_validate(
        build(), X, y, folds=5, epochs=1, scoring=lambda model, X, y: scored.append(np.bincount(y).tolist()) or 0
    )
    assert scored == [[10, 10, 10]] * 5
    assert np.ptp(make_folds(5, X, y, False, None, 0)[0].scored) > 100
    groups = np.arange(150) % 7
    for folds in (3, GroupKFold(3)):
        for fold in make_folds(folds, X, y, True, groups, 0):
            assert not set(groups[fold.scored]) & set(groups[fold.training_rows(150)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"folds": 1}, "folds must be at least 2"),
        ({"folds": "five"}, "folds must be a number"),
        ({"folds": [([0, 1], [150])]}, "row numbers from 0 to 149"),
        ({"folds": [([0, 1], [1])]}, "rows that it trains on"),
        ({"folds": iter([])}, "folds is empty"),
        ({"scoring": "sharpness"}, "not a valid scoring"),
        ({"validation": (X, y)}, "must be a fraction"),
        ({"y": y + 1}, "labels must be 0, 1 or 2"),
        ({"trainer": build().model}, "expected a fastnn.Trainer"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cross_validate(**{"trainer": build(), "X": X, "y": y, "epochs": 1} | arguments)


def test_ctrl_c_and_a_failing_scorer_stop_every_fit():
    """Either search would run for hours."""
    with interrupted(0.3):
        grid_search(build, {"units": [5, 6]}, X, y, epochs=10**8, threads=3)
    with pytest.raises(ZeroDivisionError):
        cross_validate(build(), X, y, folds=FOLDS * 1000, epochs=20_000, threads=3, scoring=lambda *_: 1 / 0)


def test_one_bar_covers_the_search(capsys):
    grid_search(build, {"units": [2, 3]}, X, y, folds=3, epochs=2, progress=True)
    shown = capsys.readouterr().err
    assert "6.0/6 fits" in shown
    assert shown.count("\n") == 1


def test_memory_does_not_grow_with_candidates_and_nothing_compiles():
    X, y = examples(3000, 100, 3, "cross_entropy")

    def peak(candidates):
        tracemalloc.start()
        try:
            grid_search(
                build, {"units": [64], "rate": np.linspace(0.01, 0.1, candidates)}, X, y, folds=2, epochs=1, threads=1
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    with event.install_recorder("numba:compile") as compiled:
        assert peak(250) - peak(5) < 245 * 5000  # one network's parameters are 30,000 bytes
    assert not compiled.buffer


def test_an_ensemble_gives_its_members_mean_and_spread():
    ensemble = Ensemble(build(), members=4).fit(X, y, epochs=3)
    third = build(seed=2)
    third.fit(X, y, epochs=3)
    assert_same_weights(ensemble.models[2], third.model)
    outputs = [model.predict(X) for model in ensemble.models]
    np.testing.assert_allclose(
        copy.deepcopy(ensemble).predict(X, return_std=True), [np.mean(outputs, 0), np.std(outputs, 0)], atol=1e-6
    )
    with pytest.raises(ValueError, match="not fitted"):
        Ensemble(build()).predict(X)


def test_plots_show_the_scores_and_keep_users_text():
    matplotlib.use("agg")
    result = cross_validate(build(), X, y, folds=3, epochs=2)
    assert result.plot().lines[-1].get_ydata().tolist() == result.scores.tolist()
    ax = grid_search(lambda name: build(), {"name": [r"$\nonsense$"]}, X, y, epochs=1).plot()
    ax.figure.canvas.draw()
    assert ax.get_yticklabels()[0].get_text() == r"name=$\nonsense$"
