"""Scorers: by epoch, for stopping, in the searches and in the estimators."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, make_scorer, roc_auc_score

import fastnn
from cases import assert_same_weights, regressor
from fastnn import Adam, Dense

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 6))
y = (X[:, 0] * X[:, 1] + rng.normal(size=300) / 2 > 0).astype(int)
TRAINING, VALIDATION = (X[:200], y[:200]), (X[200:], y[200:])
STOPPING = {"validation": VALIDATION, "monitor": "val_roc_auc", "patience": 5}


def binary(**settings):
    return regressor(
        Dense(16, "relu"), Dense(1, "sigmoid"), loss="binary_cross_entropy", optimizer=Adam(0.03), **settings
    )


def mean_output(model, X, y):
    assert X.shape == (len(y), 6)
    return model.predict_proba(X[::-1])[:, 1].mean()


@pytest.mark.parametrize("validation", [None, VALIDATION])
def test_metrics_are_those_of_each_epochs_weights_and_change_nothing(validation, device):
    trainer, plain, seen = binary(device=device), binary(device=device), []

    def check(epoch):
        p = trainer.model(TRAINING[0])[:, 0]
        own = {
            "roc_auc": roc_auc_score(TRAINING[1], p),
            "score": f1_score(TRAINING[1], p > 0.5),
            "mean_output": p.mean(),
        }
        assert {name: epoch.metrics[name] for name in own} == pytest.approx(own, 1e-5)
        seen.append(epoch.metrics)

    metrics, options = (
        ["roc_auc", make_scorer(f1_score), mean_output],
        {"epochs": 3, "patience": 9, "validation": validation},
    )
    history, losses = (
        trainer.fit(*TRAINING, metrics=metrics, callbacks=[check], **options),
        plain.fit(*TRAINING, **options),
    )
    assert history == losses | {name: [each[name] for each in seen] for name in seen[0]}
    assert ("val_roc_auc" in history) == bool(validation)
    assert_same_weights(trainer.model, plain.model)


def test_patience_watches_the_monitor_and_resumes_with_it(tmp_path):
    trainer = binary()
    history = trainer.fit(*TRAINING, epochs=200, **STOPPING)
    scores = history["val_roc_auc"]
    assert history.best_epoch == np.argmax(scores) + 1 == len(scores) - 5
    assert roc_auc_score(VALIDATION[1], trainer.model(VALIDATION[0])) == pytest.approx(max(scores))

    def save(epoch):
        if epoch.number == len(scores) - 2:
            epoch.trainer.save(tmp_path / "checkpoint")

    binary().fit(*TRAINING, epochs=200, callbacks=[save], **STOPPING)
    resumed = fastnn.Trainer.load(tmp_path / "checkpoint")
    assert resumed.fit(*TRAINING, epochs=200, **STOPPING)["val_roc_auc"] == scores[-2:]
    assert_same_weights(resumed.model, trainer.model)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"monitor": "roc_auc"}, "give patience"),
        ({"metrics": ["auc"]}, "auc"),
        ({"metrics": [f1_score]}, "make_scorer"),
        ({"monitor": "auc", "patience": 1}, "auc"),
        ({"metrics": {"loss": "accuracy"}}, "cannot be named"),
    ],
)
def test_a_bad_metric_is_refused_before_training(options, cause):
    with pytest.raises(ValueError, match=cause):
        (trainer := binary()).fit(X, y, epochs=1, **options)
    assert trainer.epochs_trained == 0


def test_several_scorers_give_what_each_gives_alone():
    options = {"folds": 3, "epochs": 9, "validation": 0.2, "monitor": "f1", "patience": 2}
    result = fastnn.cross_validate(binary(), X, y, scoring=["roc_auc", "accuracy"], **options)
    for name, scores in result.by_metric.items():
        assert (scores == fastnn.cross_validate(binary(), X, y, scoring=name, **options).scores).all()
    assert list(result.table[0]) == ["fold", "score", "accuracy", "epochs"]
    assert "val_f1" in result.histories[0]


def test_epochs_can_be_searched():
    search = fastnn.grid_search(binary, {"epochs": [1, 15]}, X, y, folds=3, scoring={"auc": "roc_auc", "f": "f1"})
    assert (search.metric, search.best_params, search.best_trainer.epochs_trained) == ("auc", {"epochs": 15}, 15)
    alone = fastnn.cross_validate(binary(), X, y, folds=3, epochs=1, scoring="f1")
    assert search.table[1]["mean_f"] == alone.mean
    with pytest.raises(ValueError, match="not both"):
        fastnn.grid_search(binary, {"epochs": [1, 2]}, X, y, epochs=3)
    given = []
    fastnn.grid_search(lambda epochs: given.append(epochs) or binary(), {"epochs": [1, 2]}, X, y, folds=2)
    assert given == [1, 2]


def test_an_estimator_stops_on_a_scorer_of_its_own_labels():
    labels, scorer = np.array(["ham", "spam"])[y], make_scorer(f1_score, pos_label="ham")
    estimator = fastnn.MLPClassifier(learning_rate_init=0.03, early_stopping=True, stop_on=scorer, random_state=0)
    estimator.fit(X[:200], labels[:200], X_val=X[200:], y_val=labels[200:])
    assert scorer(estimator, X[200:], labels[200:]) == max(estimator.validation_scores_) > 0.6


@pytest.mark.parametrize("extras", [{}, {"dropout": 0.1, "batch_norm": True}])
def test_an_estimator_hands_over_a_copy_of_its_network(extras):
    frame = pd.DataFrame(X, columns=list("abcdef"))
    estimator = fastnn.MLPClassifier((7, 5), tol=1, n_iter_no_change=2, **extras).fit(frame, y)
    model, expected = estimator.to_sequential(), estimator.predict_proba(frame)[:, 1:]
    estimator.coefs_[0][...] = 0
    np.testing.assert_allclose(model(frame), expected, 1e-12)
    assert len(model.layers) == (9 if extras else 3)
    with pytest.raises(ValueError, match="order"):
        model(frame.iloc[:, ::-1])
