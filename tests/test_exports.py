"""Models and ensembles as C; and ensembles in every other form."""

import ctypes
import pickle
import shutil
import subprocess

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.model_selection import KFold

import fastnn
from cases import ACTIVATIONS, BODIES, examples, regressor
from expressions import random_activation
from fastnn import Dense, Ensemble

needs_compiler = pytest.mark.skipif(
    not shutil.which("cc"), reason="there is no C compiler, so to_c's files are not run"
)
X, y = examples(30, 5, 3)
LAYERS = {
    **BODIES,
    "activations": [fastnn.Residual([Dense(5, each), Dense(5)]) for each in ACTIVATIONS],
    "functions": [fastnn.Residual([Dense(5, random_activation(seed))]) for seed in range(12)],
}


def predicted_by_c(model, X, folder, dtype):
    model.to_c(folder / "net.c", "net")
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-O2", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, folder / "net.c", "-o", folder / "net.so", "-lm"], check=True)
    rows, outputs = np.ascontiguousarray(X, dtype), np.empty(model.predict(X).shape, dtype)
    for row, output in zip(rows, outputs, strict=True):
        ctypes.CDLL(folder / "net.so").net_predict(row.ctypes, output.ctypes)
    return outputs


def fitted_ensemble(**how):
    layers = (
        fastnn.Standardize(),
        Dense(7, lambda z: z * np.tanh(z)),
        fastnn.BatchNorm(),
        Dense(3),
        fastnn.TargetScale(),
    )
    return Ensemble(regressor(*layers, dtype="float64"), **how).fit(X, 100 + y, epochs=2)


@needs_compiler
@pytest.mark.parametrize("body", LAYERS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_c_agrees_with_predict(body, dtype, tmp_path):
    trainer, tolerance = regressor(*LAYERS[body], Dense(3), dtype=dtype, device="numpy"), np.finfo(dtype).eps * 2000
    trainer.fit(X, y, epochs=2)
    expected = trainer.model.predict(X, device="numpy")
    np.testing.assert_allclose(predicted_by_c(trainer.model, X, tmp_path, dtype), expected, tolerance, tolerance)


@needs_compiler
def test_names_stay_text_and_a_large_offset_gets_doubles(tmp_path):
    names = ["*/ int x; /*", "??/\n#error", "é\\", "@", "\0"]
    frame, trainer = pd.DataFrame(X + 1e9, columns=names), regressor(fastnn.Standardize(), Dense(3))
    trainer.fit(frame, y, epochs=1)
    np.testing.assert_allclose(predicted_by_c(trainer.model, frame, tmp_path, "float64"), trainer.model(frame), 0, 1e-5)
    assert [line for line in (tmp_path / "net.c").read_text().splitlines() if line.startswith("#")] == [
        "#include <math.h>"
    ]


@pytest.mark.parametrize("name", ["", "2x", "a b", "a\n", "é", "a(){}", None])
def test_a_name_that_is_no_identifier_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="C identifier"):
        fastnn.Sequential([Dense(1)], inputs=1).to_c(tmp_path / "net.c", name)
    assert not list(tmp_path.iterdir())


@needs_compiler
def test_an_ensemble_in_c(tmp_path):
    ensemble = fitted_ensemble(folds=3)
    np.testing.assert_allclose(predicted_by_c(ensemble, X, tmp_path, "float64"), ensemble(X), 1e-12)


def test_an_ensemble_does_all_that_a_model_does(tmp_path):
    ensemble, out = fitted_ensemble(folds=3), np.empty(3)
    ensemble.to_onnx(tmp_path / "onnx")
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(tmp_path / "onnx").run(None, {"X": X})[0], ensemble(X), 1e-12
    )
    pickle.loads(pickle.dumps(ensemble.to_numba())).predict(X[4], out)
    np.testing.assert_allclose(out, ensemble(X)[4], 1e-12)
    differences = np.stack([ensemble(X + step) - ensemble(X - step) for step in 1e-5 * np.eye(5)], 2) / 2e-5
    np.testing.assert_allclose(ensemble.input_gradient(X), differences, 1e-6, 1e-7)
    ensemble.save(tmp_path / "file")
    loaded = fastnn.load(tmp_path / "file")
    assert (loaded(X) == ensemble(X)).all()
    assert (loaded.fit(X, 100 + y, epochs=2)(X) == ensemble(X)).all()


def test_an_ensemble_whose_folds_no_file_holds_predicts_but_is_not_refitted(tmp_path):
    (ensemble := fitted_ensemble(folds=KFold(2))).save(tmp_path / "file")
    assert (fastnn.load(tmp_path / "file")(X) == ensemble(X)).all()
    with pytest.raises(ValueError, match="make a new Ensemble"):
        fastnn.load(tmp_path / "file").fit(X, y, epochs=1)
