"""What each rank of test_ranks.py runs, on one thread. Rank 0 prints the first loss and the median time."""

import os
import statistics
import sys
import time

import numpy as np
from mpi4py import MPI

from workloads import WORKLOADS

COMM, WORKLOAD = MPI.COMM_WORLD, WORKLOADS["deep"]._replace(batch=1024, rows=20_480)


def ours(average_every=None):
    X, y = (array[COMM.rank :: COMM.size].copy() for array in WORKLOAD.data())
    trainer = WORKLOAD.trainer(threads=1, comm=COMM, average_every=average_every and int(average_every))
    return lambda: trainer.fit(X, y, epochs=1)["loss"][0]


def distributed_data_parallel(store):
    import torch

    import peers

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=COMM.rank, world_size=COMM.size)
    own = WORKLOAD._replace(batch=WORKLOAD.batch // COMM.size, rows=WORKLOAD.rows // COMM.size)
    return peers.pytorch(own, wrap=torch.nn.parallel.DistributedDataParallel)


def all_reduce(numbers):
    gradient = np.zeros(int(numbers), np.float32)
    return lambda: COMM.Allreduce(MPI.IN_PLACE, gradient)


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[COMM.rank % len(cores)]])
    call, times = globals()[sys.argv[1]](*sys.argv[2:]), []
    first = call()
    for _ in range(25):
        COMM.Barrier()
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    if COMM.rank == 0:
        print(first or 0, statistics.median(times), flush=True)
