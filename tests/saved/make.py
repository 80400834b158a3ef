"""Writes one of each thing that users save or pickle, with whichever fastnn is installed.

    python tests/saved/make.py tests/saved/v3

Run it once for each version of the format, and keep what it writes for good. `figures.json` in the
folder says how each object behaved before it was written, and test_releases.py expects that of the file.

A file's name starts with its kind, which chooses the function that observes it. Old folders depend on
those functions and on the data here, so an observer may gain a figure at its end but must not change one.
"""

import contextlib
import copy
import dataclasses
import json
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import fastnn
from fastnn import SGD, Adam, BatchNorm, Dense, Dropout, MinMax, RMSprop, Sequential, Standardize, TargetScale, Trainer

FIGURES = "figures.json"
COLUMNS = ["a", "b", "c"]
_stream = np.random.RandomState(0)  # which NumPy promises never to change
X = (_stream.normal(size=(24, 3)) * [1, 2, 0.5] + [0, 1, -1]).round(3)
Y = (X[:, :2] - X[:, 2:] + _stream.normal(size=(24, 2))).round(3)
LABELS = np.argsort(np.argsort(Y[:, 0])) // 8
FRAME = pd.DataFrame(X, columns=COLUMNS)
ROWS = X[:3] + 0.25
RAW = [
    {
        "size": a if a > -1 else None,
        "kind": "xyz"[label],
        "day": f"2021-{1 + row % 12:02}-{1 + row:02}",
        "id": f"r{row}",
    }
    for row, (a, label) in enumerate(zip(X[:, 0].tolist(), LABELS[::-1], strict=True))
]


# What is kept.


def trainer(*layers, optimizer="adam", loss="mse", dtype="float32", inputs=None, epochs=2, rows=X, **settings):
    model = Sequential(layers or [Dense(4, "tanh"), Dense(2)], inputs=inputs, seed=3, dtype=dtype)
    made = Trainer(model, loss, optimizer, **{"batch_size": 8} | settings)
    if epochs:
        made.fit(rows, targets(made), epochs=epochs)
    return made


def targets(trainer):
    return LABELS if trainer.loss == "cross_entropy" else Y


def trainers():
    scaled = Standardize(), Dense(4, "gelu", l1=1e-3, l2=1e-2), Dense(2), TargetScale()
    normalized = Dense(4, bias=False), BatchNorm(momentum=0.9), fastnn.Activation("tanh"), Dense(2)
    noisy = Dense(6, fastnn.RandomizedReLU(0.1, 0.4)), Dropout(0.3), Dense(2)
    given = MinMax([-3, -4, -2], [3, 6, 1]), Dense(2, init="he_normal"), TargetScale([1, 2], [2, 3])
    frozen = Dense(4, "tanh", trainable=False), Dense(2)
    pretrained = trainer(*frozen, optimizer=Adam(0.05, weight_decay=0.1), epochs=0)
    pretrained.model.set_weights(trainer(optimizer=Adam(0.05)).model.get_weights())
    pretrained.fit(X, Y, epochs=2)
    return {
        "unbuilt": trainer(*scaled, epochs=0),
        "untrained": trainer(inputs=3, epochs=0, optimizer=Adam(0.05)),
        "sgd": trainer(optimizer=SGD(0.05), batch_size=1, shuffle=False),
        "momentum": trainer(optimizer=SGD(0.05, momentum=0.9, nesterov=True), dtype="float64", loss="huber"),
        "rmsprop": trainer(optimizer=RMSprop(0.02, rho=0.8), loss=fastnn.Quantile(0.8), batch_size=None),
        "schedule": trainer(optimizer=Adam(fastnn.WarmUp(fastnn.CosineDecay(0.05, 20), 4))),
        "frozen": pretrained,
        "scalers": trainer(*scaled, optimizer=Adam(0.05), dtype="float64"),
        "given-scalers": trainer(*given, optimizer=SGD(fastnn.StepDecay(0.1, 4, 0.5))),
        "dropout": trainer(*noisy, optimizer=Adam(0.05)),
        "batch-norm": trainer(*normalized, optimizer=Adam(0.05)),
        # The second layer has so few units for its inputs that it is held transposed.
        "narrow": trainer(Dense(37, "tanh"), Dense(2), optimizer=Adam(0.02)),
        "columns": trainer(MinMax(), Dense(3, "softmax"), optimizer=Adam(0.05), loss="cross_entropy", rows=FRAME),
        "blocks": trainer(optimizer=SGD(0.05), shuffle="blocks"),
    }


def stopping_fit(trainer, **arguments):
    return trainer.fit(X[:16], Y[:16], validation=(X[16:], Y[16:]), patience=3, **arguments)


def in_mid_fit():
    """The trainer that a `Checkpoint` held in the middle of a fit with patience."""
    kept = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run")
        callbacks = [fastnn.Checkpoint(path), lambda epoch: kept.append(Trainer.load(path))]
        stopping_fit(trainer(optimizer=Adam(0.05), epochs=0), epochs=4, callbacks=callbacks)
    return kept[2]


def estimator_data(estimator):
    rows = FRAME if hasattr(estimator, "feature_names_in_") else X
    last = estimator[-1] if isinstance(estimator, Pipeline) else estimator
    if isinstance(last, fastnn.MLPRegressor):
        return rows, Y
    multilabel = getattr(last, "out_activation_", None) == "logistic"
    return rows, (Y > 1).astype(int) if multilabel else np.array(["x", "y", "z"])[LABELS]


def estimators():
    shared = {"hidden_layer_sizes": (4,), "max_iter": 4, "batch_size": 8, "learning_rate_init": 0.05, "random_state": 0}

    def classifier(**parameters):
        return fastnn.MLPClassifier(**shared | parameters)

    def regressor(**parameters):
        return fastnn.MLPRegressor(**shared | parameters)

    def fitted(estimator):
        return estimator.fit(*estimator_data(estimator))

    return {
        "unfitted": classifier(activation=fastnn.LeakyReLU(0.1), class_weight="balanced"),
        "adam": classifier().fit(FRAME, estimator_data(classifier())[1]),
        "float32": regressor(hidden_layer_sizes=(37,), loss="huber").fit(X.astype(np.float32), Y),
        # No epoch gains as much as tol, so the rate has been lowered by the end.
        "adaptive": fitted(regressor(solver="sgd", learning_rate="adaptive", tol=10, n_iter_no_change=1)),
        "lbfgs": fitted(regressor(solver="lbfgs", activation="tanh")),
        "early-stopping": fitted(regressor(early_stopping=True, validation_fraction=0.25)),
        "batch-norm": fitted(classifier(batch_norm=True)),
        "dropout": fitted(regressor(dropout=0.3)),
        "multilabel": classifier().fit(X, (Y > 1).astype(int)),
        "pipeline": fitted(make_pipeline(StandardScaler(), classifier())),
    }


def divergence():
    try:
        trainer(Dense(2), optimizer=SGD(1e20))
    except fastnn.DivergenceError as error:
        return error
    raise AssertionError("it did not diverge")


def fixtures():
    """Each file's name, and a separate object to write there."""
    for suffix in ("safetensors", "pickle"):
        for name, made in trainers().items():
            yield f"trainer-{name}.{suffix}", made
        for name, made in trainers().items():
            if name not in ("sgd", "momentum", "rmsprop", "schedule", "blocks"):  # which differ only as trainers
                yield f"model-{name}.{suffix}", made.model
        yield f"arrow-model.{suffix}", trainer(rows=pa.table(dict(zip(COLUMNS, X.T, strict=True)))).model
    yield "trainer-scalers.joblib", trainers()["scalers"]
    yield "checkpoint-patience.safetensors", in_mid_fit()
    yield "trainer-residual.safetensors", trainer(fastnn.Residual([fastnn.LayerNorm(), Dense(3, "silu")]), Dense(2))
    yield "trainer-lbfgs.safetensors", trainer(optimizer=fastnn.LBFGS(3), dtype="float64", epochs=5)
    for suffix in ("safetensors", "pickle"):
        own = {"loss": lambda output, y: np.log1p((output - y)[:, ::-1] ** 2), "optimizer": Adam(0.05, clip_norm=0.1)}
        yield f"trainer-functions.{suffix}", trainer(Dense(4, lambda z: z + np.sin(z) ** 2), Dense(2), **own)

        yield f"trainer-encode.{suffix}", trainer(fastnn.Encode(4), Dense(4, "tanh"), Dense(2), optimizer=Adam(0.05))
        yield (
            f"tabular-classes.{suffix}",
            fastnn.TabularClassifier(class_weight={"x": 2}, random_state=0).fit(RAW, list("xyz" * 8)),
        )
        yield f"tabular-numbers.{suffix}", fastnn.TabularRegressor(coverage=0.5, random_state=0).fit(RAW, Y[:, 0])
    yield "predictor-encode.pickle", trainer(fastnn.Encode(4), Dense(2)).model.to_numba()

    for name, made in estimators().items():
        yield f"estimator-{name}.pickle", made
    for name in ("adam", "batch-norm", "pipeline"):
        yield f"estimator-{name}.joblib", estimators()[name]

    def template(rate=0.05):
        return trainer(Standardize(), Dense(4, "tanh"), Dense(2), optimizer=Adam(rate), epochs=0)

    yield "ensemble-unfitted.pickle", fastnn.Ensemble(template(), members=2)
    yield "ensemble-members.pickle", fastnn.Ensemble(template(), members=2).fit(FRAME, Y, epochs=2)
    yield "ensemble-folds.pickle", fastnn.Ensemble(template(), folds=3).fit(X, Y, epochs=2)
    yield "ensemble-folds.safetensors", fastnn.Ensemble(template(), folds=3).fit(X, Y, epochs=2)
    yield "ensemble-splitter.pickle", fastnn.Ensemble(template(), folds=KFold(2)).fit(X, Y, epochs=2)

    for name in ("sgd", "scalers", "given-scalers", "batch-norm", "narrow", "columns", "dropout"):
        yield f"predictor-{name}.pickle", trainers()[name].model.to_numba()

    folds = fastnn.cross_validate(template(), X, Y, folds=3, epochs=3, validation=0.25, patience=1)
    search = fastnn.grid_search(template, {"rate": [0.01, 0.05]}, X, Y, folds=2, epochs=2)
    yield "history-patience.pickle", stopping_fit(template(0.3), epochs=20)
    yield "folds-result.pickle", folds
    yield "table-folds.pickle", folds.table
    yield "table-search.pickle", search.table
    yield "search-result.pickle", search
    yield "callback-checkpoint.pickle", fastnn.Checkpoint("run.safetensors", every=2)
    yield "error-divergence.pickle", divergence()


# How each kind is observed. An observer may train the object that it is given.


def described(value):
    if isinstance(value, tuple):
        return [described(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    fields = {field.name: described(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return {"type": type(value).__name__, **fields}


def attributes(kept, names):
    return {name: copy.deepcopy(described(getattr(kept, name))) for name in names.split() if hasattr(kept, name)}


def has(model, *kinds):
    return any(isinstance(getattr(layer, "activation", layer), kinds) for layer in model.layers)


def refuses(predict, rows):
    try:
        predict(rows)
    except ValueError:
        return True
    return False


def model_as_it_is(model):
    figures = attributes(model, "inputs seed") | {"dtype": model.dtype.name, "layers": [*map(described, model.layers)]}
    if model.inputs:
        figures["predictions"] = model.predict(ROWS)
        figures["refuses"] = [refuses(model.predict, FRAME[names]) for names in (COLUMNS, COLUMNS[::-1])]
    return figures


def observe_model(model):
    figures = model_as_it_is(model)
    if not has(model, Dropout, fastnn.RandomizedReLU):  # the noise under a new trainer is not part of the format
        loss = "cross_entropy" if getattr(model.layers[-1], "activation", None) == "softmax" else "mse"
        fresh = Trainer(model, loss, SGD(0.1), batch_size=None)
        figures["losses"] = fresh.fit(X, targets(fresh), epochs=3)["loss"]
    return figures


def observe_arrow(model):
    return {"predictions": model.predict(ROWS)}


def observe_trainer(trainer):
    model, y = trainer.model, targets(trainer)
    figures = attributes(trainer, "loss optimizer batch_size shuffle device threads precision epochs_trained")
    figures["model"] = model_as_it_is(model)
    if model.inputs:
        figures["step_losses"] = [trainer.step(X[rows], y[rows]) for rows in (slice(8), slice(8, 16))]
        figures["after_steps"] = model.predict(ROWS)
    figures["losses"] = trainer.fit(X, y, epochs=2)["loss"]
    if not has(model, BatchNorm):  # the statistics that a fit leaves are not part of the format
        figures["after_a_fit"] = model.predict(ROWS)
    return figures


def observe_checkpoint(trainer):
    figures = {"epochs_trained": trainer.epochs_trained, "history": observe_history(stopping_fit(trainer, epochs=5))}
    return figures | {"after_a_fit": trainer.model.predict(ROWS)}


FITTED = """classes_ feature_names_in_ n_features_in_ n_outputs_ n_layers_ out_activation_ n_iter_ t_ loss_ best_loss_
    loss_curve_ validation_scores_ best_validation_score_ validation_loss_curve_ intercepts_"""


def observe_estimator(estimator):
    last, (rows, y) = estimator[-1] if isinstance(estimator, Pipeline) else estimator, estimator_data(estimator)
    predict = getattr(estimator, "predict_proba", estimator.predict)
    figures = {"parameters": {name: described(value) for name, value in last.get_params().items()}}
    figures |= attributes(last, FITTED)
    if hasattr(last, "coefs_"):
        figures |= {"predictions": predict(rows[:3]), "answers": estimator.predict(rows[:3])}
        figures["dtype"] = last.coefs_[0].dtype.name
        if hasattr(estimator, "partial_fit") and not last.early_stopping:
            estimator.partial_fit(rows, y)
            figures["after_partial_fit"] = predict(rows[:3])
    if not (last.dropout or last.batch_norm):  # a fit's masks and statistics are not part of the format
        last.set_params(warm_start=True)
        estimator.fit(rows, y)
        figures["after_a_fit"] = predict(rows[:3])
    return figures


def observe_tabular(estimator):
    """What a new fit gives is not part of the format."""
    methods = [name for name in ("predict", "predict_proba", "predict_interval") if hasattr(estimator, name)]
    figures = {name: getattr(estimator, name)(RAW[:6]) for name in methods}
    return figures | attributes(estimator, "classes_ feature_names_in_") | {"parameters": estimator.get_params()}


def observe_ensemble(ensemble):
    figures = {"members": [model_as_it_is(model) for model in ensemble.models]}
    if ensemble.models:
        figures["mean_and_std"] = ensemble.predict(ROWS, return_std=True)
    return figures | {"after_a_fit": ensemble.fit(X, Y, epochs=3).predict(ROWS, return_std=True)}


def observe_predictor(predictor):
    outputs = np.empty((len(ROWS), predictor.outputs))
    for row, out in zip(ROWS, outputs, strict=True):
        predictor.predict(row, out)
    return attributes(predictor, "inputs outputs") | {"predictions": outputs}


def observe_history(history):
    return {"is_history": isinstance(history, fastnn.History), "best_epoch": history.best_epoch, **history}


def observe_table(table):
    return {"rows": list(table), "printed_heading": repr(table).splitlines()[0].split()}


def observe_folds(result):
    histories = [observe_history(history) for history in result.histories]
    return attributes(result, "metric scores mean std") | {"histories": histories, "table": observe_table(result.table)}


def observe_search(search):
    figures = attributes(search, "metric best_params best_score") | {"table": observe_table(search.table)}
    return figures | {"predictions": search.best_model.predict(ROWS), "trainer": observe_trainer(search.best_trainer)}


def observe_callback(callback):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        trainer(epochs=0).fit(X, Y, epochs=4, callbacks=[callback])
        saved_at = Trainer.load(callback.path).epochs_trained
    return {"name": Path(callback.path).name, "every": callback.every, "saved_at": saved_at}


def observe_error(error):
    return {"is_divergence": isinstance(error, fastnn.DivergenceError), "message": str(error)}


def kind(name):
    return name.partition("-")[0]


def observe(name, kept):
    """The figures of the object from the file `name`, as JSON holds them."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return plain(globals()[f"observe_{kind(name)}"](kept))


def plain(value):
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return float(f"{value:.8g}") if isinstance(value, float) else value


# Files.


def write(path, kept):
    if path.suffix == ".safetensors":
        kept.save(path)
    elif path.suffix == ".joblib":
        joblib.dump(kept, path)
    else:
        path.write_bytes(pickle.dumps(kept))


def read(path):
    if path.suffix == ".safetensors":
        return Trainer.load(path) if kind(path.name) in ("trainer", "checkpoint") else fastnn.load(path)
    return joblib.load(path) if path.suffix == ".joblib" else pickle.loads(path.read_bytes())


def main(folder):
    if (folder / FIGURES).exists():
        sys.exit(f"{folder} already has its fixtures, and they stay for good; name a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for name, kept in fixtures():
            write(folder / name, kept)
            lines.append(f"{json.dumps(name)}: {json.dumps(observe(name, kept))}")
    (folder / FIGURES).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
