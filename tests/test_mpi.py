"""Launches the tests in ranks/, which every rank runs in step."""

from pathlib import Path

import numpy as np
import pytest

import fastnn
from launching import MPIEXEC, on_ranks

pytestmark = pytest.mark.skipif(not MPIEXEC.exists(), reason="needs MPICH")
HERE = Path(__file__).parent
# A folder for each rank, since pytest's clearing of its shared one races with itself.
PYTEST = "import os, sys, pytest; sys.exit(pytest.main([f'--basetemp={sys.argv[1]}/{os.getpid()}', *sys.argv[2:]]))"


@pytest.mark.parametrize("ranks", [2, 3])
def test_on_ranks(ranks, tmp_path):
    done = on_ranks(ranks, "-c", PYTEST, tmp_path, "-qx", "--tb=short", "-p", "no:cacheprovider", HERE / "ranks")
    assert done.stdout.count(" passed") == ranks, done.stdout + done.stderr
    assert done.returncode == 0, done.stdout + done.stderr


RESUMABLE = """
import os, sys, numpy as np, fastnn
from mpi4py import MPI
comm, path, doomed = MPI.COMM_WORLD, sys.argv[1], int(sys.argv[2])
X = np.random.default_rng(0).normal(size=(90, 3))[comm.rank :: comm.size]
if comm.bcast(os.path.exists(path)):
    trainer = fastnn.Trainer.load(path, comm=comm)
else:
    model = fastnn.Sequential([fastnn.Standardize(), fastnn.Dense(5, "tanh"), fastnn.Dense(1)], seed=0, dtype="float64")
    trainer = fastnn.Trainer(model, "mse", fastnn.Adam(0.1), batch_size=None, comm=comm)
die = lambda epoch: comm.rank == 1 and epoch.number == doomed and os.kill(os.getpid(), 9)
trainer.fit(X, X[:, 0] ** 2, epochs=8 - trainer.epochs_trained, callbacks=[fastnn.Checkpoint(path, 2), die])
"""


def test_after_a_killed_rank_another_number_of_ranks_resumes(tmp_path):
    assert on_ranks(1, "-c", RESUMABLE, tmp_path / "whole", 0).returncode == 0
    assert "Killed" in on_ranks(2, "-c", RESUMABLE, tmp_path / "broken", 5).stderr
    assert fastnn.Trainer.load(tmp_path / "broken").epochs_trained == 4
    assert on_ranks(3, "-c", RESUMABLE, tmp_path / "broken", 0).returncode == 0
    for pair in zip(*(fastnn.load(tmp_path / name).get_weights() for name in ("whole", "broken")), strict=True):
        np.testing.assert_allclose(*pair, rtol=0, atol=1e-10)


def test_the_example(tmp_path):
    done = on_ranks(2, HERE.parent / "examples" / "ranks" / "digits.py", tmp_path / "checkpoint")
    assert "2 rank(s): accuracy" in done.stdout, done.stderr
