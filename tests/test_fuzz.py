"""Random networks, data and calls, with every buffer against a guard page. FASTNN_FUZZ sets how many networks.

A call on good data gives the reference's result, or one of a few known refusals. On spoilt data both give one error.
"""

import ctypes
import mmap
import os
import pickle
import re
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import fastnn
from cases import ACTIVATIONS, LOSSES, examples, last_layer
from fastnn import SGD, Activation, BatchNorm, Dense, Dropout
from fastnn_kernels.cpu.tuning import HAS_BFLOAT16

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
NETWORKS = int(os.environ.get("FASTNN_FUZZ", "120"))
# Those with a jump or an exponent would turn rounding into a real difference.
SMOOTH = [activation for activation in ACTIVATIONS if activation not in ("threshold", "exp")]
OPTIMIZERS = [
    SGD(0.01),
    SGD(0.005, 0.5, True, weight_decay=0.1),
    fastnn.Adam(0.003, epsilon=0.01),
    fastnn.RMSprop(0.001, epsilon=0.01),
]
# Why a call on good data may be refused.
REFUSALS = "one row|too few|not fitted yet|first layer must be Dense|layer must be at least|no weights yet|diverged"
LEAST_SHARE_COMPARED = 0.55
ALLOCATING = [
    "fastnn._network",
    "fastnn._training.optimizer_state",
    "fastnn._backends.online",
    "fastnn_kernels.cpu.program",
    "fastnn_kernels.cpu.threads",
]


def guarded(shape, dtype=np.float64):
    """Zeros between two pages that may not be touched, and flush against one of them."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, (size // page + 3) * page), np.uint8)
    for guard in (pages[:page], pages[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(page), 0) == 0
    start = page if size % 3 == 0 else len(pages) - page - size
    return pages[start : start + size].view(dtype).reshape(shape)


@pytest.fixture(autouse=True)
def _guard_pages(monkeypatch):
    for module in ALLOCATING:
        monkeypatch.setattr(f"{module}.aligned_zeros", guarded)
    for module in ("cpu", "online", "loop"):
        monkeypatch.setattr(f"fastnn._backends.{module}.np", SimpleNamespace(**vars(np) | {"empty": guarded}))
    monkeypatch.setattr("fastnn_kernels.cpu.threads._LOCAL", threading.local())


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
            scipy.sparse.csr_array,
            lambda X: X.repeat(2, 1)[::-1, ::2],
        )
        return self.pick(*forms)(X)

    def spoilt(self, X, y):
        bad = X.astype(object) if self.pick(True, False) else X.copy()
        bad.flat[self.integers(X.size)] = self.pick(np.nan, np.inf, *[None, "1", 1j] * (bad.dtype == object))
        return self.pick((bad, y), (X[:, 1:], y), (X[0], y), (X[:0], y[:0]), (X, y[1:]), (X, -y - 0.5), (X, y * np.nan))

    def call(self, inputs, outputs, loss):
        X, y = examples(self.size(self.pick(9, 200, 1300)), inputs, outputs, loss, seed=self.integers(99))
        weights, layer, rate = (
            self.pick(None, self.random(len(X))),
            self.pick(None, None, 0, -2),
            self.pick(*OPTIMIZERS),
        )
        self.good = self.random() > 0.15
        X, y = (self.held(X), y) if self.good else self.spoilt(X, y)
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
        dice.pick([], [], [fastnn.Standardize()], [fastnn.MinMax()]),
    )
    layers = [*scaler, *(layer for _ in range(dice.integers(4)) for layer in dice.layers()), last_layer(loss, outputs)]
    settings = {"batch_size": dice.pick(None, 1 + dice.size(40), 1 + dice.size(1200)), "threads": dice.pick(1, 2, 3)}
    settings |= {"optimizer": dice.pick(*OPTIMIZERS), "shuffle": dice.pick(True, False, "blocks")}
    if not any(layer.needs_batches for layer in layers) and dice.random() < 0.15:
        settings["batch_size"] = 1

    def trainer(dtype, **placement):
        return fastnn.Trainer(fastnn.Sequential(layers, seed=seed, dtype=dtype), loss, **settings, **placement)

    ours, reference = trainer("float64"), trainer("float64", device="numpy")
    single = trainer("float32", precision="bfloat16" if HAS_BFLOAT16 and seed % 2 else None)
    for _ in range(6):
        call = dice.call(inputs, outputs, loss)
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
