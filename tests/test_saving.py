import contextlib
import copy
import json
import os
import pickle
import signal
import struct
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import fastnn
from cases import ACTIVATIONS, BODIES, LOSSES, OPTIMIZERS, assert_same_weights, examples, last_layer, python, regressor
from fastnn import BatchNorm, Dense, Dropout, Standardize, TargetScale, Trainer

X, Y = examples(70, 5, 2)


def rich_trainer():
    layers = [Standardize(), Dense(20, "relu", l2=1e-3), Dropout(0.2), BatchNorm(), Dense(2), TargetScale()]
    return regressor(*layers, optimizer=fastnn.Adam(fastnn.WarmUp(fastnn.CosineDecay(0.01, 40), 5)), batch_size=16)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    (trainer := rich_trainer()).fit(X, Y, epochs=1)
    trainer.save(path := tmp_path_factory.mktemp("checkpoint") / "trainer")
    return path


def test_five_epochs_and_five_in_a_new_process_are_ten(tmp_path):
    whole, half = rich_trainer(), rich_trainer()
    losses = whole.fit(X, Y, epochs=10, validation=0.2)["loss"]
    half.fit(X, Y, epochs=5, validation=0.2)
    half.save(tmp_path / "half")
    np.savez(tmp_path / "data.npz", X=X, y=Y)
    source = """
        import fastnn, numpy, sys
        trainer = fastnn.Trainer.load(sys.argv[1] + "/half")
        print(trainer.fit(**numpy.load(sys.argv[1] + "/data.npz"), epochs=5, validation=0.2)["loss"])
        trainer.model.save(sys.argv[1] + "/done")
    """
    assert json.loads(python(source, tmp_path)) == losses[5:]
    assert_same_weights(fastnn.load(tmp_path / "done"), whole.model)


def through_a_file(trainer, path):
    trainer.save(path)
    return Trainer.load(path)


COPIES = [through_a_file, lambda x, _: copy.deepcopy(x), lambda x, _: pickle.loads(pickle.dumps(x))]
TRAINERS = [
    *(lambda body=body: regressor(*body, Dense(2), dtype="float64") for body in BODIES.values()),
    *(lambda a=a: regressor(Dense(4, a), fastnn.Activation(a), Dense(2)) for a in ACTIVATIONS),
    *(lambda optimizer=optimizer: regressor(Dense(2), optimizer=optimizer, shuffle=False) for optimizer in OPTIMIZERS),
    *(lambda loss=loss: regressor(last_layer(loss, 2), loss=loss, batch_size=None) for loss in LOSSES),
    lambda: regressor(Standardize([1, 2, 3, 4, 5], 2), Dense(2), TargetScale(1, 3)),
]


@pytest.mark.parametrize("copied", COPIES)
@pytest.mark.parametrize("epochs_before", [0, 2])
def test_every_copy_trains_on_as_the_original(copied, epochs_before, tmp_path):
    for make in TRAINERS:
        original = make()
        data = 0.1 * X, examples(70, 5, 2, original.loss)[1]
        if epochs_before:
            original.fit(*data, epochs=epochs_before)
        twin = copied(original, tmp_path / "file")
        assert (twin.model.layers, twin.epochs_trained) == (original.model.layers, epochs_before)
        assert twin.fit(*data, epochs=2) == original.fit(*data, epochs=2)
        assert_same_weights(twin.model, original.model)


def test_column_names_are_kept_as_text(tmp_path):
    frame = pd.DataFrame(X, columns=pd.Index(["type", "tensor", '"}', "é\n", "\ud800"], object))
    (trainer := rich_trainer()).fit(frame, Y, epochs=1)
    trainer.model.save(tmp_path / "model")
    loaded = fastnn.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(frame), trainer.model.predict(frame))
    with pytest.raises(ValueError, match="another order"):
        loaded.predict(frame.iloc[:, ::-1])


def test_a_file_holds_plain_arrays_that_any_processor_reads(checkpoint):
    assert safetensors.numpy.load_file(checkpoint)["model/arrays/4.weights"].shape == (20, 2)
    source = "import fastnn, sys; print(fastnn.load(sys.argv[1]).get_weights()[-4].tolist())"
    assert json.loads(python(source, checkpoint, NUMBA_CPU_NAME="generic")) == (
        fastnn.load(checkpoint).get_weights()[-4].tolist()
    )


def test_a_pickle_holds_nothing_compiled():
    trainer, estimator = rich_trainer(), fastnn.MLPRegressor()
    for _ in range(3):
        trainer.fit(X, Y, epochs=1), trainer.step(X, Y), trainer.model.predict(X)
        estimator.partial_fit(X, Y).predict(X)
    for content in map(pickle.dumps, (trainer, estimator)):
        assert not any(word in content for word in (b"numba", b"fastnn_kernels", b"ctypes"))


def test_the_checkpoint_callback(tmp_path):
    trainer, after_four = rich_trainer(), rich_trainer()
    trainer.fit(X, Y, epochs=5, callbacks=[fastnn.Checkpoint(tmp_path / "file", every=2)])
    after_four.fit(X, Y, epochs=4)
    assert Trainer.load(tmp_path / "file").epochs_trained == 4
    assert_same_weights(fastnn.load(tmp_path / "file"), after_four.model)


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"earlier")
    with pytest.raises(ValueError, match="holds no code"):
        regressor(optimizer=fastnn.SGD(lambda step: 0.1)).save(path)
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError, match="descriptor"):
        rich_trainer().save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_a_killed_save_leaves_the_earlier_file(tmp_path):
    (path := tmp_path / "file").write_bytes(b"earlier")
    source = (
        "import fastnn, os, sys; os.fsync = lambda _: os.kill(os.getpid(), 9); fastnn.Sequential().save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", source, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"earlier"


def rewritten(checkpoint, change):
    """With a checksum that matches, so that only the checks of the contents can refuse it."""
    with safetensors.safe_open(checkpoint, "numpy") as file:
        tree, tensors = json.loads(file.metadata()["fastnn"]), safetensors.numpy.load_file(checkpoint)
    change(tree, tensors)
    content = b"".join([json.dumps(tree).encode(), *(tensors[name].tobytes() for name in sorted(tensors))])
    metadata = {"fastnn": json.dumps(tree), "crc32": f"{zlib.crc32(content):08x}"}
    safetensors.numpy.save_file(tensors, path := checkpoint.with_name("changed"), metadata)
    return path


def test_the_checksum_refuses_what_nothing_else_can(checkpoint):
    bias = safetensors.numpy.load_file(checkpoint)["model/arrays/1.bias"].tobytes()
    (path := checkpoint.with_name("bit")).write_bytes(checkpoint.read_bytes().replace(bias, bytes(len(bias))))
    with pytest.raises(ValueError, match="checksum"):
        Trainer.load(path)
    assert Trainer.load(rewritten(checkpoint, lambda tree, tensors: None)).epochs_trained == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tree, _: tree.update(version=99), "newer format.*upgrade"),
        (lambda tree, _: tree["model"].update(inputs=10**15), "its layer needs"),
        (lambda tree, _: tree["model"]["layers"][1].update(units=10**30), "its layer needs"),
        (lambda tree, _: tree["model"]["layers"][1].update(type="Popen"), "inconsistent"),
        (lambda tree, _: tree["model"]["layers"].extend([{"type": "Dropout", "rate": 0}] * 20_000), "last layer"),
        (lambda tree, _: tree["model"]["arrays"].pop("1.bias"), "'1.bias' is missing"),
        (lambda tree, _: tree["optimizer_state"].update(steps=10**30), "steps"),
        (lambda _, tensors: tensors["model/arrays/1.bias"].fill(np.nan), "NaN"),
        (lambda _, tensors: tensors["model/arrays/3.variance"].fill(-1), "negative"),
        (lambda tree, _: tree["model"].update(split_rows=-1), "split_rows"),
    ],
)
def test_an_inconsistent_file_is_refused_by_name(checkpoint, change, cause):
    with pytest.raises(ValueError, match=cause):
        Trainer.load(rewritten(checkpoint, change))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated"),
        (pickle.dumps(print), "not a safetensors"),
        (struct.pack("<Q", 2**62) + b"{}", "damaged"),
        (safetensors.numpy.save({"w": np.ones(1)}), "fastnn did not write it"),
    ],
)
def test_a_foreign_file_is_refused_by_name(content, cause, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        fastnn.load(tmp_path / "file")


@settings(max_examples=300)
@given(st.data())
def test_damaged_bytes_are_refused_or_harmless(checkpoint, data):
    content = bytearray(checkpoint.read_bytes())
    places = st.integers(0, len(content) - 1)
    for place, byte in data.draw(st.lists(st.tuples(places, st.sampled_from(b'\0\xff 019-e"[{')), max_size=3)):
        content[place] = byte
    (path := checkpoint.with_name("damaged")).write_bytes(content[: data.draw(st.none() | places)])
    try:
        model = Trainer.load(path).model
    except ValueError:
        return
    assert_same_weights(model, fastnn.load(checkpoint))


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_description_is_refused_or_harmless(checkpoint, data):
    def change(node, _):
        while True:
            key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
            if not (node[key] and isinstance(node[key], dict | list) and data.draw(st.integers(0, 5))):
                break
            node = node[key]
        node[key] = data.draw(st.sampled_from([None, -1, 0, 2**40, 10**400, 1e308, "", "S9999999999", [], {}, [[1]]]))

    try:
        trainer = Trainer.load(rewritten(checkpoint, change))
    except ValueError:
        return
    assert_same_weights(trainer.model, fastnn.load(checkpoint))
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(fastnn.DivergenceError):
        trainer.fit(X, Y, epochs=1)
    assert np.isfinite(trainer.model.predict(X)).all()
