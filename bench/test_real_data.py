"""Whole fits on real data, from a new model to the last epoch, with their scores on held-out rows."""

import pytest

import fastnn
import tables
from fastnn import Dense, Standardize
from fastnn_kernels.cpu.tuning import HAS_BFLOAT16

TASKS = {
    "fashion_mnist": ([fastnn.MinMax(), Dense(128, "relu"), Dense(10, "softmax")], 128, 10, "accuracy", 0.87),
    "letters": (
        [Standardize(), Dense(128, "relu"), Dense(128, "relu"), Dense(26, "softmax")],
        32,
        30,
        "accuracy",
        0.95,
    ),
    "california": (
        [Standardize(), Dense(64, "relu"), Dense(64, "relu"), Dense(1), fastnn.TargetScale()],
        32,
        30,
        "r2",
        0.72,
    ),
}


CASES = [*((name, None) for name in TASKS), *[("fashion_mnist", "bfloat16")] * HAS_BFLOAT16]


@pytest.mark.parametrize(("name", "precision"), CASES)
def test_fit(name, precision, race):
    layers, batch, epochs, metric, least = TASKS[name]
    (X, y), held_out = getattr(tables, name)()

    def fit():
        optimizer = fastnn.Adam(fastnn.CosineDecay(3e-3, epochs * len(X) // batch))
        loss = "mse" if metric == "r2" else "cross_entropy"
        trainer = fastnn.Trainer(
            fastnn.Sequential(layers, seed=0), loss, optimizer, batch_size=batch, precision=precision
        )
        trainer.fit(X, y, epochs=epochs, progress=False)
        return trainer

    score = fit().evaluate(*held_out)[metric]
    assert score >= least
    race(fit, note=f"{metric} {score:.4f} after {epochs} epochs")
