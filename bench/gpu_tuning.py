"""Times the shipped CUDA tuning beside its neighbours, one change at a time, so that one run says what to change.

Usage: python bench/gpu_tuning.py [workload ...]
"""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import fastnn
from fastnn._backends.cuda import engine
from fastnn_kernels.cuda.devices import device_at
from fastnn_kernels.cuda.tables import DeviceTable
from fastnn_kernels.cuda.tuning import GpuTuning
from workloads import WORKLOADS, Workload

EPOCHS = 10
ONE_BLOCK = {"fit_threads": [256, 1024], "fit_tile_rows": [1, 4], "unroll": [2, 8]}
STAGES = {
    "stage_threads": [128, 512],
    "row_blocks": [50, 200],
    "update_blocks": [64, 256],
    "slices": [8, 32],
    "unroll": [8],
    "early_quads": [0, 32],
}
NEIGHBOURS = {
    "small": ONE_BLOCK | {"lone_work": [0]},
    "default": STAGES | {"lone_work": [1 << 20], "graph_steps": [16, 128]},
    "deep": STAGES,
    "images": STAGES | {"wide_weights": [1 << 16]},
    "wide": {"stage_threads": [128, 512], "row_blocks": [50, 200], "wide_weights": [1 << 13, 1 << 20]},
    "search": ONE_BLOCK | {"fit_threads": [128, 256]},
}
SEARCHED = Workload((16, 64, 64, 1), 32, 16_000)


def prepared(name, change, rows=None):
    """A function that trains with this change to the tuning. A search is of 128 fits."""
    workload = WORKLOADS.get(name, SEARCHED)
    X, y = workload._replace(rows=rows or workload.rows).data()
    with (device := device_at(0)):
        table = DeviceTable.uploaded(device, X)

    def train(epochs):
        engine.TUNING = GpuTuning(**change)
        if name in WORKLOADS:
            workload.trainer(device="cuda").fit(table, y, epochs=epochs, progress=False)
        else:
            fastnn.Ensemble(workload.trainer(device="cuda"), 128).fit(table, y, epochs=epochs, progress=False)

    return train


def compile_ahead(name, change):
    """Fills the disk cache."""
    prepared(name, change, 2 * WORKLOADS.get(name, SEARCHED).batch)(1)


def step_microseconds(name, change):
    """From the difference between a long fit and a short one, which leaves out what a call costs."""
    train, workload = prepared(name, change), WORKLOADS.get(name, SEARCHED)

    def seconds(epochs):
        began = time.perf_counter()
        train(epochs)
        return time.perf_counter() - began

    short, long = (min(seconds(epochs) for _ in range(3)) for epochs in (2, 2 + EPOCHS))
    return 1e6 * (long - short) / (EPOCHS * -(-workload.rows // workload.batch))


def main(*names):
    trials = [
        (name, change)
        for name in names or NEIGHBOURS
        for change in [{}, *({field: value} for field, values in NEIGHBOURS[name].items() for value in values)]
    ]
    with ProcessPoolExecutor(min(8, os.cpu_count()), multiprocessing.get_context("spawn")) as pool:
        errors = [job.exception() for job in [pool.submit(compile_ahead, *trial) for trial in trials]]
    print("\nTuning: µs a step, and the speed against what is shipped.")
    shipped = float("nan")
    for (name, change), error in zip(trials, errors, strict=True):
        label = ", ".join(f"{field} {getattr(GpuTuning(), field)} → {value}" for field, value in change.items())
        taken = float("nan") if error else step_microseconds(name, change)
        shipped = shipped if change else taken
        print(f"{name:8} {label or 'shipped':34} {taken:8.2f} {shipped / taken:5.2f}×  {error or ''}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
