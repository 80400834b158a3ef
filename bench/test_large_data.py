"""A 4 GB file of uint8 images, which needs as much room on disk and twice that in memory."""

import contextlib
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fastnn
from rivals import Local

ROWS, PIXELS, CLASSES = 5_120_000, 784, 10
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counts of memory")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Noisy copies of ten patterns, sorted by label."""
    path, rng = tmp_path_factory.mktemp("large") / "images", np.random.default_rng(0)
    with path.open("wb") as output:
        for pattern in rng.integers(24, size=(CLASSES, PIXELS), dtype=np.uint8):
            for _ in range(100):
                output.write(rng.integers(232, size=(ROWS // CLASSES // 100, PIXELS), dtype=np.uint8) + pattern)
        os.fsync(output.fileno())
    yield path
    path.unlink()


def mapped(path):
    return np.memmap(path, np.uint8, "r", shape=(ROWS, PIXELS)), np.arange(CLASSES, dtype=np.uint8).repeat(
        ROWS // CLASSES
    )


def trainer(scaler, **settings):
    model = fastnn.Sequential([scaler, fastnn.Dense(128, "relu"), fastnn.Dense(CLASSES, "softmax")], seed=0)
    return fastnn.Trainer(model, "cross_entropy", "adam", batch_size=128, **settings)


def epoch(X, y, **settings):
    fit = trainer(fastnn.Standardize(128, 64), **settings).fit
    return lambda: fit(X, y, epochs=1, progress=False)


@contextlib.contextmanager
def anonymous_megabytes():
    seen, done = [], threading.Event()

    def watch():
        while not done.wait(0.01):
            seen.append(int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) / 1000)

    threading.Thread(target=watch).start()
    try:
        yield seen
    finally:
        done.set()


def first_fit(path, shuffle):
    """In a process of its own. The scaler is fitted too."""
    X, y = mapped(path)
    with anonymous_megabytes() as seen:
        (fitted := trainer(fastnn.MinMax(), shuffle=shuffle)).fit(X, y, epochs=1, progress=False)
    return max(seen), fitted.evaluate(X[::500], y[::500])["accuracy"]


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_cached_file(file, shuffle, relay):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        megabytes, accuracy = process.submit(first_fit, file, shuffle).result()
    assert accuracy > 0.8
    X, y = mapped(file)
    rivals = [Local("in memory", epoch(np.array(X), y)), Local("a tenth of the rows", epoch(X[::10], y[::10]))]
    note = f"{megabytes:.0f} MB anonymous, accuracy {accuracy:.3f}"
    relay(Local("", epoch(X, y, shuffle=shuffle)), rivals, note=note, turns=2)
