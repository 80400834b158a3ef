"""Training that goes on: in a later call, from a file, after divergence, or from another thread."""

import contextlib
import copy
import io
import pickle
import threading

import numpy as np
import pytest

import fastnn
from cases import assert_same_weights, examples, regressor
from fastnn import SGD, Adam, Checkpoint, CosineDecay, Dense, Dropout, MLPClassifier, MLPRegressor, Trainer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, NOISE = examples(48, 3, 1)
Y = X @ [1, -2, 0.5] + NOISE[:, 0]


def unchanged(trainer, path):
    return trainer


def loaded(trainer, path):
    trainer.save(path)
    return Trainer.load(path, device=trainer.device)


def pickled(trainer, path):
    return pickle.loads(pickle.dumps(trainer))


def with_a_new_trainer(trainer, path):
    return Trainer(trainer.model, trainer.loss, trainer.optimizer, device=trainer.device)


def with_the_model_loaded(trainer, path):
    trainer.model.save(path)
    return Trainer(fastnn.load(path), trainer.loss, trainer.optimizer, device=trainer.device)


SAME_TRAINER = [unchanged, loaded, pickled]
SAME_MODEL = [*SAME_TRAINER, with_a_new_trainer, with_the_model_loaded]


def change(trainer, X, y, method="fit", **arguments):
    """By how much one epoch or step moves the first layer's weights."""
    before = trainer.model.get_weights()[0]
    trainer.fit(X, y, epochs=1, **arguments) if method == "fit" else trainer.step(X, y)
    return (trainer.model.get_weights()[0] - before).ravel()


# Held-out rows. Each has an input of its own, whose weight moves only if the row is trained on.

LOSSES = {"mse": "identity", "binary_cross_entropy": "sigmoid"}


def memorizer(loss, device):
    model = fastnn.Sequential([Dense(1, LOSSES[loss], bias=False)], inputs=300, seed=0)
    return Trainer(model, loss, SGD(0.1), device=device)


def held_out(trainer, rows):
    moved = change(trainer, np.eye(300)[:rows], np.arange(rows) % 3 == 0, validation=0.2)
    return np.flatnonzero(moved[:rows] == 0).tolist()


@pytest.mark.parametrize("carried", SAME_MODEL)
@pytest.mark.parametrize("loss", LOSSES)
def test_appended_rows_move_no_row_across_the_split(loss, carried, device, tmp_path):
    trainer, earlier_rows, earlier = memorizer(loss, device), 0, []
    for rows in (200, 240, 241, 300, 300):
        held = held_out(trainer, rows)
        assert [row for row in held if row < earlier_rows] == earlier
        assert len(held) / rows == pytest.approx(0.2, abs=0.04)
        trainer, earlier_rows, earlier = carried(trainer, tmp_path / "file"), rows, held


@pytest.mark.parametrize(
    ("loss", "expected"), [("mse", [1, 7, 8, 11, 16, 27]), ("binary_cross_entropy", [0, 1, 7, 8, 16, 27])]
)
def test_the_first_split_of_a_seed_is_the_same_in_every_release(loss, expected):
    assert held_out(memorizer(loss, "cpu"), 30) == expected


# Schedules. The gradient is always −1, so each step raises the one weight by its rate.

FAR_TARGET = np.ones((1, 1)), np.full(1, 1e3)
COSINE = CosineDecay(0.1, 6)


def climber(rate, device):
    model = fastnn.Sequential([Dense(1, bias=False)], inputs=1, seed=0, dtype="float64")
    return Trainer(model, "mae", SGD(rate), device=device)


def rates(trainer, steps, method="fit"):
    return [change(trainer, *FAR_TARGET, method).item() for _ in range(steps)]


def cosine(start, stop):
    return pytest.approx(COSINE(np.arange(start, stop)).tolist())


@pytest.mark.parametrize("carried", SAME_TRAINER)
@pytest.mark.parametrize("method", ["fit", "step"])
@pytest.mark.parametrize("earlier", [0.01, CosineDecay(0.1, 50), COSINE], ids=["constant", "running", "equal, ended"])
def test_a_new_schedule_starts_at_its_beginning(earlier, method, carried, device, tmp_path):
    rates(trainer := climber(earlier, device), 6, method)
    trainer.optimizer = SGD(CosineDecay(0.1, 6))
    trainer = carried(trainer, tmp_path / "file")
    assert rates(trainer, 3, method) == cosine(0, 3)
    assert rates(carried(trainer, tmp_path / "file"), 3, method) == cosine(3, 6)


@pytest.mark.parametrize("carried", SAME_TRAINER)
@pytest.mark.parametrize("method", ["fit", "step"])
def test_a_schedule_equal_to_the_running_one_goes_on(method, carried, device, tmp_path):
    rates(trainer := climber(COSINE, device), 3, method)
    trainer = carried(trainer, tmp_path / "file")
    trainer.optimizer = SGD(CosineDecay(0.1, 6))
    assert rates(trainer, 3, method) == cosine(3, 6)


def test_a_schedule_from_a_callback_starts_at_its_beginning_once(device):
    def assign(epoch):
        weights.append(epoch.trainer.model.get_weights()[0].item())
        if epoch.number >= 8:
            epoch.trainer.optimizer = SGD(CosineDecay(0.1, 6))

    weights = []
    climber(0.01, device).fit(*FAR_TARGET, epochs=12, callbacks=[assign])
    assert np.diff(weights[7:]).tolist() == cosine(0, 4)


def test_a_new_schedule_keeps_adams_moments_and_their_correction(device):
    scheduled, constant = (regressor(optimizer=Adam(0.01), batch_size=None, device=device) for _ in range(2))
    scheduled.fit(X, Y, epochs=10), constant.fit(X, Y, epochs=10)
    scheduled.optimizer = Adam(CosineDecay(0.01, 6))
    np.testing.assert_allclose(change(scheduled, X, Y), change(constant, X, Y), rtol=1e-4)


@pytest.mark.parametrize("carried", SAME_TRAINER)
@pytest.mark.parametrize("schedule", [COSINE, fastnn.WarmUp(COSINE, 2)])
def test_a_fit_that_begins_after_its_schedule_reached_zero_says_so(schedule, carried, device, tmp_path):
    (trainer := climber(schedule, device)).fit(*FAR_TARGET, epochs=10)
    with pytest.warns(UserWarning, match="schedule"):
        carried(trainer, tmp_path / "file").fit(*FAR_TARGET, epochs=1)


def test_a_schedule_that_ends_above_zero_stays_there_in_silence(device):
    assert rates(climber(CosineDecay(0.1, 2, 0.01), device), 5)[2:] == pytest.approx([0.01] * 3)


# Noise. A weight stays where it is if its input was dropped.


def dropper(device):
    model = fastnn.Sequential([Dropout(0.5), Dense(1, bias=False)], inputs=64, seed=0)
    return Trainer(model, "mae", SGD(0.01), device=device)


def mask(trainer, method):
    return tuple(change(trainer, np.ones((1, 64)), [1e3], method) != 0)


@pytest.mark.parametrize("method", ["fit", "step"])
def test_another_kind_of_optimizer_gets_new_noise(method, device):
    trainer, masks = dropper(device), set()
    for trainer.optimizer in (SGD(0.01), Adam(), fastnn.RMSprop(), SGD(0.01)):
        masks.add(mask(trainer, method))
    assert len(masks) == 4


@pytest.mark.parametrize("carried", SAME_MODEL)
@pytest.mark.parametrize("method", ["fit", "step"])
def test_a_trained_model_gets_new_noise(method, carried, device, tmp_path):
    trainer, masks = dropper(device), set()
    for _ in range(3):
        masks |= {mask(trainer, method) for _ in range(3)}
        trainer = carried(trainer, tmp_path / "file")
    assert len(masks) == 9


@pytest.mark.parametrize("carried", [unchanged, pickled])
@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_a_warm_start_gets_new_noise(kind, carried):
    estimator = kind(activation="tanh", dropout=0.5, alpha=0, warm_start=True, max_iter=1, random_state=0)
    estimator.fit(X[:2], [0, 1])
    masks = set()
    for _ in range(4):
        before = estimator.intercepts_[0].copy()
        estimator = carried(estimator, None).fit(X[:2], [0, 1])
        masks.add(tuple(estimator.intercepts_[0] != before))
    assert len(masks) == 4


# Divergence. At the unstable rate the loss grows for several epochs before it is given up.

STABLE = SGD(0.02, momentum=0.5)
UNSTABLE = {8: SGD(1.8, momentum=0.5), None: SGD(20, momentum=0.5)}  # by batch size


def assert_same_state(first, second):
    """Going on from both compares the optimizers' moments and the order of rows."""
    first, second = copy.deepcopy(first), copy.deepcopy(second)
    assert_same_weights(first.model, second.model)
    assert first.epochs_trained == second.epochs_trained
    first.optimizer = second.optimizer = STABLE
    assert first.fit(X, Y, epochs=2) == second.fit(X, Y, epochs=2)


@pytest.mark.parametrize("arguments", [{}, {"validation": (X, Y)}, {"patience": 500}], ids=lambda given: str([*given]))
@pytest.mark.parametrize("batch_size", UNSTABLE)
@pytest.mark.parametrize("good_epochs", [0, 3])
def test_divergence_goes_back_to_the_calls_best_state(good_epochs, batch_size, arguments, device, tmp_path):
    def destabilize(epoch):
        numbers.append(epoch.number)
        if epoch.number == good_epochs:
            trainer.optimizer = UNSTABLE[batch_size]

    trainer, best = (regressor(optimizer=STABLE, batch_size=batch_size, device=device) for _ in range(2))
    trainer.fit(X, Y, epochs=1), best.fit(X, Y, epochs=1 + good_epochs)
    trainer.optimizer, numbers = STABLE if good_epochs else UNSTABLE[batch_size], []
    with pytest.raises(fastnn.DivergenceError):
        trainer.fit(X, Y, epochs=500, callbacks=[Checkpoint(tmp_path / "file"), destabilize], **arguments)
    assert len(numbers) > good_epochs
    assert_same_state(trainer, best)
    assert_same_state(Trainer.load(tmp_path / "file", device=device), best)


@pytest.mark.parametrize("batch_size", [8, 48])
def test_an_estimator_that_diverges_goes_back_to_its_start(batch_size):
    parameters = {"solver": "sgd", "momentum": 0, "batch_size": batch_size, "n_iter_no_change": 200, "random_state": 0}
    estimator = MLPRegressor(hidden_layer_sizes=(), max_iter=5, warm_start=True, **parameters)
    before = estimator.set_params(learning_rate_init=0.05).fit(X, Y).predict(X)
    with pytest.raises(fastnn.DivergenceError):
        estimator.set_params(learning_rate_init=5, max_iter=200).fit(X, Y)
    np.testing.assert_array_equal(estimator.predict(X), before)


# Patience and checkpoints.

EPOCHS, PATIENCE = 60, 4
VALIDATIONS = pytest.mark.parametrize("validation", [0.25, (X[32:], Y[32:]), None], ids=["fraction", "rows", "none"])


def overfitter(device):
    return regressor(Dense(16, "tanh"), Dropout(0.2), Dense(1), optimizer=Adam(0.1), batch_size=8, device=device)


def stopping_fit(trainer, validation, *callbacks, y=Y, patience=PATIENCE):
    epochs = EPOCHS - trainer.epochs_trained
    return trainer.fit(X[:32], y[:32], epochs=epochs, validation=validation, patience=patience, callbacks=callbacks)


def with_copies(trainer, validation, path, every=1):
    """Fits, and gives the trainer that the file held after each save."""

    def keep(epoch):
        if epoch.number % every == 0:
            copies.append(Trainer.load(path, device=trainer.device))

    copies = []
    history = stopping_fit(trainer, validation, Checkpoint(path, every), keep)
    assert history.best_epoch + PATIENCE == len(history["loss"])
    return copies


@VALIDATIONS
@pytest.mark.parametrize("every", [1, 3, 1000])
def test_the_checkpoint_ends_as_the_model_that_fit_left(every, validation, device, tmp_path):
    with_copies(trainer := overfitter(device), validation, tmp_path / "file", every)
    assert (tmp_path / "file").exists()
    assert_same_weights(fastnn.load(tmp_path / "file"), trainer.model)
    assert_same_state(Trainer.load(tmp_path / "file", device=device), trainer)


@VALIDATIONS
@pytest.mark.parametrize("every", [1, 3])
def test_a_run_resumed_from_mid_fit_ends_as_the_unbroken_one(every, validation, device, tmp_path):
    copies = with_copies(unbroken := overfitter(device), validation, tmp_path / "file", every)
    for resumed in [copies[0], *copies[1:][-PATIENCE - 2 :]]:
        stopping_fit(resumed, validation)
        assert_same_state(resumed, unbroken)


@VALIDATIONS
@pytest.mark.parametrize("source", ["file", "memory"])
def test_a_run_resumed_after_an_exception_ends_as_the_unbroken_one(source, validation, device, tmp_path):
    def fail(epoch):
        if epoch.number == best_epoch + 2:
            raise InterruptedError

    best_epoch = stopping_fit(unbroken := overfitter(device), validation).best_epoch
    with pytest.raises(InterruptedError):
        stopping_fit(trainer := overfitter(device), validation, Checkpoint(tmp_path / "file"), fail)
    resumed = Trainer.load(tmp_path / "file", device=device) if source == "file" else trainer
    stopping_fit(resumed, validation)
    assert_same_state(resumed, unbroken)


@pytest.mark.parametrize("what", ["targets", "validation", "patience", "finished", "finished file"])
def test_any_other_fit_starts_its_stopping_afresh(what, device, tmp_path):
    rows = X[32:], Y[32:]
    one_epoch_left = with_copies(finished := overfitter(device), rows, tmp_path / "file")[-2]
    history = {
        "targets": lambda: stopping_fit(one_epoch_left, rows, y=-Y),
        "validation": lambda: stopping_fit(one_epoch_left, (X[32:], Y[32:] + 100)),
        "patience": lambda: stopping_fit(one_epoch_left, rows, patience=PATIENCE + 1),
        "finished": lambda: stopping_fit(finished, rows),
        "finished file": lambda: stopping_fit(Trainer.load(tmp_path / "file", device=device), rows),
    }[what]()
    assert len(history["loss"]) >= PATIENCE
    assert history.best_epoch == 1 + np.argmin(history["val_loss"])


def test_a_checkpoint_in_a_missing_folder_fails_before_the_first_epoch(tmp_path):
    trainer, epochs = regressor(), []
    with pytest.raises((OSError, ValueError), match="absent"):
        trainer.fit(X, Y, epochs=5, callbacks=[epochs.append, Checkpoint(tmp_path / "absent" / "file", every=3)])
    assert (trainer.epochs_trained, epochs) == (0, [])


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    (trainer := regressor()).fit(X, Y, epochs=1, callbacks=[Checkpoint("~/checkpoint")])
    trainer.save("~/trainer"), trainer.model.save("~/model"), trainer.model.to_onnx("~/onnx")
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoint", "trainer", "model", "onnx"}
    assert_same_weights(fastnn.load("~/model"), Trainer.load("~/checkpoint").model)


# A second thread. It is started from inside the first one's fit, so the two always overlap.


def error_in_another_thread(call):
    def run():
        try:
            call()
        except Exception as error:
            errors.append(error)

    errors = []
    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(60)
    return errors[0] if errors else None


def assert_refused(error):
    assert isinstance(error, RuntimeError)
    assert "thread" in str(error)


@pytest.mark.parametrize("method", ["fit", "step"])
@pytest.mark.parametrize("carried", [unchanged, with_a_new_trainer])
def test_a_second_thread_may_not_train_the_same_model(carried, method, device):
    def intrude():
        change(second, X[:4], Y[:4], method)

    second, errors = carried(first := regressor(device=device), None), []
    for _ in range(3):
        second.step(X[:4], Y[:4])
    alone = copy.deepcopy(first)
    first.fit(X, Y, epochs=2, callbacks=[lambda _: errors.append(error_in_another_thread(intrude))])
    assert_refused(errors[0])
    alone.fit(X, Y, epochs=2)
    assert_same_weights(first.model, alone.model)
    assert error_in_another_thread(intrude) is None


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_a_second_thread_may_not_train_the_same_estimator(kind, method):
    def intrude():
        getattr(estimator, method)(X, Y > 0)

    class Output(io.StringIO):
        def write(self, text):
            if not errors:
                errors.append(None)  # the second thread may print too
                errors[0] = error_in_another_thread(intrude)
            return len(text)

    estimator, errors = kind(max_iter=2, verbose=True, random_state=0), []
    with contextlib.redirect_stdout(Output()):
        estimator.fit(X, Y > 0)
    assert_refused(errors[0])
    assert error_in_another_thread(intrude) is None
