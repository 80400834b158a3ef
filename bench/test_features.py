"""What each feature costs beside the plain network, and the other calls beside the reference."""

import numpy as np
import pytest

import fastnn
from fastnn import SGD, Activation, BatchNorm, Dense, Dropout
from rivals import Local
from workloads import Workload

BASE = Workload((40, 96, 48, 10), 64, 16_000)
X, LABELS = BASE.data()
COUNTS = np.eye(10, dtype=np.float32)[LABELS]


def epoch(block=lambda units: [Dense(units, "relu")], first=(), last="softmax", *, X=X, dtype="float32", **settings):
    layers = [*first, *(layer for units in BASE.sizes[1:-1] for layer in block(units)), Dense(10, last)]
    loss, optimizer = settings.pop("loss", "cross_entropy"), settings.pop("optimizer", "adam")
    model = fastnn.Sequential(layers, seed=0, dtype=dtype)
    trainer = fastnn.Trainer(model, loss, optimizer, batch_size=settings.pop("batch_size", BASE.batch))
    y = LABELS if loss == "cross_entropy" else COUNTS
    return lambda: trainer.fit(X, y, epochs=1, **settings)["loss"][0]


FEATURES = {
    **{
        name: {"block": lambda units, name=name: [Dense(units, name)]}
        for name in ("tanh", "sigmoid", "gelu", "leaky_relu")
    },
    "dropout": {"block": lambda units: [Dense(units, "relu"), Dropout(0.1)]},
    "batch_norm": {"block": lambda units: [Dense(units), BatchNorm(), Activation("relu")]},
    "l1_l2": {"block": lambda units: [Dense(units, "relu", l1=1e-5, l2=1e-5)]},
    "standardize": {"first": [fastnn.Standardize()]},
    "float64": {"dtype": "float64"},
    "column_major_float64": {"X": np.asfortranarray(X, np.float64)},
    "class_weight": {"class_weight": "balanced"},
    "validation": {"validation": 0.1},
    "mse": {"loss": "mse", "last": "identity"},
    "poisson": {"loss": "poisson", "last": "exp"},
    "binary_cross_entropy": {"loss": "binary_cross_entropy", "last": "sigmoid"},
    "sgd": {"optimizer": SGD(0.05)},
    "nesterov": {"optimizer": SGD(0.01, 0.9, True)},
    "rmsprop": {"optimizer": "rmsprop"},
    "schedule": {"optimizer": fastnn.Adam(fastnn.CosineDecay(1e-3, 100_000))},
    "full_batch": {"batch_size": None},
}


@pytest.mark.parametrize("name", FEATURES)
def test_feature(name, race):
    ours = epoch(**FEATURES[name])
    assert ours() > ours()
    race(ours, [Local("plain", epoch())])


@pytest.mark.parametrize(("call", "rows"), [("step", 1), ("step", 64), ("evaluate", 16_000)])
def test_trainer(call, rows, race):
    ours, reference = (getattr(BASE.trainer(device=device), call) for device in ("cpu", "numpy"))
    batch = X[:rows], LABELS[:rows]
    assert ours(*batch) == pytest.approx(reference(*batch), rel=1e-3)
    race(lambda: ours(*batch), [Local("reference", lambda: reference(*batch))])
