"""Filling the disk cache ahead of time."""

from collections.abc import Iterable

import numpy as np

from fastnn_kernels.expressions.activations import BUILT_IN

from .layers import Dense, Encode
from .model import Sequential
from .trainer import Trainer


def precompile(dtypes: Iterable[str] = ("float32", "float64")) -> None:
    """Compiles all that training and prediction need on this processor, so that later processes start at once."""
    rows = np.eye(2)
    for dtype in [dtypes] if isinstance(dtypes, str) else dtypes:
        trainer = Trainer(Sequential([Dense(2)], dtype=dtype), "mse", "sgd", batch_size=1)
        for trainer.shuffle in (True, "blocks"):
            trainer.fit(rows, rows, epochs=1)
        trainer.step(rows, rows)
        trainer.model.predict(rows)
        Trainer(Sequential([Encode(), Dense(2)], dtype=dtype), "mse", "sgd").fit(rows, rows, epochs=1)
        layers = [Dense(2, name) for name in BUILT_IN]
        Trainer(Sequential(layers, dtype=dtype, seed=0), "mse", "lbfgs").fit(rows, rows, epochs=1)
