"""What compiles, when, and what the disk cache does when things go wrong."""

import shutil
from pathlib import Path

import fastnn_kernels
from cases import python

SHUFFLE = """
    from fastnn_kernels.cpu import shuffle
    print(shuffle.Shuffler(5).shuffle(1).tolist(), "cached" if shuffle._fill.stats.cache_hits else "compiled")
"""


def test_after_one_fit_and_prediction_nothing_else_compiles():
    source = """
        import numpy as np, fastnn as f, sys
        from numba.core import event
        X, y = np.ones((40, 3), np.float32), np.zeros(40, int)
        (first := f.Trainer(f.Sequential([f.Dense(1)]), "mse", "sgd")).fit(X, y, epochs=1)
        first.model.predict(X)
        with event.install_recorder("numba:compile") as compiled:
            layers = [f.MinMax(), f.Dense(33, "gelu"), f.BatchNorm(), f.Dropout(0.1), f.Dense(2, "softmax", l1=0.1)]
            trainer = f.Trainer(f.Sequential(layers), "cross_entropy", "adam", batch_size=None)
            trainer.fit(X.astype(np.uint8)[:, ::-1], y, epochs=2, validation=0.2, class_weight={0: 2})
            trainer.model.predict(X[:1].tolist())
        print(len(compiled.buffer), "sklearn" in sys.modules, "numba.cuda" in sys.modules)
    """
    assert python(source).split() == ["0", "False", "False"]


def test_a_damaged_cache_is_a_miss_and_is_mended(tmp_path):
    first = python(SHUFFLE, NUMBA_CACHE_DIR=str(tmp_path))
    assert "compiled" in first
    for pattern in ("*.nbi", "*.nbc"):
        for path in tmp_path.rglob(pattern):
            path.write_bytes(b"")
        assert python(SHUFFLE, NUMBA_CACHE_DIR=str(tmp_path)) == first
    assert python(SHUFFLE, NUMBA_CACHE_DIR=str(tmp_path)) == first.replace("compiled", "cached")


def test_a_changed_formula_in_another_file_is_a_miss(tmp_path):
    package = tmp_path / "fastnn_kernels"
    shutil.copytree(Path(fastnn_kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    before = python(SHUFFLE, PYTHONPATH=str(tmp_path))
    hashing = package / "formulas" / "hashing.py"
    hashing.write_text(hashing.read_text().replace("SHUFFLE_ROUNDS = 3", "SHUFFLE_ROUNDS = 2 + 2"))
    after = python(SHUFFLE, PYTHONPATH=str(tmp_path))
    assert "compiled" in after
    assert after != before


def test_with_nowhere_to_write_it_compiles(tmp_path):
    (tmp_path / "file").touch()
    nowhere = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
    }
    assert "compiled" in python(SHUFFLE, **nowhere)
