"""Per-sample SGD beside FANN, a C library (Debian's libfann2): sigmoid layers and squared error, a row's time."""

import ctypes.util

import numpy as np
import pytest

import fastnn
from rivals import Local
from workloads import Workload

LIBRARY = ctypes.util.find_library("floatfann")
INCREMENTAL, SIGMOID, LINEAR_ERROR = 0, 3, 0  # from FANN's enumerations
RATE = 0.1


def fann(sizes, X, Y):
    library = ctypes.CDLL(LIBRARY)
    library.fann_create_standard_array.restype = library.fann_create_train.restype = ctypes.c_void_p
    library.fann_train_epoch.restype = ctypes.c_float
    net = ctypes.c_void_p(library.fann_create_standard_array(len(sizes), (ctypes.c_uint * len(sizes))(*sizes)))
    for setting, value in {
        "training_algorithm": INCREMENTAL,
        "train_error_function": LINEAR_ERROR,
        "activation_function_hidden": SIGMOID,
        "activation_function_output": SIGMOID,
        "learning_rate": ctypes.c_float(RATE),
    }.items():
        getattr(library, f"fann_set_{setting}")(net, value)

    class Data(ctypes.Structure):
        _fields_ = (
            ("error", ctypes.c_int),
            ("log_and_message", ctypes.c_void_p * 2),
            ("sizes", ctypes.c_uint * 3),
            ("tables", ctypes.POINTER(ctypes.c_void_p) * 2),
        )

    data = Data.from_address(library.fann_create_train(len(X), sizes[0], sizes[-1]))
    for rows, table in zip(data.tables, (X, Y), strict=True):
        ctypes.memmove(rows[0], table.ctypes.data, table.nbytes)
    return lambda: library.fann_train_epoch(net, ctypes.byref(data))


@pytest.mark.skipif(not LIBRARY, reason="needs FANN")
@pytest.mark.parametrize(
    ("sizes", "rows"), [((11, 6, 6, 1), 50_000), ((16, 64, 64, 26), 10_000), ((784, 128, 10), 2000)], ids=str
)
def test_per_sample_sgd(sizes, rows, race):
    X, labels = Workload(sizes, 1, rows).data()
    Y = np.eye(max(2, sizes[-1]), sizes[-1], dtype=np.float32)[labels]
    model = fastnn.Sequential([fastnn.Dense(units, "sigmoid") for units in sizes[1:]], seed=0)
    trainer = fastnn.Trainer(model, "half_squared_error", fastnn.SGD(RATE), batch_size=1, shuffle=False)
    contestants = lambda: trainer.fit(X, Y, epochs=1)["loss"][0], fann(sizes, X, Y)
    for epoch in contestants:
        assert epoch() > epoch()
    race(contestants[0], [Local("FANN", contestants[1])], calls=rows)
