import itertools
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import threadpoolctl

from cases import BODIES, assert_same_weights, classifier, examples, interrupted, needs_bfloat16, python
from fastnn import Dense
from fastnn._backends.cpu import CompiledLoop
from fastnn_kernels.cpu import threads
from fastnn_kernels.cpu.pacing import Pacer


def trained(body="dropout", batch_size=50, threads=2, dtype="float32"):
    trainer = classifier(*BODIES[body], Dense(70, "relu", l2=1e-3), batch_size=batch_size, threads=threads, dtype=dtype)
    X, y = examples(min(2900, 7 * batch_size + 1), 18, 3, "cross_entropy")
    return trainer.fit(X, y, epochs=2, validation=(X, y)), trainer.model.get_weights()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("batch_size", [7, 50, 270, 2500])
@pytest.mark.parametrize("body", ["dropout", "batch norm", "narrow", "penalties", "residual"])
def test_one_seed_gives_the_same_bits_on_any_team(body, batch_size, dtype, whole_teams):
    history, weights = trained(body, batch_size, 1, dtype)
    for size in (2, 3):
        shared_history, shared_weights = trained(body, batch_size, size, dtype)
        assert shared_history == history
        assert_same_weights(shared_weights, weights)
    assert set(whole_teams) == {1, 2, 3}


@pytest.mark.parametrize("precision", [None, pytest.param("bfloat16", marks=needs_bfloat16)])
@pytest.mark.parametrize("batch_size", [1, 5, 70, 1100])
def test_large_layers_give_the_same_bits_however_they_are_cut(batch_size, precision, whole_teams):
    X, y = examples(2 * batch_size + 1, 270, 3, "cross_entropy")
    layers = Dense(290, "relu", l2=1e-4), Dense(330, "tanh")
    trainers = [classifier(*layers, batch_size=batch_size, threads=n, precision=precision) for n in (1, 2, 3, 4)]
    histories = [trainer.fit(X, y, epochs=1) for trainer in trainers]
    for trainer, history in zip(trainers, histories, strict=True):
        assert history == histories[0]
        assert_same_weights(trainer.model, trainers[0].model)
    assert set(whole_teams) == {1, 2, 3, 4}


def test_prediction_and_evaluation_do_not_depend_on_threads():
    X, y = examples(30_000, 40, 3, "cross_entropy")
    trainers = [classifier(Dense(100, "tanh"), threads=count) for count in (1, 3)]
    assert trainers[0].evaluate(X, y) == trainers[1].evaluate(X, y)
    model = trainers[0].model
    np.testing.assert_array_equal(model.predict(X, threads=1), model.predict(X, threads=3))
    np.testing.assert_array_equal(model.predict(X)[777:778], model.predict(X[777:778]))


def test_fits_in_several_threads_do_not_disturb_each_other(whole_teams):
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: trained(), range(8))
    assert all(other[0] == first[0] for other in others)


def test_one_model_predicts_from_several_threads():
    model, (X, _) = classifier().model, examples(4000, 5, 3)
    expected = model.predict(X)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(model.predict, np.split(X, 200)))
    np.testing.assert_array_equal(np.concatenate(parts), expected)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_process_trains_after_its_parent(method, whole_teams):
    history, _ = trained()
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply_async(trained).get(60)[0] == history


def test_more_threads_than_cores(whole_teams):
    assert trained(threads=24)[0] == trained(threads=1)[0]
    assert 24 in whole_teams


def test_ctrl_c_on_any_line_leaves_whole_epochs(whole_teams):
    X, y = examples(24, 3, 3, "cross_entropy")

    def fresh():
        return classifier(*BODIES["batch norm"], batch_size=6, threads=2)

    def trace(frame, event, _):
        if event == "line" and next(countdown) == 0:
            raise KeyboardInterrupt
        return trace if "fastnn" in frame.f_globals.get("__name__", "") else None

    (whole := fresh()).fit(X, y, epochs=3)
    for line in itertools.count():
        (trainer := fresh()).model.predict(X)
        countdown, interrupted = itertools.count(-line), False
        sys.settrace(trace)
        try:
            trainer.fit(X, y, epochs=2)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            sys.settrace(None)
        trainer.fit(X, y, epochs=3 - trainer.epochs_trained)
        assert_same_weights(trainer.model, whole.model)
        if not interrupted:
            break
    assert line > 500


def test_a_member_that_fails_does_not_hang_its_team(whole_teams, monkeypatch):
    run = CompiledLoop._work

    def fail_in_a_worker(*arguments):
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError
        return run(*arguments)

    monkeypatch.setattr(CompiledLoop, "_work", fail_in_a_worker)
    with pytest.raises(MemoryError):
        trained()


@pytest.mark.parametrize("batch_size", [1, 256, None])
def test_ctrl_c_ends_the_epoch_under_way_and_undoes_it(batch_size):
    """The epoch would take minutes, and with no batch size it is one step."""
    trainer = classifier(Dense(2000, "relu"), Dense(2000, "relu"), batch_size=batch_size)
    X, y = np.broadcast_to(np.float32(1), (2_000_000, 2)), np.zeros(2_000_000, np.int8)
    trainer.fit(X[:4], y[:4], epochs=1)
    before = trainer.model.get_weights()
    with interrupted(0.5):
        trainer.fit(X, y, epochs=1)
    time.sleep(0.05)  # a member that was still running would write
    assert_same_weights(trainer.model, before)


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"])
def test_the_environment_limits_threads(variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    assert threads.available_threads() == 1


def test_threadpoolctl_limits_threads():
    if not threadpoolctl.ThreadpoolController().select(user_api="blas"):
        pytest.skip("threadpoolctl controls nothing here")
    with threadpoolctl.threadpool_limits(1):
        assert threads.available_threads() == 1


def test_the_team_follows_measured_speed():
    pacer = Pacer(tick_flops=1e7)
    for tick_seconds in ({1: 1e-4, 2: 5e-5, 3: 4e-5, 4: 3e-5}, {1: 1e-4, 2: 8e-5, 3: 5e-5, 4: 9e-4}) * 2:
        spent = done = 0
        while spent < 10:
            size, ticks = pacer.next_slice(4, 10**9)
            pacer.record(size, ticks, ticks * tick_seconds[size])
            spent, done = spent + ticks * tick_seconds[size], done + ticks
        assert done * min(tick_seconds.values()) > 0.9 * spent


def test_a_middling_network_keeps_sixteen_threads_at_work(whole_teams):
    X, y = examples(768, 40, 2, "cross_entropy")
    alone, shared = (classifier(*[Dense(256, "relu")] * 3, classes=2, batch_size=256, threads=n) for n in (1, 16))
    with mock.patch.object(Pacer, "run", autospec=True, side_effect=Pacer.run) as run:
        assert alone.fit(X, y, epochs=1) == shared.fit(X, y, epochs=1)
    assert_same_weights(alone.model, shared.model)
    assert max(whole_teams) == 16 <= run.call_args.args[0]._most


def test_a_team_that_is_slow_to_wake_is_given_up():
    pacer, spent, done = Pacer(tick_flops=1e7), 0, 0
    while spent < 10:
        size, ticks = pacer.next_slice(2, 30)
        ticks = min(ticks, 30)
        seconds = ticks * 1e-4 / size + 5e-3 * (size > 1)
        pacer.record(size, ticks, ticks * 1e-4 / size)
        pacer.settle(size, ticks, seconds)
        spent, done = spent + seconds, done + ticks
    assert done * 1e-4 > 0.95 * spent


def test_a_fit_in_the_background_outlives_the_main_thread():
    source = """
        import threading, numpy as np, fastnn as f
        def fit():
            threading.main_thread().join()
            trainer = f.Trainer(f.Sequential([f.Dense(256)]), "mse", "sgd", batch_size=256, threads=2)
            print(len(trainer.fit(np.eye(2048, 256), np.eye(2048, 256), epochs=2)["loss"]))
        threading.Thread(target=fit).start()
    """
    assert python(source).strip() == "2"
