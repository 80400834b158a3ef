import tracemalloc

import numpy as np
import pytest

from cases import assert_same_weights, classifier
from fastnn import Dense, MinMax
from fastnn._data import blocks


def mapped(array, path):
    np.save(path / "table.npy", array)
    return np.load(path / "table.npy", mmap_mode="r")


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", "f4", "f8", "u8", ">i2", ">f2", ">f4", ">f8", ">u4"])
def test_a_file_is_the_same_array_in_memory_and_is_never_copied(dtype, shuffle, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 2000)
    X = np.random.default_rng(0).integers(200, size=(20_000, 301)).astype(np.float32)
    y, file = X[:, :3].argmax(1), mapped(X.astype(dtype), tmp_path)
    in_memory, on_disk = (classifier(MinMax(), Dense(8, "relu"), shuffle=shuffle) for _ in range(2))
    expected = in_memory.fit(X, y, epochs=1, validation=0.1), in_memory.model.predict(X)
    tracemalloc.start()
    results, peak = (
        (on_disk.fit(file, y, epochs=1, validation=0.1), on_disk.model.predict(file)),
        tracemalloc.get_traced_memory()[1],
    )
    tracemalloc.stop()
    np.testing.assert_equal(results, expected)
    assert_same_weights(on_disk.model, in_memory.model)
    assert peak < X.size / 2


def test_blocks_read_long_runs_and_mix_a_sorted_file(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 200)
    y = np.arange(60_003) // 12_001
    X = mapped(np.eye(5)[y] + 0.4 * np.random.default_rng(0).normal(size=(len(y), 5)), tmp_path)
    order = blocks.BlockOrder(X, None, 7).positions
    assert (np.sort(order) == np.arange(len(y))).all()
    assert len(np.unique(order[:9000] // 40)) <= blocks.WINDOW_BLOCKS

    trainers = [classifier(classes=5, shuffle=shuffle) for shuffle in (True, "blocks", False)]
    mixed, by_blocks, in_order = ((t.fit(X, y, epochs=1), t.evaluate(X, y)["accuracy"])[1] for t in trainers)
    assert by_blocks > mixed - 0.01 > in_order + 0.1


def test_rows_past_four_gigabytes_are_reached(tmp_path):
    file = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(5, 2**30 + 8))[:, :8]  # its holes take no room
    file[...] = X = np.arange(40).reshape(5, 8)
    in_memory, on_disk = classifier(batch_size=2), classifier(batch_size=2)
    assert on_disk.fit(file, X[:, 0] % 3, epochs=2) == in_memory.fit(X, X[:, 0] % 3, epochs=2)
