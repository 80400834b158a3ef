"""The CUDA backend's own behaviour. Run with --cuda, on a GPU or in the simulator."""

import _thread
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

import fastnn
from cases import assert_same_weights, classifier, examples, python, regressor
from fastnn import SGD, Adam, BatchNorm, Dense, DivergenceError, Dropout, Standardize, TargetScale

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")]
X, y = examples(14, 3, 3, "cross_entropy")


def small(device="cuda", units=4, rate=0.05, **settings):
    layers = [Standardize(), Dense(units, "tanh", l2=0.01), Dropout(0.2)]
    return classifier(*layers, optimizer=Adam(rate), batch_size=6, dtype="float64", device=device, **settings)


def assert_close_weights(first, second):
    for ours, theirs in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


@pytest.fixture
def on_hardware():
    from fastnn_kernels.cuda.primitives import SIMULATED

    if SIMULATED:
        pytest.skip("needs a GPU")


@pytest.mark.usefixtures("cuda_mode")
def test_instalments_and_reloads_give_the_same_bits():
    whole, parts = (classifier(Dense(4), BatchNorm(), batch_size=6, device="cuda") for _ in range(2))
    whole.fit(X, y, epochs=2)
    parts.fit(X, y, epochs=1)
    parts = copy.deepcopy(parts)
    parts.fit(X, y, epochs=1)
    assert_same_weights(whole.model, parts.model)


def test_devices_take_turns_with_patience_callbacks_and_steps():
    def halve(epoch):
        epoch.trainer.model.set_weights([0.5 * array for array in epoch.trainer.model.get_weights()[2:]])
        epoch.trainer.optimizer = SGD(0.1, 0.5)

    trainers = small("cpu"), small("cpu")
    for trainer, device in zip(trainers, ("cpu", "cuda"), strict=True):
        trainer.fit(X, y, epochs=1)
        trainer.device = device
        trainer.fit(X, y, epochs=3, validation=(X, (y + 1) % 3), patience=1)
        trainer.fit(X, y, epochs=2, callbacks=[halve])
        trainer.step(X[:1], y[:1])
        trainer.device = "cpu"
        trainer.step(X, y)
    assert_close_weights(*(trainer.model for trainer in trainers))


def test_state_and_data_stay_on_the_device_for_a_fit(monkeypatch):
    from fastnn_kernels.cuda.runtime import Buffer

    moved, read, write = [], Buffer.read, Buffer.write
    monkeypatch.setattr(Buffer, "read", lambda self, count=None: moved.append(count or 0) or read(self, count))
    monkeypatch.setattr(Buffer, "write", lambda self, array: moved.append(array.size) or write(self, array))

    def large_copies(epochs):
        moved.clear()
        regressor(batch_size=None, device="cuda").fit(X, y, epochs=epochs, validation=(X, y))
        return sum(size >= len(X) for size in moved)

    large_copies(1)
    assert large_copies(4) == large_copies(1) > 0


def test_an_array_that_changed_between_calls_is_uploaded_again():
    trainer, table = small(), X.copy()
    trainer.fit(table, y, epochs=1)
    table += 1
    np.testing.assert_allclose(trainer.model.predict(table, device="cuda"), trainer.model.predict(table))


@pytest.mark.usefixtures("cuda_mode")
def test_divergence_is_undone():
    upset, calm = (regressor(optimizer=Adam(0.1), device="cuda") for _ in range(2))
    for trainer in (upset, calm):
        trainer.step(X, y)
    with pytest.raises(DivergenceError, match="loss reached"):
        upset.fit(X, y * 1e30, epochs=1)
    assert upset.step(X, y) == calm.step(X, y)
    assert_same_weights(upset.model, calm.model)
    with pytest.raises(DivergenceError, match="update overflowed"):
        regressor(optimizer=SGD(1e30), device="cuda").step([[1e10]], [0])


@pytest.mark.parametrize("form", ["u1", "f2", "i8", "?", "fortran", "strided"])
def test_any_table(form):
    table = np.abs(np.rint(3 * X))
    table = (
        {"fortran": np.asfortranarray(table), "strided": table[::-1]}.get(form) if len(form) > 2 else table.astype(form)
    )
    model = fastnn.Sequential([Standardize(1.5, 2), Dense(2), TargetScale(1.7e9, 1)], seed=0)
    np.testing.assert_allclose(model.predict(table, device="cuda"), model.predict(table), rtol=1e-14)


def test_a_search_runs_its_fits_in_shared_launches(monkeypatch):
    from fastnn_kernels.cuda import running

    sizes, run = [], running.run
    monkeypatch.setattr(running, "run", lambda pairs, *rest: sizes.append(len(pairs)) or run(pairs, *rest))
    settings = {"folds": 2, "epochs": 3, "validation": 0.3, "patience": 1, "scoring": "neg_log_loss"}
    grid = {"units": [2, 5], "rate": [0.3, 1e200]}
    theirs, ours = (
        fastnn.grid_search(small, grid | {"device": [device]}, X, y, **settings) for device in ("cpu", "cuda")
    )
    assert max(sizes) == 8
    for mine, expected in zip(ours.candidates, theirs.candidates, strict=True):
        np.testing.assert_allclose(mine.scores, expected.scores)
    assert_close_weights(ours.best_model, theirs.best_model)


def test_an_ensemble():
    ours, theirs = (fastnn.Ensemble(small(device), 4).fit(X, y, epochs=1) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(ours.predict(X, device="cuda"), theirs.predict(X))


@pytest.mark.parametrize(
    "parameters", [{"solver": "lbfgs"}, {"early_stopping": True, "validation_fraction": 0.3, "batch_size": 4}]
)
def test_an_estimator(parameters):
    ours, theirs = (
        fastnn.MLPClassifier(3, max_iter=2, alpha=0.1, random_state=0, device=device, **parameters)
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(ours.fit(X, y).predict_proba(X), theirs.fit(X, y).predict_proba(X))


def test_what_it_cannot_do_is_refused_by_name():
    trainer = classifier(device="cuda")
    with pytest.raises(ValueError, match="does not take sparse input"):
        trainer.fit(scipy.sparse.csr_array(X), y, epochs=1)
    for layer in (fastnn.LayerNorm(), fastnn.Residual([Dense(3)])):
        with pytest.raises(ValueError, match="Residual and LayerNorm"):
            classifier(layer, device="cuda").fit(X, y, epochs=1)


def test_a_block_asks_for_no_more_shared_memory_than_there_is():
    from fastnn.model import built
    from fastnn_kernels.cpu.schedule.batching import Form
    from fastnn_kernels.cuda import runtime
    from fastnn_kernels.cuda.program import Purpose
    from fastnn_kernels.graph.steps import Objective

    on_chip = set()
    for units in range(1, 400, 13):
        engine = built(fastnn.Sequential([Dense(units), Dense(30)], dtype="float64"), 20).backend("cuda")
        workspace = engine.workspace(
            Purpose(engine.architecture.training, Form(), Objective("mse"), 8), 2, crowded=True
        )
        assert workspace.shared_bytes <= runtime.limits().shared_bytes
        on_chip.add(workspace.on_chip)
    assert on_chip == {True, False}


def test_a_model_trained_on_the_gpu_predicts_without_one(tmp_path):
    trainer = small()
    trainer.fit(X, y, epochs=1)
    (tmp_path / "trainer").write_bytes(pickle.dumps(trainer))
    source = """
        import pickle, sys
        print(pickle.load(open(sys.argv[1], "rb")).model.predict([[0, 1, 2]])[0, 0], "numba.cuda" in sys.modules)
    """
    predicted, touched = python(source, tmp_path / "trainer", CUDA_VISIBLE_DEVICES="", NUMBA_ENABLE_CUDASIM="0").split()
    assert (float(predicted), touched) == (trainer.model.predict([[0, 1, 2]])[0, 0], "False")


def test_without_a_gpu_or_the_extra_the_error_says_what_to_do():
    source = """
        import sys, fastnn
        sys.modules.update({name: None for name in sys.argv[1:]})
        try:
            fastnn.Trainer(fastnn.Sequential(), "mse", "sgd", device="cuda")
        except (ImportError, RuntimeError) as error:
            print(error)
    """
    assert "nvidia-smi" in python(source, CUDA_VISIBLE_DEVICES="", NUMBA_ENABLE_CUDASIM="0")
    assert 'pip install ".[cuda]"' in python(source, "numba_cuda")


class OnDevice:
    """A column-major array that offers only the CUDA array interface, as CuPy's and PyTorch's do."""

    def __init__(self, array):
        from fastnn_kernels.cuda.runtime import Buffer, stream

        self.buffer, layout = Buffer.of(array.T), np.asfortranarray(array).__array_interface__
        self.__cuda_array_interface__ = layout | {"data": (self.buffer.address, False)}
        stream().synchronize()


def test_a_table_on_the_device_is_checked_scaled_and_used_there():
    ours, theirs = small(), small("cpu")
    for trainer, table in ((ours, OnDevice(1e6 + X)), (theirs, 1e6 + X)):
        trainer.fit(table, y, epochs=1, validation=0.3)
    assert_close_weights(ours.model, theirs.model)
    scores = [fastnn.cross_validate(small(), table, y, folds=2, epochs=1).scores.tolist() for table in (OnDevice(X), X)]
    assert scores[0] == scores[1]
    with pytest.raises(ValueError, match="NaN or infinity in column 1"):
        ours.step(OnDevice(np.array([[0, np.nan, 0], [0, 1, 0]])), y[:2])
    with pytest.raises(ValueError, match="X is on the GPU"):
        ours.model.predict(OnDevice(X))


@pytest.mark.usefixtures("on_hardware")
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_cupy_and_pytorch_arrays(library):
    module = pytest.importorskip(library)
    moved = module.asarray if library == "cupy" else lambda array: module.from_numpy(array).cuda()
    ours, theirs = small(), small()
    ours.fit(moved(np.repeat(X, 2, 1))[:, ::2], moved(y), epochs=2)
    theirs.fit(X, y, epochs=2)
    assert_close_weights(ours.model, theirs.model)


@pytest.mark.usefixtures("on_hardware")
def test_too_little_memory():
    from fastnn_kernels.cuda.runtime import Buffer

    with pytest.raises(MemoryError, match="the GPU has no room"):
        Buffer(1 << 40, np.float32)


@pytest.mark.usefixtures("on_hardware")
def test_predictions_from_many_threads():
    model, (table, _) = classifier(Dense(50, "relu")).model, examples(4000, 5, 3)
    expected = model.predict(table)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda rows: model.predict(rows, device="cuda"), np.split(table, 20)))
    np.testing.assert_allclose(np.concatenate(parts), expected, atol=1e-6)


@pytest.mark.usefixtures("on_hardware", "cuda_mode")
def test_ctrl_c_undoes_the_epoch_under_way():
    trainer, rows = classifier(batch_size=1, device="cuda"), 20_000_000
    trainer.fit(X, y, epochs=1)
    before = trainer.model.get_weights()
    threading.Timer(1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(np.ones((rows, 3), np.uint8), np.zeros(rows, np.int32), epochs=1)
    assert_same_weights(trainer.model, before)
