import tracemalloc

import numpy as np
import pytest

from cases import BODIES, classifier, examples
from fastnn import BatchNorm, Dense, Standardize
from fastnn_kernels.cpu import threads, workspace
from fastnn_kernels.plan import layout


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


@pytest.mark.parametrize("batch_size", [2, 13, 101, 1500])
@pytest.mark.parametrize("body", BODIES)
def test_no_kernel_strays_from_its_buffers(body, batch_size, monkeypatch, whole_teams):
    """Every buffer lies between bands of NaN: a write changes one, and a read poisons the loss."""
    bands, aligned_zeros = [], layout.aligned_zeros

    def between_bands(shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        raw = aligned_zeros(size + 8192, np.uint8)
        bands.extend([raw[:4096], raw[4096 + size :]])
        raw[:4096] = raw[4096 + size :] = 0xFF
        return raw[4096 : 4096 + size].view(dtype).reshape(shape)

    for module in (workspace, threads, "fastnn.network", "fastnn.descent"):
        monkeypatch.setattr(f"{getattr(module, '__name__', module)}.aligned_zeros", between_bands)
    monkeypatch.setattr(threads, "_LOCAL", threads.threading.local())
    X, y = examples(2 * batch_size + 3, 17, 3, "cross_entropy")
    trainer = classifier(*BODIES[body], Dense(270, "relu"), batch_size=batch_size, threads=2)
    trainer.fit(X, y, epochs=1, validation=(X, y))
    assert np.isfinite(trainer.model.predict(X)).all()
    assert len(bands) > 20
    assert all((band == 0xFF).all() for band in bands)
