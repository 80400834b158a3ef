"""Prediction and learning a row at a time, input checks included, beside ONNX Runtime and scikit-learn."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path

import numba
import numpy as np
import pytest
from sklearn import neural_network

import fastnn
from rivals import at_each_thread_count
from workloads import Workload

NETWORK = Workload((16, 64, 64, 26), 32, 200_000)
CALLS = 1000  # of one row each, timed together, since a clock costs a tenth of one
needs_onnx = pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs ONNX Runtime")
data = functools.cache(NETWORK.data)


def row_by_row(call, *arrays):
    rows = [[array[index : index + 1] for array in arrays] for index in range(CALLS)]
    return lambda: [call(*row) for row in rows][-1]


def onnx_runtime(rows, network=NETWORK):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    with tempfile.TemporaryDirectory() as folder:
        network.trainer().model.to_onnx(path := Path(folder) / "model.onnx")
        run = onnxruntime.InferenceSession(path, options).run
    X, _ = network.data()
    if rows > 1:
        return lambda: run(None, {"X": X})[0]
    single_rows = [X[index : index + 1] for index in range(CALLS)]
    return lambda: [run(None, {"X": row}) for row in single_rows][-1][0]


def estimator(kind, dtype="float32"):
    warnings.simplefilter("ignore")
    X, y = (array[:CALLS] for array in data())
    return kind(NETWORK.sizes[1:-1], random_state=0).partial_fit(X.astype(dtype), y, classes=range(NETWORK.sizes[-1]))


def predictions(kind, method):
    return row_by_row(getattr(estimator(kind), method), data()[0])


def partial_fits(kind, dtype):
    learn = row_by_row(estimator(kind, dtype).partial_fit, data()[0].astype(dtype), data()[1])
    return lambda: learn().loss_


@needs_onnx
@pytest.mark.parametrize("rows", [1, NETWORK.rows])
def test_predict(rows, race):
    predict, (X, _) = NETWORK.trainer().model.predict, data()
    ours = row_by_row(predict, X) if rows == 1 else lambda: predict(X)
    rivals = at_each_thread_count("ONNX Runtime", onnx_runtime, rows)
    np.testing.assert_allclose(ours(), rivals[0].answer(), atol=1e-5)
    race(ours, rivals, calls=CALLS if rows == 1 else 1)


@needs_onnx
@pytest.mark.parametrize("sizes", [(8, 32, 4), (30, 100, 1), (54, 256, 128, 64, 7)], ids=str)
def test_predict_other_shapes(sizes, race):
    network = NETWORK._replace(sizes=sizes)
    ours = functools.partial(network.trainer().model.predict, network.data()[0])
    rivals = at_each_thread_count("ONNX Runtime", onnx_runtime, network.rows, network)
    np.testing.assert_allclose(ours(), rivals[0].answer(), atol=1e-5)
    race(ours, rivals)


@needs_onnx
def test_predict_from_njit(race):
    @numba.njit
    def simulate(predictor, X, out):
        for row in X:
            predictor.predict(row, out)
        return out

    arguments = NETWORK.trainer().model.to_numba(), data()[0][:CALLS], np.empty(NETWORK.sizes[-1], np.float32)
    rivals = at_each_thread_count("ONNX Runtime", onnx_runtime, 1)
    np.testing.assert_allclose(simulate(*arguments), rivals[0].answer()[0], atol=1e-5)
    race(lambda: simulate(*arguments), rivals, calls=CALLS)


@needs_onnx
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_predict_from_c(race, tmp_path):
    """The loop is in a file of its own, so each row is a real call."""
    NETWORK.trainer().model.to_c(tmp_path / "model.c")
    loop = f"void rows(float *x, float *y) {{ for (int i = 0; i < {CALLS}; i++) model_predict(x + 16 * i, y); }}"
    (tmp_path / "loop.c").write_text(f"void model_predict(const float *, float *);\n{loop}\n")
    flags = ["-std=c99", "-O3", "-march=native", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "model.c", "loop.c", "-o", "model.so", "-lm"], cwd=tmp_path, check=True)
    out = np.empty(NETWORK.sizes[-1], np.float32)
    ours = functools.partial(ctypes.CDLL(tmp_path / "model.so").rows, data()[0].ctypes, out.ctypes)
    rivals = at_each_thread_count("ONNX Runtime", onnx_runtime, 1)
    ours()
    np.testing.assert_allclose(out, rivals[0].answer()[0], atol=1e-5)
    race(ours, rivals, calls=CALLS)


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_estimator_one_row(method, race):
    ours = predictions(fastnn.MLPClassifier, method)
    rivals = at_each_thread_count("scikit-learn", predictions, neural_network.MLPClassifier, method)
    np.testing.assert_allclose(ours(), rivals[0].answer(), atol=1e-4)
    race(ours, rivals, calls=CALLS)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_partial_fit(dtype, race):
    ours = partial_fits(fastnn.MLPClassifier, dtype)
    rivals = at_each_thread_count("scikit-learn", partial_fits, neural_network.MLPClassifier, dtype)
    if (first := ours()) and dtype == "float64":  # a thousand steps magnify float32's rounding
        assert first == pytest.approx(rivals[0].answer(), rel=1e-3)
    race(ours, rivals, calls=CALLS)


def test_step(race):
    ours, reference = (
        row_by_row(NETWORK.trainer("float64", device=device).step, *data()) for device in ("cpu", "numpy")
    )
    assert ours() == pytest.approx(reference(), rel=1e-3)
    rivals = at_each_thread_count("scikit-learn", partial_fits, neural_network.MLPClassifier, "float32")
    race(row_by_row(NETWORK.trainer().step, *data()), rivals, calls=CALLS)
