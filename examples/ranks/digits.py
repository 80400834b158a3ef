"""Run as: mpiexec -n 2 python -m mpi4py digits.py checkpoint.safetensors. Run it again to resume."""

import sys
from pathlib import Path

from mpi4py import MPI
from sklearn.datasets import load_digits

import fastnn

comm, path = MPI.COMM_WORLD, Path(sys.argv[1])
X, y = load_digits(return_X_y=True)
mine = slice(comm.rank, 1500, comm.size)

if comm.bcast(path.exists()):
    trainer = fastnn.Trainer.load(path, comm=comm)
else:
    model = fastnn.Sequential([fastnn.MinMax(), fastnn.Dense(64, "relu"), fastnn.Dense(10, "softmax")])
    trainer = fastnn.Trainer(model, "cross_entropy", fastnn.Adam(0.01), batch_size=128, comm=comm)
trainer.fit(X[mine], y[mine], epochs=30 - trainer.epochs_trained, callbacks=[fastnn.Checkpoint(path, every=10)])

if comm.rank == 0:
    print(f"{comm.size} rank(s): accuracy {trainer.evaluate(X[1500:], y[1500:])['accuracy']:.3f}")
