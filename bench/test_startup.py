"""A new process: imports, a small fit and a prediction."""

import os
import subprocess
import sys
import tempfile

import pytest

PROGRAM = """
import fastnn
model = fastnn.Sequential([fastnn.Dense(8, "relu"), fastnn.Dense(2, "softmax")], seed=0)
fastnn.Trainer(model, "cross_entropy", fastnn.Adam(0.05), batch_size=1).fit([[0], [1]], [0, 1], epochs=50)
assert model.predict([[0], [1]]).argmax(1).tolist() == [0, 1]
"""


@pytest.mark.parametrize("cache", ["compiling", "cached"])
def test_first_fit(cache, race, tmp_path):
    def start():
        folder = tempfile.mkdtemp(dir=tmp_path) if cache == "compiling" else str(tmp_path)
        subprocess.run([sys.executable, "-c", PROGRAM], env=os.environ | {"NUMBA_CACHE_DIR": folder}, check=True)

    race(start, cores=1)
