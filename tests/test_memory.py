import tracemalloc
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import fastnn
from cases import classifier, examples
from fastnn import BatchNorm, Dense, Standardize


@pytest.mark.parametrize("batch_size", [32, None])
@pytest.mark.parametrize("order", "CF")
def test_a_fit_needs_bounded_scratch_and_a_few_numbers_a_row(batch_size, order):
    rows = 300_000
    X, y = np.ones((rows, 100), np.uint8, order), np.arange(rows) % 3
    trainer = classifier(Standardize(), Dense(64), BatchNorm(), batch_size=batch_size)
    trainer.fit(X[:9], y[:9], epochs=1)
    tracemalloc.start()
    try:
        trainer.fit(X, y, epochs=1, validation=0.1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 60 * rows  # one float32 copy would be 400 bytes a row, and the hidden layer 256


def test_a_network_too_large_for_memory_is_refused_before_it_is_allocated(monkeypatch):
    X, y = examples(4, 2, 3, "cross_entropy")
    for huge in (classifier(Dense(10**7), Dense(10**7)).fit, classifier(Dense(10**400)).fit):
        with pytest.raises(MemoryError, match="building this network needs"):
            huge(X, y, epochs=1)
    with pytest.raises(MemoryError, match="building this network needs"):
        fastnn.MLPClassifier((10**7, 10**7)).fit(X, y)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=80e6))
    with pytest.raises(MemoryError, match=r"training this network needs \d+ MB, but 80"):
        classifier(Dense(2000), Dense(2000)).fit(X, y, epochs=1)
