"""The CUDA backend's own behaviour. Run with --cuda, on a GPU or with FASTNN_CUDA_TWIN=1."""

import copy
import dataclasses
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_digits

import fastnn
from cases import BODIES, TWIN, assert_same_weights, classifier, examples, interrupted, python, regressor
from fastnn import SGD, Adam, BatchNorm, Dense, DivergenceError, Dropout, Standardize, TargetScale
from fastnn._backends.protocol import Dataset
from fastnn.model import built
from fastnn_kernels.cuda import methods, traversal
from fastnn_kernels.cuda.device import Buffer
from fastnn_kernels.cuda.devices import device_at, require_devices
from fastnn_kernels.cuda.kernels import fit_kernel
from fastnn_kernels.cuda.tables import DeviceTable
from fastnn_kernels.graph.tensors import Operation, Tensor
from raw_cases import shop

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")]
X, y = examples(14, 3, 3, "cross_entropy")


def small(device="cuda", units=4, rate=0.05, **settings):
    layers = [Standardize(), Dense(units, "tanh", l2=0.01), Dropout(0.2)]
    return classifier(*layers, optimizer=Adam(rate), batch_size=6, dtype="float64", device=device, **settings)


def assert_close_weights(first, second):
    for ours, theirs in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


on_hardware = pytest.mark.skipif(TWIN, reason="needs a GPU")


@pytest.fixture
def calls(monkeypatch):
    """`calls(name)` lists, from now on, the arguments of each call of that method of the device."""

    def watch(name):
        made, method = [], getattr(device_at(0), name)
        monkeypatch.setattr(device_at(0), name, lambda *arguments: made.append(arguments) or method(*arguments))
        return made

    return watch


def test_digits_reach_97_percent(cuda_method, calls):
    table, labels = load_digits(return_X_y=True)
    held, launches, products = np.arange(len(labels)) % 5 == 0, calls("launch"), calls("gemm")
    trainer = classifier(Dense(64, "relu"), classes=10, optimizer=Adam(0.01), batch_size=32, device="cuda")
    trainer.fit(table[~held] / 16, labels[~held], epochs=12)
    in_one_block = any(launch.kernel.name == "whole_fit" for launch, *_ in launches)
    assert (in_one_block, bool(products)) == (cuda_method == "block", cuda_method == "cublas")
    assert trainer.evaluate(table[held] / 16, labels[held])["accuracy"] >= 0.97


@pytest.mark.usefixtures("cuda_method")
@pytest.mark.parametrize("body", ["residual", "batch norm", "softmax inside", "min-max"])
def test_each_layers_output_and_the_gradient_by_the_inputs(body):
    (table, labels), trainer = (
        examples(21, 6, 5, "cross_entropy"),
        classifier(*BODIES[body], classes=5, dtype="float64"),
    )
    trainer.fit(table, labels, epochs=1)
    model = trainer.model
    for layer in range(len(model.layers)):
        np.testing.assert_allclose(
            *(model.predict(table, layer=layer, device=x) for x in ("cuda", "numpy")), atol=1e-12
        )
    np.testing.assert_allclose(*(model.input_gradient(table, device=x) for x in ("cuda", "numpy")), atol=1e-12)


def test_a_gradient_that_is_zero_everywhere():
    assert not fastnn.Sequential([Dense(2, "threshold")]).input_gradient(X, device="cuda").any()


def assert_fits_as_the_reference(make, table, targets, **fit):
    ours, theirs = make(device="cuda"), make(device="numpy")
    histories = [trainer.fit(table, targets, **fit) for trainer in (ours, theirs)]
    np.testing.assert_allclose(*(list(history.values()) for history in histories), rtol=1e-9)
    assert histories[0].best_epoch == histories[1].best_epoch
    assert_close_weights(ours.model, theirs.model)
    return histories[0]


def normed(batch_size=5, **settings):
    layers = Dense(6, "tanh", l2=0.01, bias=False), BatchNorm(), Dropout(0.2)
    return classifier(*layers, optimizer=Adam(0.05), batch_size=batch_size, dtype="float64", **settings)


@pytest.mark.usefixtures("cuda_method")
@pytest.mark.parametrize("slice_seconds", [1e-9, 2e-5, 0.05])
def test_patience_ends_a_fit_on_the_device_however_it_is_sliced(slice_seconds, tune):
    tune(slice_seconds=slice_seconds)
    (table, labels), held_out = examples(171, 3, 3, "cross_entropy"), examples(40, 3, 3, "cross_entropy", seed=1)
    history = assert_fits_as_the_reference(normed, table, labels, epochs=50, validation=held_out, patience=2)
    assert len(history["loss"]) < 50


@pytest.mark.usefixtures("cuda_method")
@pytest.mark.parametrize("shuffle", [True, False, "blocks"])
def test_rows_of_no_weight_are_never_read(shuffle):
    (table, labels), weights = examples(40, 3, 3, "cross_entropy"), np.arange(40) % 3
    table[weights == 0] = 1e300
    make = lambda device: normed(shuffle=shuffle, device=device)  # noqa: E731
    assert_fits_as_the_reference(make, table, labels, epochs=2, sample_weight=weights)


@pytest.mark.usefixtures("cuda_method")
def test_little_shared_memory_small_kernels_and_little_scratch(monkeypatch, tune):
    """The state and most tensors then lie in global memory, and the measured rows come in several batches."""
    monkeypatch.setattr(methods.Method, "shared_size", 4 * 256 * 4 + 200)
    monkeypatch.setattr(traversal, "MOST_WORK", 100_000)
    tune(kernel_size=2)

    def make(device):
        layers = Dense(70, "tanh", l1=0.01), fastnn.LayerNorm(), Dense(40, "gelu")
        return classifier(*layers, optimizer=SGD(0.1, 0.5), batch_size=21, dtype="float64", device=device)

    assert_fits_as_the_reference(make, *examples(200, 3, 3, "cross_entropy"), epochs=2, validation=0.5)


@pytest.mark.usefixtures("cuda_method")
@pytest.mark.parametrize("validation", [None, 0.2])
def test_batch_norm_is_calibrated_in_batches(validation, monkeypatch):
    monkeypatch.setattr(traversal, "MOST_SCRATCH", 200)

    def make(device):
        return classifier(*BODIES["batch norm"], optimizer=SGD(0.1), batch_size=30, dtype="float64", device=device)

    assert_fits_as_the_reference(make, *examples(101, 3, 3, "cross_entropy"), epochs=2, validation=validation)


def test_frozen_batch_norm_and_a_parameter_without_an_update():
    def make(device):
        layers = Dense(5, "tanh"), BatchNorm(trainable=False), Dense(4, trainable=False)
        trainer = classifier(*layers, batch_size=6, dtype="float64", device=device)
        trainer.model.network = network = built(trainer.model, X.shape[1])
        for name, value in {"gain": 2, "shift": 1, "mean": 0.5, "variance": 3}.items():
            network.arrays[f"1.{name}"][...] = value
        return trainer

    assert_fits_as_the_reference(make, X, y, epochs=2)


def test_an_unknown_operation_is_an_error():
    @dataclasses.dataclass(frozen=True)
    class Novel(Operation):
        x: Tensor

    class NovelLayer(Dropout):
        def forward(self, x, scope):
            return scope(Novel(x))

    with pytest.raises(NotImplementedError, match="CUDA has no Novel"):
        fastnn.Sequential([Dense(2), NovelLayer(0.1)]).predict(X, device="cuda")


@pytest.mark.usefixtures("cuda_method")
@pytest.mark.parametrize("most", [0.01, 100])
def test_clipping(most):
    def change(optimizer, device):
        layers = Dense(5, "tanh", l2=0.3), Dense(6, l2=0.5, trainable=False), BatchNorm(), Dense(7, "tanh", l1=0.1)
        trainer = classifier(*layers, optimizer=optimizer, dtype="float64", device=device)
        trainer.model.network = built(trainer.model, 3)
        arrays = trainer.model.network.arrays
        learned = [name for name in arrays if name.endswith(("weights", "bias", "gain", "shift"))]
        before = np.concatenate([arrays[name].ravel() for name in learned])
        trainer.step(X, y)
        return np.concatenate([arrays[name].ravel() for name in learned]) - before

    gradient = -change(SGD(1), "numpy")
    decay, factor = change(SGD(1, weight_decay=0.1), "numpy") + gradient, min(1, most / np.linalg.norm(gradient))
    assert (factor < 1) == (most < 1)
    np.testing.assert_allclose(
        change(SGD(1, weight_decay=0.1, clip_norm=most), "cuda"), decay - factor * gradient, atol=1e-12
    )


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_a_precision_rounds_only_the_wide_layers_products_in_training(precision, calls):
    (table, targets), products, losses = examples(96, 512, 2), calls("gemm"), []
    for chosen in (precision, None):
        trainer = regressor(
            Dense(512, "relu"), Dense(2), optimizer=SGD(0.01), batch_size=32, device="cuda", precision=chosen
        )
        losses.append(trainer.fit(table, targets, epochs=2, validation=1 / 3)["loss"])
        assert [product.precision for (product,) in products[:5]] == [chosen] * 4 + [None]
        products.clear()
    assert losses[0] != losses[1]
    np.testing.assert_allclose(*losses, rtol=0.02)


@pytest.mark.usefixtures("cuda_method")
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


@pytest.mark.usefixtures("cuda_method")
def test_more_epochs_move_no_more_between_host_and_device(calls):
    reads, writes, counts = calls("read"), calls("write"), []
    for epochs in (1, 9):
        small().fit(X, y, epochs=epochs, validation=(X, y))
        counts.append((len(reads), len(writes)))
        reads.clear(), writes.clear()
    assert counts[0] == counts[1]


@pytest.mark.parametrize("searches", [False, True])
def test_a_table_is_uploaded_once_in_a_call(searches, calls):
    writes = calls("write")
    if searches:
        fastnn.cross_validate(small(), X, y, folds=4, epochs=1)
    else:
        small().fit(X, y, epochs=1, validation=0.3)
    assert sum(data.shape == X.shape for _, data in writes) == 1


def test_an_array_that_changed_between_calls_is_uploaded_again():
    trainer, table = small(), X.copy()
    trainer.fit(table, y, epochs=1)
    table += 1
    np.testing.assert_allclose(trainer.model.predict(table, device="cuda"), trainer.model.predict(table))


@pytest.mark.usefixtures("cuda_method")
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


def test_a_search_runs_its_fits_in_shared_launches(calls):
    launches = calls("launch")
    settings = {"folds": 2, "epochs": 3, "validation": 0.3, "patience": 1, "scoring": "neg_log_loss"}
    grid = {"units": [2, 5], "rate": [0.3, 1e200]}
    theirs, ours = (
        fastnn.grid_search(small, grid | {"device": [device]}, X, y, **settings) for device in ("cpu", "cuda")
    )
    assert [launch.blocks for launch, *_ in launches if launch.kernel.name == "whole_fit"][:2] == [4, 4]
    for mine, expected in zip(ours.candidates, theirs.candidates, strict=True):
        np.testing.assert_allclose(mine.scores, expected.scores)
    assert_close_weights(ours.best_model, theirs.best_model)


def test_a_search_compiles_once_for_a_shape_and_its_python_does_not_grow_with_the_epochs():
    def build(rate, l2, dropout, seed, device="cuda"):
        layers = Dense(11, "relu", l2=l2), Dropout(dropout)
        return classifier(*layers, optimizer=Adam(rate), seed=seed, batch_size=4, dtype="float64", device=device)

    def search(epochs, device="cuda"):
        grid = {"rate": [0.1, 0.01], "l2": [0.1, 0.02], "dropout": [0.1, 0.5], "seed": [1, 2], "device": [device]}
        return fastnn.grid_search(build, grid, X, y, folds=3, epochs=epochs, scoring="neg_log_loss", progress=False)

    def python_calls(epochs):
        events = []
        sys.setprofile(lambda frame, event, _: event == "call" and events.append(frame.f_code.co_filename))
        try:
            search(epochs)
        finally:
            sys.setprofile(None)
        return sum("fastnn" in name for name in events)

    before = fit_kernel.cache_info().misses
    for ours, theirs in zip(search(2).candidates, search(2, "numpy").candidates, strict=True):
        np.testing.assert_allclose(ours.scores, theirs.scores)
    assert fit_kernel.cache_info().misses == before + 1
    assert python_calls(40) <= 1.02 * python_calls(2)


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
    with pytest.raises(ValueError, match=r'no device="cuda:99": this process sees \d+ GPU'):
        classifier(device="cuda:99")
    with pytest.raises(ValueError, match="unknown device 'cuda:one'"):
        classifier(device="cuda:one")


def test_a_model_trained_on_the_gpu_predicts_without_one(tmp_path):
    trainer = small()
    trainer.fit(X, y, epochs=1)
    (tmp_path / "trainer").write_bytes(pickle.dumps(trainer))
    source = """
        import pickle, sys
        predicted = pickle.load(open(sys.argv[1], "rb")).model.predict([[0, 1, 2]])
        print(predicted[0, 0], "fastnn_kernels.cuda" in sys.modules)
    """
    predicted, touched = python(source, tmp_path / "trainer", CUDA_VISIBLE_DEVICES="", FASTNN_CUDA_TWIN="0").split()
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
    assert "nvidia-smi" in python(source, CUDA_VISIBLE_DEVICES="", FASTNN_CUDA_TWIN="0")
    assert 'pip install ".[cuda]"' in python(source, "cuda.bindings", FASTNN_CUDA_TWIN="0")


class OnDevice:
    """A column-major array that offers only the CUDA array interface, as CuPy's and PyTorch's do."""

    def __init__(self, array, ordinal=0):
        with (device := device_at(ordinal)):
            self.buffer, layout = Buffer.of(device, array.T), np.asfortranarray(array).__array_interface__
        self.__cuda_array_interface__ = layout | {"data": (self.buffer.address, False)}


def test_a_second_gpu():
    if require_devices() < 2:
        pytest.skip("needs two GPUs")
    first, second = small(), small("cuda:1")
    first.fit(X, y, epochs=1)
    second.fit(OnDevice(X, 1), y, epochs=1)
    assert_close_weights(first.model, second.model)
    with pytest.raises(ValueError, match='X is on cuda:1, but the work is on cuda:0: use device="cuda:1"'):
        first.fit(OnDevice(X, 1), y, epochs=1)


def test_targets_that_convert_as_jax_arrays_do():
    class Targets(OnDevice):
        def __array__(self, dtype=None, copy=None):
            return y

    assert classifier(device="cuda").step(X, Targets(y)) == classifier(device="cuda").step(X, y)


@pytest.mark.parametrize("last", [[], [TargetScale(1.7e9, 3)]], ids=["plain", "scaled"])
def test_predictions_can_stay_on_the_device(last, calls):
    model = fastnn.Sequential([Dense(40, "exp"), Dense(5), *last], seed=0)
    network, table = built(model, 3), examples(300, 3, 1)[0]
    backend, output, reads = network.backend("cuda"), network.architecture.inference.output, calls("read")
    outputs, has_nan = backend.predict_on_device(network.scaled(Dataset(table)), output)
    assert not has_nan
    assert max(data.size for _, data in reads) < len(table)
    np.testing.assert_array_equal(DeviceTable.borrowed(outputs).copy_to_host(), model.predict(table, device="cuda"))
    kept = model.predict(table, device="cuda", keep_on_device=True)
    np.testing.assert_array_equal(DeviceTable.borrowed(kept).copy_to_host(), model.predict(table, device="cuda"))
    table[-1] = 1e4
    with pytest.raises(ValueError, match=r"X\[299\] overflows"):
        model.predict(table, device="cuda", keep_on_device=True)
    assert backend.predict_on_device(network.scaled(Dataset(table)), output)[1]
    with pytest.raises(ValueError, match='needs device="cuda"'):
        network.backend("cpu").predict_on_device(Dataset(table), output)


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


@on_hardware
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_cupy_and_pytorch_arrays(library):
    module = pytest.importorskip(library)
    moved = module.asarray if library == "cupy" else lambda array: module.from_numpy(array).cuda()
    ours, theirs = small(), small()
    ours.fit(moved(np.repeat(X, 2, 1))[:, ::2], moved(y), epochs=2)
    theirs.fit(X, y, epochs=2)
    assert_close_weights(ours.model, theirs.model)


@on_hardware
def test_too_little_memory():
    with pytest.raises(MemoryError, match="the GPU has no room"), device_at(0):
        Buffer(device_at(0), 1 << 40, np.float32)


def test_predictions_from_many_threads():
    model, (table, _) = classifier(Dense(50, "relu")).model, examples(4000, 5, 3)
    expected = model.predict(table)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda rows: model.predict(rows, device="cuda"), np.split(table, 20)))
    np.testing.assert_allclose(np.concatenate(parts), expected, atol=1e-6)


@pytest.mark.usefixtures("cuda_method")
def test_ctrl_c_undoes_the_epoch_under_way(tune):
    tune(slice_seconds=1e-3)
    trainer, rows = classifier(batch_size=1, shuffle=False, device="cuda"), 5_000_000
    table, labels = np.ones((rows, 3), np.float32), np.zeros(rows, np.int32)
    trainer.fit(X, y, epochs=1)
    before = trainer.model.get_weights()
    with interrupted(0.5):
        trainer.fit(table, labels, epochs=1)
    assert_same_weights(trainer.model, before)


@pytest.mark.usefixtures("cuda_method")
def test_ctrl_c_after_any_launch_leaves_a_whole_epoch(monkeypatch, tune):
    tune(slice_seconds=1.1e-5)
    trainer, device, launch, states = regressor(batch_size=5, device="cuda"), device_at(0), device_at(0).launch, []
    for _ in range(5):
        states.append(copy.deepcopy(trainer))
        trainer.fit(X, y, epochs=1)
    following = [state.step(X, y) for state in copy.deepcopy(states)]
    reached = set()
    for last in itertools.count():
        turns, trainer = itertools.count(), copy.deepcopy(states[0])

        def launch_and_press(*arguments, turns=turns, last=last):
            launch(*arguments)
            if next(turns) == last:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(device, "launch", launch_and_press)
            try:
                trainer.fit(X, y, epochs=4)
                break
            except KeyboardInterrupt:
                pass
        reached.add(following.index(trainer.step(X, y)))
    assert {0, 1} <= reached


def test_a_tabular_estimator():
    X, y = shop(300)
    ours, on_the_cpu = (fastnn.TabularRegressor(random_state=0, device=device).fit(X, y) for device in ("cuda", "cpu"))
    assert ours.score(X, y) == pytest.approx(on_the_cpu.score(X, y), abs=0.02)
    np.testing.assert_allclose(ours.predict(X), ours.set_params(device="cpu").predict(X), atol=1e-4)
