"""Files that are damaged and then given a valid checksum. FASTNN_FUZZ sets how many, as a multiple.

Each must be refused with a `ValueError`, or load as something that predicts or refuses in the same way.
"""

import copy
import functools
import json
import os

import numpy as np
import pytest
import safetensors.numpy

import fastnn
from cases import regressor
from fastnn import Dense
from fastnn._files import storage
from guards import guard_the_engine
from raw_cases import shop

CASES = int(os.environ.get("FASTNN_FUZZ", "120"))
X, Y = shop(60)
NUMBERS = np.random.default_rng(0).normal(size=(60, 3))
ODD = [None, True, 0, 1, -1, 2, 7, 2**31, 10**30, 0.5, -1e308, 1e308, float("nan"), [], [0], {}]
ODD += ["", "text", "hour", "relu", "add 0 0", "exp 99", "z", "constant inf"]
ODD += [{"type": "Encode"}, {"type": "Dense", "units": 10**9}, {"tensor": "none"}]


def fitted(trainer, rows):
    trainer.fit(rows, Y, epochs=1)
    return trainer, rows


def encoded():
    return regressor(fastnn.Encode(3), Dense(5, "relu"), Dense(1), fastnn.TargetScale())


def with_functions():
    block = fastnn.Residual([fastnn.LayerNorm(), Dense(3, lambda z: z + np.sin(z)), fastnn.BatchNorm()])
    return regressor(fastnn.Standardize(), block, Dense(1), loss=lambda output, y: np.abs(output - y).sum(axis=1))


THINGS = {
    "encoded trainer": lambda: fitted(encoded(), X),
    "functions": lambda: fitted(with_functions(), NUMBERS),
    "lbfgs": lambda: fitted(regressor(Dense(2, "silu"), Dense(1), optimizer=fastnn.LBFGS(2)), NUMBERS),
    "ensemble": lambda: (fastnn.Ensemble(encoded(), folds=2).fit(X, Y, epochs=1), X),
    "classifier": lambda: (
        fastnn.TabularClassifier(class_weight={"a": 2}, random_state=0).fit(X, np.where(Y > 1, "a", "b")),
        X,
    ),
    "regressor": lambda: (fastnn.TabularRegressor(coverage=0.5, random_state=0).fit(X, Y), X),
}


def places(node):
    """Each container in the tree, with each of its keys. Of a long list, only the ends."""
    keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in sorted({0, len(node) - 1}) if isinstance(node, list) and len(node) > 8 else keys:
        yield node, key
        yield from places(node[key])


def damage(tree, tensors, rng):
    def pick(options):
        return options[rng.integers(len(options))]

    if rng.random() < 0.2:
        array = tensors[name := pick(sorted(tensors))]
        spoilt = np.where(np.arange(array.size).reshape(array.shape) == 0, pick([np.nan, -1e30, 1e30, 0]), array)
        tensors[name] = np.ascontiguousarray(
            pick([array[1:], array.T, array[None], array.astype("i4"), spoilt.astype(array.dtype)])
        )
        return
    everywhere = list(places(tree))
    (node, key), (other, other_key) = pick(everywhere), pick(everywhere)
    if rng.random() < 0.15:
        del node[key]
    else:
        doubled = [node[key] * 2] if isinstance(node[key], int | float | list) else []
        node[key] = copy.deepcopy(pick([pick(ODD), pick(ODD), other[other_key], *doubled]))


def use(path, rows, is_trainer):
    thing = fastnn.Trainer.load(path) if is_trainer else fastnn.load(path)
    if is_trainer:
        thing.fit(rows, Y, epochs=1)
    model = thing.model if is_trainer else thing
    for part in (rows, rows[:1]):
        for method in ("predict", "predict_proba", "predict_interval"):
            if hasattr(model, method):
                assert len(getattr(model, method)(part)) == len(part)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:the schedule")
@pytest.mark.parametrize("name", THINGS)
def test_damaged_files(name, tmp_path, monkeypatch):
    thing, rows = THINGS[name]()
    thing.save(path := tmp_path / "file")
    with safetensors.safe_open(path, "numpy") as file:
        text, original = file.metadata()["fastnn"], safetensors.numpy.load_file(path)
    guard_the_engine(monkeypatch)
    try_it, refused = functools.partial(use, path, rows, isinstance(thing, fastnn.Trainer)), 0
    try_it()
    for seed in range(CASES):
        tree, tensors = json.loads(text), dict(original)
        damage(tree, tensors, np.random.default_rng(seed))
        description = json.dumps(tree)
        safetensors.numpy.save_file(
            tensors, path, {"fastnn": description, "crc32": storage._checksum(description, tensors)}
        )
        try:
            try_it()
        except ValueError:
            refused += 1
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    assert 0.4 * CASES < refused < CASES
