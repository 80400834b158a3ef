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


VERSION_1 = {
    "memory.limit_in_bytes": "300000000",
    "memory.usage_in_bytes": "290000000",
    "memory.stat": "inactive_file 1\ntotal_active_file 30000000\ntotal_inactive_file 40000000\n",
}
VERSION_2 = {
    "memory.max": "300000000\n",
    "memory.current": "290000000\n",
    "memory.stat": "file 90000000\nactive_file 30000000\ninactive_file 40000000\n",
}


@pytest.mark.parametrize(
    ("membership", "folders"),
    [
        ("0::/", {"": VERSION_2}),
        ("0::/pod/app", {"pod": VERSION_2, "pod/app": VERSION_2 | {"memory.max": "max\n"}}),
        ("5:cpu:/\n4:memory:/job\n0::/", {"memory/job": VERSION_1}),
        ("4:memory:/docker/hidden", {"memory": VERSION_1}),
    ],
)
def test_a_containers_limit_is_seen(membership, folders, tmp_path, monkeypatch):
    monkeypatch.setattr("fastnn._memory.ROOT", tmp_path)
    model = fastnn.Sequential([Dense(3000)], inputs=3000)
    fastnn.Sequential(model.layers, inputs=3000).get_weights()  # with no cgroups, as on other systems
    files = {f"sys/fs/cgroup/{folder}/{name}": text for folder in folders for name, text in folders[folder].items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(MemoryError, match=r"building this network needs 1\d\d MB, but 80 MB of memory is free"):
        model.get_weights()
