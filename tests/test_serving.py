import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.sparse

import fastnn
from cases import ACTIVATIONS, BODIES, assert_same_weights, classifier, examples, regressor
from fastnn import Dense, Standardize, TargetScale
from fastnn._backends import online

NETWORKS = {
    **{name: [*body, Dense(3)] for name, body in BODIES.items()},
    **{str(activation): [Dense(19, activation), Dense(3, activation)] for activation in ACTIVATIONS},
    "both scalers": [Standardize(), Dense(7, "tanh"), Dense(3), TargetScale()],
}
X, Y = examples(75, 17, 3)
X = 0.3 * X * np.linspace(0.5, 2, 17)


def trained(name, dtype):
    trainer = regressor(*NETWORKS[name], dtype=dtype)
    trainer.fit(X, Y > 0 if name == "threshold" else 5 * Y + 2, epochs=2)
    return trainer.model


@numba.njit
def all_rows(predictor, rows, out):
    for index in range(len(rows)):
        predictor.predict(rows[index], out[index])
    return out


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", NETWORKS)
def test_onnx_and_numba_agree_with_predict(name, dtype, tmp_path):
    model, rows = trained(name, dtype), X.astype(dtype)
    model.to_onnx(path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    (exported,) = onnxruntime.InferenceSession(path).run(["Y"], {"X": rows})
    np.testing.assert_allclose(exported, model.predict(rows), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(all_rows(model.to_numba(), rows, np.empty(Y.shape)), exported, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", NETWORKS)
def test_input_gradient_matches_finite_differences(name, device):
    model, step = trained(name, "float64"), 1e-6
    by_input = [(model.predict(X + step * unit) - model.predict(X - step * unit)) / (2 * step) for unit in np.eye(17)]
    np.testing.assert_allclose(model.input_gradient(X, device=device), np.stack(by_input, 2), rtol=1e-5, atol=1e-6)


def test_input_gradient_of_sparse_rows():
    model = trained("narrow", "float32")
    np.testing.assert_allclose(model.input_gradient(scipy.sparse.csr_array(X)), model.input_gradient(X), atol=1e-6)


def test_numba_calls_allocate_nothing_and_check_their_input():
    model, out = trained("both scalers", "float32"), np.empty(3)
    predictor = pickle.loads(pickle.dumps(model.to_numba()))

    @numba.njit(_nrt=False)  # without the allocator, an allocation does not compile
    def call(x, out):
        predictor.predict(x, out)

    call(X[0], out)
    np.testing.assert_allclose(out, model.predict(X[:1])[0], rtol=1e-6)
    for row, cause in ((X[0, 1:], "length"), (X[0] * np.nan, "NaN")):
        with pytest.raises(ValueError, match=cause):
            call(row, out)


def test_each_prediction_is_its_callers_own():
    model, rows = trained("narrow", "float32"), np.split(X, len(X)) * 40
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(model.predict, rows))
    np.testing.assert_array_equal(np.concatenate(results), np.tile(model.predict(X), (40, 1)))
    assert all(result.flags.owndata for result in results)


@pytest.mark.filterwarnings("ignore:The number of unique classes")  # which scikit-learn 1.7 says of `classes`
def test_many_rows_need_their_result_and_a_constant():
    rows = np.ones((400_000, 17), np.float32)
    estimator = fastnn.MLPClassifier().partial_fit(rows[:100], np.arange(100), classes=range(100))
    for predict, allowance in ((trained("narrow", "float32").predict, 2e6), (estimator.predict, 25e6)):
        predict(rows[:9])
        tracemalloc.start()
        result, peak = predict(rows), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < result.nbytes + allowance


def spied(method, answered):
    def call(*arguments):
        answered.append((result := method(*arguments)) is not None)
        return result

    return call


@pytest.mark.parametrize("rows", [1, 5])
def test_the_shortcuts_give_the_bits_of_the_long_way(rows, monkeypatch):
    labels = np.arange(len(X)) % 3

    def stream():
        trainer = classifier(*BODIES["dropout"], optimizer=fastnn.Adam(fastnn.CosineDecay(0.01, 30)))
        estimator, seen = fastnn.MLPClassifier((9,), random_state=0, shuffle=False), []
        for start in range(0, 30, rows):
            batch = X[start : start + rows], labels[start : start + rows]
            seen += [trainer.step(*batch), estimator.partial_fit(*batch, classes=[0, 1, 2]).loss_]
            seen += [*trainer.model.predict(X[-1:])[0], *estimator.predict_proba(X[-1:])[0]]
        return seen, trainer.model.get_weights() + estimator.coefs_

    answered = []
    for kind, method in ((online.Stepper, "step"), (online.RowPredictor, "predict")):
        monkeypatch.setattr(kind, method, spied(getattr(kind, method), answered))
    short, calls = stream(), 30 // rows
    assert sum(answered) == 4 * calls - 2  # all but the first update of each
    monkeypatch.setattr(online, "MOST_ELEMENTS", 0)
    answered.clear()
    long = stream()
    assert not any(answered)
    np.testing.assert_allclose(short[0], long[0], rtol=1e-14)
    assert_same_weights(short[1], long[1])


@pytest.mark.parametrize(
    ("x", "y", "cause"), [(np.nan, 0, "NaN"), (1e300, 0, "too large"), (1, 3, "labels"), (1, 0.5, "labels")]
)
def test_a_bad_row_in_a_stream_changes_nothing(x, y, cause):
    trainer, untouched = classifier(), classifier()
    for _ in range(3):
        for each in (trainer, untouched):
            each.step(X[:1], [1])
        with pytest.raises(ValueError, match=cause):
            trainer.step(np.full((1, 17), x), np.array([y]))
    assert_same_weights(trainer.model, untouched.model)
