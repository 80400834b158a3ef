"""Networks and data that several test files share."""

import _thread
import contextlib
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

import fastnn
from fastnn import SGD, Activation, Adam, BatchNorm, Dense, Dropout, LayerNorm, Residual, RMSprop
from fastnn.activations import NAMES
from fastnn.losses import NAMED
from fastnn_kernels.cpu.tuning import HAS_BFLOAT16

TWIN = os.environ.get("FASTNN_CUDA_TWIN") == "1"
needs_bfloat16 = pytest.mark.skipif(not HAS_BFLOAT16, reason="needs AVX-512 BF16")
ACTIVATIONS = [*NAMES, fastnn.LeakyReLU(0.3), fastnn.LeakyReLU(-0.5), fastnn.RandomizedReLU(0.1, 0.4)]
LOSSES = [*NAMED, fastnn.Quantile(0.8)]
OPTIMIZERS = [
    SGD(0.05),
    SGD(0.05, weight_decay=0.1),
    SGD(0.02, momentum=0.9),
    SGD(0.02, momentum=0.8, nesterov=True, weight_decay=0.1),
    Adam(0.01),
    Adam(0.01, 0.5, 0.9, 1e-3, weight_decay=0.1),
    Adam(0.01, 0.0, 0.0, 1e-2),
    RMSprop(0.01),
    RMSprop(0.01, 0.5, 1e-3, weight_decay=0.1),
    SGD(fastnn.StepDecay(0.1, 3, 0.5)),
    SGD(fastnn.ExponentialDecay(0.1, 3, 0.5)),
    Adam(fastnn.WarmUp(fastnn.CosineDecay(0.02, 5, 0.001), 3)),
    SGD(0.05, momentum=0.5, weight_decay=0.1, clip_norm=0.7),
]
# Each goes before a last dense layer. Together they reach every way that stages can meet.
BODIES = {
    "no hidden layer": [],
    "no bias": [Dense(7, "tanh", bias=False)],
    "penalties": [Dense(18, "relu", l1=0.01), Dense(3, l2=0.02), Dense(9, "tanh", l1=0.003, l2=0.01)],
    "frozen": [Dense(9, "tanh", l2=0.01, trainable=False), Dense(5, "relu")],
    "narrow": [Dense(37, "relu"), Dense(2, "sigmoid"), Dense(21, "sigmoid"), Dense(4, "relu")],
    "dropout": [Dropout(0.2), Dense(19, "relu"), Dropout(0.4), Dense(6, "sigmoid"), Dropout(0.1), Dropout(0.1)],
    "chained activations": [Dense(11, "relu"), Activation("sigmoid"), Activation("gelu")],
    "softmax inside": [Activation("softmax"), Dense(6, "softmax"), Activation("tanh"), Activation("softmax")],
    "batch norm": [Dense(21, bias=False), BatchNorm(), Activation("relu"), Dense(5, "relu"), BatchNorm(momentum=0.5)],
    "batch norm first": [BatchNorm(epsilon=0.1), Dropout(0.3), BatchNorm()],
    "layer norm": [LayerNorm(), Dense(21, "relu", bias=False), LayerNorm(epsilon=0.1), Activation("gelu")],
    "residual": [
        Dense(19, "relu", init="he_normal"),  # the default puts a conformance row within float32's rounding of the kink
        Residual([LayerNorm(), Dense(7, "tanh", l2=0.01), Dropout(0.2), Residual([Dense(7, "relu")]), Dense(19)]),
        Residual([Activation("relu")]),
    ],
    "residual with batch norm": [
        Dense(6),
        Residual([Dense(6, bias=False), BatchNorm(), Dropout(0.1)]),
        Activation("tanh"),
    ],
    "frozen before layer norm": [Dense(9, bias=False, l2=0.01, trainable=False), LayerNorm()],
    "standardize": [fastnn.Standardize(), Dense(5, "tanh")],
    "min-max": [fastnn.MinMax(), Dense(5, "tanh")],
}


def last_layer(loss, units):
    return Dense(units, (loss in NAMED and NAMED[loss].link) or "identity")


def examples(rows, inputs, outputs, loss="mse", seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, inputs))
    if loss == "cross_entropy":
        return X, rng.integers(outputs, size=rows)
    if loss == "binary_cross_entropy":
        return X, rng.integers(2, size=(rows, outputs))
    return X, rng.poisson(2, (rows, outputs)) if loss == "poisson" else 1.5 * rng.normal(size=(rows, outputs))


def classifier(*hidden, classes=3, seed=0, dtype="float32", optimizer="adam", **settings):
    layers = hidden or [Dense(8, "relu")]
    model = fastnn.Sequential([*layers, Dense(classes, "softmax")], seed=seed, dtype=dtype)
    return fastnn.Trainer(model, "cross_entropy", optimizer, **settings)


def regressor(*layers, seed=0, dtype="float32", optimizer="adam", loss="mse", **settings):
    return fastnn.Trainer(fastnn.Sequential(layers or [Dense(1)], seed=seed, dtype=dtype), loss, optimizer, **settings)


def assert_same_weights(first, second):
    first, second = (x if isinstance(x, list) else x.get_weights() for x in (first, second))
    assert [array.tobytes() for array in first] == [array.tobytes() for array in second]


@contextlib.contextmanager
def interrupted(seconds):
    """Presses Ctrl-C after a while. Python drops one that arrives in a finalizer, so it goes on pressing."""
    done = threading.Event()

    def press():
        while not done.wait(seconds):
            _thread.interrupt_main()
            done.wait(20)

    threading.Thread(target=press).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        done.set()


def python(source, *arguments, **environment):
    """Runs a program in a new process, and returns what it printed."""
    command = [sys.executable, *(["-c", textwrap.dedent(source)] if source else []), *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
