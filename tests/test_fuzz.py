"""Random networks, data and calls, with every buffer against a guard page. FASTNN_FUZZ sets how many networks.

A call on good data gives the reference's result, or one of a few known refusals. On spoilt data both give one error.
"""

import os
import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import fastnn
from cases import ACTIVATIONS, LOSSES, examples, last_layer
from expressions import random_activation
from fastnn import SGD, Activation, BatchNorm, Dense, Dropout
from fastnn_kernels.cpu.tuning import HAS_BFLOAT16
from guards import guard_the_engine, guarded

NETWORKS = int(os.environ.get("FASTNN_FUZZ", "120"))
# Those with a jump or an exponent would turn rounding into a real difference.
SMOOTH = [activation for activation in ACTIVATIONS if activation not in ("threshold", "exp")]
SMOOTH += [random_activation(seed) for seed in range(max(3, NETWORKS // 100))]
OPTIMIZERS = [
    SGD(0.01),
    SGD(0.005, 0.5, True, weight_decay=0.1),
    fastnn.Adam(0.003, epsilon=0.01),
    fastnn.RMSprop(0.001, epsilon=0.01),
    SGD(0.01, 0.5, clip_norm=0.3),
]
# Why a call on good data may be refused.
REFUSALS = (
    "one row|too few|not fitted yet|first layer must be Dense|layer must be at least|no weights yet|diverged"
    "|overflow|Encode|of the kind|was fitted on|but the model takes"  # after a spoilt table that could be fitted
)
LEAST_SHARE_COMPARED = 0.55


@pytest.fixture(autouse=True)
def _guard_pages(monkeypatch):
    guard_the_engine(monkeypatch)


class Dice(np.random.Generator):
    def pick(self, *options):
        return options[self.integers(len(options))]

    def size(self, most):
        return int((most + 1) ** self.random())

    def layers(self):
        dense = Dense(
            1 + self.size(400), self.pick(*SMOOTH), bias=self.pick(True, True, False), l2=self.pick(0, 0, 0.01)
        )
        plain = [Dropout(0.2), BatchNorm(epsilon=0.1), Activation(self.pick(*SMOOTH))]
        width, norm = 1 + self.size(100), fastnn.LayerNorm(epsilon=0.1)
        block = [Dense(width), fastnn.Residual([self.pick(norm, *plain), dense, Dense(width)])]
        return self.pick([dense], [dense], [dense], [dense, norm], block, *([layer] for layer in plain))

    def held(self, X):
        """The table as some user might hold it."""
        (plain := guarded(X.shape, self.pick("f8", "f8", "f4", "f2", ">f4", "i2", "i8", "?")))[...] = X
        if self.random() < 0.6:
            return plain
        forms = (
            np.asfortranarray,
            np.ndarray.tolist,
            pd.DataFrame,
            lambda X: pl.from_pandas(pd.DataFrame(X)),
            lambda X: pa.table(pd.DataFrame(X)),
            lambda X: X * (X > 1.5),
            scipy.sparse.csr_array,
            lambda X: X.repeat(2, 1)[::-1, ::2],
        )
        return self.pick(*forms)(X)

    def raw(self, X):
        """As a table whose columns are, in turn, numbers with gaps, text, dates and flags."""
        kinds = [
            lambda x: np.where(x < -1, np.nan, np.where(x > 2.5, np.inf, x)),
            lambda x: [None if value > 1 else f"level {round(4 * value)}" for value in x],
            lambda x: (1e9 + 1e7 * x).astype("M8[s]").astype("M8[us]"),
            lambda x: x > 0,
        ]
        frame = pd.DataFrame({f"c{index}": kinds[index % 4](x) for index, x in enumerate(X.T)})
        return self.pick(pd.DataFrame, pl.from_pandas, pa.table, lambda frame: frame.to_dict("records"))(frame)

    def spoilt(self, X, y):
        bad = X.astype(object) if self.pick(True, False) else X.copy()
        bad.flat[self.integers(X.size)] = self.pick(np.nan, np.inf, *[None, "1", 1j] * (bad.dtype == object))
        return self.pick((bad, y), (X[:, 1:], y), (X[0], y), (X[:0], y[:0]), (X, y[1:]), (X, -y - 0.5), (X, y * np.nan))

    def call(self, inputs, outputs, loss, encodes):
        X, y = examples(self.size(self.pick(9, 200, 1300)), inputs, outputs, loss, seed=self.integers(99))
        weights, layer, rate = (
            self.pick(None, self.random(len(X))),
            self.pick(None, None, 0, -2),
            self.pick(*OPTIMIZERS),
        )
        self.good = self.random() > 0.15
        X, y = ((self.raw if encodes else self.held)(X), y) if self.good else self.spoilt(X, y)
        settings = {"sample_weight": weights, "validation": self.pick(None, None, 0.3), "epochs": self.pick(1, 2)}
        return self.pick(
            *[lambda trainer: [*trainer.fit(X, y, **settings).values()]] * 3,
            lambda trainer: [trainer.step(X, y, sample_weight=weights) for _ in range(3)],
            lambda trainer: [trainer.evaluate(X, y)["loss"]],
            lambda trainer: [trainer.model.predict(X, layer=layer, device=trainer.device)],
            lambda trainer: [trainer.model.input_gradient(X, device=trainer.device)] if outputs < 5 else [],
            lambda trainer: trainer.model.set_weights([0.9 * array for array in trainer.model.get_weights()]) or [],
            lambda trainer: trainer.__setstate__(pickle.loads(pickle.dumps(trainer.__getstate__()))) or [],
            lambda trainer: setattr(trainer, "optimizer", rate) or [],
        )


def outcome(call, trainer):
    try:
        return call(trainer)
    except (ValueError, TypeError) as error:
        return str(error).partition(":")[0] if "diverged" in str(error) else str(error)


@pytest.mark.parametrize("first", range(0, NETWORKS, 40))
def test_random_programs(first, whole_teams):
    compared = [same for seed in range(first, first + 40) for same in calls_compared(seed)]
    assert np.mean(compared) > LEAST_SHARE_COMPARED


def calls_compared(seed):
    """For each call of a random program, whether it gave a result."""
    dice = Dice(np.random.PCG64(seed))
    loss, inputs = dice.pick(*LOSSES), dice.size(400)
    outputs, scaler = (
        dice.size(60) + (loss == "cross_entropy"),
        dice.pick(
            [],
            [],
            [fastnn.Standardize()],
            [fastnn.MinMax()],
            [fastnn.Encode(dice.size(70)), Dense(dice.size(150), "tanh")],
        ),
    )
    layers = [*scaler, *(layer for _ in range(dice.integers(4)) for layer in dice.layers()), last_layer(loss, outputs)]
    if loss == "mse" and outputs < 6:  # each width compiles
        loss = lambda output, y: np.log1p((output - y) ** 2)  # noqa: E731
    settings = {"batch_size": dice.pick(None, 1 + dice.size(40), 1 + dice.size(1200)), "threads": dice.pick(1, 2, 3)}
    settings |= {"optimizer": dice.pick(*OPTIMIZERS), "shuffle": dice.pick(True, False, "blocks")}
    if not any(layer.needs_batches for layer in layers) and dice.random() < 0.15:
        settings["batch_size"] = 1

    def trainer(dtype, **placement):
        return fastnn.Trainer(fastnn.Sequential(layers, seed=seed, dtype=dtype), loss, **settings, **placement)

    ours, reference = trainer("float64"), trainer("float64", device="numpy")
    single = trainer("float32", precision="bfloat16" if HAS_BFLOAT16 and seed % 2 else None)
    for _ in range(6):
        call = dice.call(inputs, outputs, loss, layers[0].encodes)
        got, expected, rough = (outcome(call, each) for each in (ours, reference, single))
        assert isinstance(rough, str) or all(np.isfinite(part).all() for part in rough)
        yield not isinstance(expected, str)
        if isinstance(expected, str):
            assert got == expected, seed
            assert not dice.good or re.search(REFUSALS, expected), seed
            continue
        assert not isinstance(got, str)
        for part, expected_part in zip(got, expected, strict=True):
            assert np.isfinite(part).all()
            np.testing.assert_allclose(
                part, expected_part, rtol=0, atol=1e-6 * max(1, np.abs(expected_part).max()), err_msg=f"seed {seed}"
            )
