"""Every rank runs each of these at once. test_mpi.py launches them."""

import signal

import numpy as np
import pytest
import scipy.sparse
from mpi4py import MPI
from sklearn.model_selection import KFold

import fastnn
from cases import BODIES, assert_same_weights, classifier, examples, regressor
from fastnn import SGD, BatchNorm, Dense, Dropout, Standardize
from fastnn._backends import mpi
from fastnn_kernels.cpu.program import Workspace

COMM = MPI.COMM_WORLD
IS_LAST = COMM.rank == COMM.size - 1
X, Y = examples(300, 6, 3, "cross_entropy")


def mine(*arrays):
    """Uneven shards: the first has one row in a hundred."""
    rows = arrays[0].shape[0]
    cuts = [0, *np.linspace(rows // 100, rows, COMM.size, dtype=int)]
    return tuple(array[cuts[COMM.rank] : cuts[COMM.rank + 1]] for array in arrays)


def assert_close(first, second):
    for pair in zip(first.model.get_weights(), second.model.get_weights(), strict=True):
        np.testing.assert_allclose(*pair, rtol=0, atol=1e-10)


def assert_identical(trainer):
    for weights in COMM.allgather(trainer.model.get_weights()):
        assert_same_weights(trainer.model, weights)


def pair(*layers, **settings):
    settings = {"optimizer": SGD(0.05, 0.5), "dtype": "float64"} | settings
    return [classifier(*layers, comm=comm, **settings) for comm in (COMM, None)]


@pytest.mark.parametrize("rows", [300, 2600])
@pytest.mark.parametrize("body", BODIES)
def test_a_full_batch_on_uneven_shards_is_one_process(body, rows):
    (together, alone), data = pair(*BODIES[body], batch_size=None), examples(rows, 18, 3, "cross_entropy")
    settings = {"epochs": 3, "class_weight": "balanced", "patience": 5}
    history = together.fit(*mine(*data), validation=mine(*data), **settings)
    expected = alone.fit(*data, validation=data, **settings)
    np.testing.assert_allclose(list(history.values()), list(expected.values()), rtol=1e-10)
    assert together.step(*mine(*data)) == pytest.approx(alone.step(*data), rel=1e-10)
    assert_close(together, alone)
    assert_identical(together)


@pytest.mark.parametrize("batch_size", [2, 7, 64])
def test_batches_have_batch_size_rows_in_all(batch_size):
    together, alone = pair(Dense(9, "tanh", l2=0.01), Dropout(0.2), BatchNorm(), batch_size=batch_size, shuffle=False)
    shards = COMM.allgather(mine(np.arange(len(X)))[0])
    starts = list(mpi.shares(np.append(np.arange(0, len(X), batch_size), len(X)), list(map(len, shards))))
    batches = zip(*(np.split(shard, own[1:-1]) for shard, own in zip(shards, starts, strict=True)), strict=True)
    order = np.concatenate([rows for batch in batches for rows in batch])
    for trainer in (together, alone):
        trainer.optimizer = SGD(fastnn.ExponentialDecay(0.001, 50, 0.5))
    loss = together.fit(*mine(X, Y), epochs=1)["loss"]
    assert loss == pytest.approx(alone.fit(X[order], Y[order], epochs=1)["loss"], rel=1e-9)
    assert_close(together, alone)


def test_sparse_rows_and_threads(whole_teams):
    together, alone = pair(Dense(20, "relu"), batch_size=None, threads=2)
    together.fit(*mine(scipy.sparse.csr_array(X), Y), epochs=2)
    alone.fit(X, Y, epochs=2)
    assert_close(together, alone)
    assert 2 in whole_teams


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("every", [None, 4])
def test_ranks_with_different_seeds_learn_one_model(every, shuffle, tmp_path, capfd):
    layers = Standardize(), Dense(16, "relu", trainable=False), Dense(16, "relu")
    trainer = classifier(
        *layers, seed=COMM.rank, optimizer=fastnn.Adam(0.02), comm=COMM, average_every=every, shuffle=shuffle
    )
    labels = X[:, :3].argmax(1)
    own = X[COMM.rank :: COMM.size], labels[COMM.rank :: COMM.size]
    trainer.fit(*own, epochs=1)
    frozen = trainer.model.get_weights()[2]
    callbacks = [fastnn.Checkpoint(tmp_path / "file"), lambda epoch: IS_LAST and epoch.number == 20 and epoch.stop()]
    history = trainer.fit(*own, epochs=99, validation=0.1, callbacks=callbacks, progress=True)
    assert len(history["loss"]) == 20
    assert trainer.evaluate(X, labels)["accuracy"] > 0.85
    assert_identical(trainer)
    assert (trainer.model.get_weights()[2] == frozen).all()
    assert (tmp_path / "file").exists() == bool(capfd.readouterr().err) == (COMM.rank == 0)


def test_averaging_plain_steps_after_each_is_the_synchronous_step():
    together, alone = pair(optimizer=SGD(0.1), batch_size=None, average_every=1)
    assert together.fit(*mine(X, Y), epochs=3)["loss"] == pytest.approx(alone.fit(X, Y, epochs=3)["loss"])
    assert_close(together, alone)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"X": X * np.nan}, "NaN"),
        ({"X": X[:, :5]}, "same columns"),
        ({"y": Y + 3}, "labels must be"),
        ({"epochs": 3}, "same settings"),
        ({"validation": 0.5}, "same kind of validation"),
    ],
)
def test_bad_input_on_one_rank_is_raised_on_all(change, cause):
    trainer = classifier(comm=COMM)
    with pytest.raises(ValueError, match=cause):
        trainer.fit(**{"X": X, "y": Y, "epochs": 1} | (change if IS_LAST else {}))
    assert trainer.fit(X, Y, epochs=1)["loss"]


def test_ranks_that_differ_are_told_so():
    with pytest.raises(ValueError, match="same model"):
        classifier(Dense(3 + IS_LAST), comm=COMM).fit(X, Y, epochs=1)
    with pytest.raises(ValueError, match="same optimizer"):
        classifier(optimizer=SGD(0.1 + IS_LAST), comm=COMM).fit(X, Y, epochs=1)
    with pytest.raises(RuntimeError, match="different calls"):
        classifier(comm=COMM).fit(X, Y, epochs=1, class_weight="balanced" if IS_LAST else None)
    with pytest.raises(FileNotFoundError if COMM.rank == 0 else OSError, match="absent"):
        fastnn.Trainer.load("absent", comm=COMM)


@pytest.mark.parametrize("every", [None, 3])
def test_divergence_on_one_ranks_rows(every):
    trainer = regressor(Dense(4), Dense(1), optimizer=SGD(0.01), comm=COMM, average_every=every)
    with pytest.raises(fastnn.DivergenceError, match="epoch 1"):
        trainer.fit(X * (1e15 if IS_LAST else 1), Y, epochs=3)
    assert_identical(trainer)


@pytest.mark.parametrize("every", [None, 2])
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failure_at_any_point_of_an_epoch_is_undone_on_all(error, every, monkeypatch):
    trainer, run, calls = (
        classifier(Dense(5), BatchNorm(), batch_size=400, comm=COMM, average_every=every),
        Workspace._run,
        [],
    )
    trainer.fit(X, Y, epochs=1)
    before = trainer.model.get_weights()

    def failing(*arguments):
        calls.pop() if calls else signal.raise_signal(signal.SIGINT) if error is KeyboardInterrupt else [0] * 2**60
        return run(*arguments)

    if IS_LAST:
        monkeypatch.setattr(Workspace, "_run", failing)
    for survived in range(8):
        calls[:] = range(survived)
        with pytest.raises(error):
            trainer.fit(X, Y, epochs=1)
        assert_same_weights(trainer.model, before)


def test_a_callback_that_raises_on_one_rank():
    with pytest.raises(ZeroDivisionError if IS_LAST else RuntimeError, match="division by zero"):
        classifier(comm=COMM).fit(X, Y, epochs=3, callbacks=[lambda epoch: 1 / (not IS_LAST)])


def test_searches_spread_their_jobs():
    scored = []

    def scoring(model, X, y):
        scored.append(len(y))
        return 0

    def build(units):
        return classifier(Dense(units, "relu"))

    together, alone = (fastnn.grid_search(build, {"units": [2, 9]}, X, Y, epochs=2, comm=comm) for comm in (COMM, None))
    assert together.table == alone.table
    assert_same_weights(together.best_model, alone.best_model)

    folds = KFold(6, shuffle=True)
    result = fastnn.cross_validate(classifier(seed=None), X, Y, folds=folds, epochs=1, scoring=scoring, comm=COMM)
    assert len(scored) == 6 // COMM.size
    assert all(other == result.histories for other in COMM.allgather(result.histories))
    with pytest.raises(ValueError, match="same X and y"):
        fastnn.cross_validate(classifier(comm=COMM), X + COMM.rank, Y, epochs=1)


def test_ranks_cannot_part_in_silence():
    def zero_on_one_rank(epoch):
        epoch.trainer.model.set_weights([array * IS_LAST for array in epoch.trainer.model.get_weights()])

    with pytest.raises(ValueError, match="same weights"):
        classifier(comm=COMM).fit(X, Y, epochs=1, callbacks=[zero_on_one_rank])
    with pytest.raises(ValueError, match="give it to the search"):
        fastnn.grid_search(lambda seed: classifier(seed=seed, comm=COMM), {"seed": [0]}, X, Y, epochs=1)


def test_own_functions_clipping_and_metrics_are_one_process():
    settings = {"loss": lambda output, y: np.log1p((output - y) ** 2), "dtype": "float64", "batch_size": None}
    for optimizer in (SGD(0.1, clip_norm=0.05), fastnn.LBFGS()):
        together, alone = (
            regressor(Dense(7, lambda z: z * np.cos(z)), Dense(1), optimizer=optimizer, comm=comm, **settings)
            for comm in (COMM, None)
        )
        options = {"epochs": 4, "monitor": "neg_median_absolute_error", "patience": 9}
        histories = together.fit(*mine(X, Y), **options), alone.fit(X, Y, **options)
        np.testing.assert_allclose(*(list(history.values()) for history in histories), rtol=1e-9)
        assert_close(together, alone)


def test_ranks_on_one_machine_divide_its_cores(whole_teams, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0, 1})
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    data, wide = examples(600, 300, 3, "cross_entropy"), Dense(300, "relu")
    classifier(wide, comm=COMM, batch_size=300).fit(*mine(*data), epochs=1)
    fastnn.cross_validate(classifier(wide, batch_size=300), *data, folds=COMM.size, epochs=1, comm=COMM)
    assert set(whole_teams) == {1}


def test_functions_that_differ_only_in_their_steps_are_refused():
    with pytest.raises(ValueError, match="same model"):
        classifier(Dense(4, lambda z: z * (1 + COMM.rank)), comm=COMM).fit(*mine(X, Y), epochs=1)
