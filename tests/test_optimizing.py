"""Gradients taken and applied apart, clipping, L-BFGS, and layers that are kept from learning."""

import copy

import numpy as np
import pytest

import fastnn
from cases import BODIES, assert_same_weights, examples, regressor
from fastnn import LBFGS, SGD, Adam, BatchNorm, Dense, Dropout, LayerNorm, Residual, Sequential, Trainer


def assert_close(first, second, tolerance=1e-9):
    for ours, theirs in zip(first, second, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


@pytest.mark.parametrize("body", BODIES)
def test_gradients_and_their_application_make_a_step(body, device):
    X, y = examples(23, 5, 2)
    optimizer = Adam(fastnn.StepDecay(0.01, 2, 0.5), epsilon=1e-4, weight_decay=0.1, clip_norm=0.5)
    whole = regressor(*BODIES[body], Dense(2), dtype="float64", optimizer=optimizer, device=device)
    whole.fit(X, y, epochs=0)
    halves = copy.deepcopy(whole)
    for _ in range(3):
        before, gradients = halves.model.get_weights(), halves.gradients(X, y)
        assert_same_weights(before, halves.model)
        assert [array.shape for array in gradients] == [array.shape for array in before]
        halves.apply_gradients(gradients)
        whole.step(X, y)
    assert_close(halves.model.get_weights(), whole.model.get_weights())


def test_bad_gradients_change_nothing():
    trainer, (X, y) = regressor(optimizer=SGD(1e30)), examples(5, 2, 1)
    gradients, before = trainer.gradients(X, y), trainer.model.get_weights()
    for arrays, cause in (
        (gradients[:1], "has 2 arrays"),
        (gradients[::-1], r"gradients\[0\] has shape"),
        ([gradients[0], [np.nan]], r"gradients\[1\]"),
        ([gradients[0], [1e30]], "overflowed"),
    ):
        with pytest.raises(ValueError, match=cause):
            trainer.apply_gradients(arrays)
    assert_same_weights(before, trainer.model)


@pytest.mark.parametrize(("rows", "units"), [(1, 9), (37, 9), (700, 40), (64, 300)])
@pytest.mark.parametrize("limit", [0.01, 1e6])
def test_clipping_scales_the_whole_gradient(rows, units, limit, whole_teams):
    X, y = examples(rows, 70, 3)
    layers = Dense(units, "tanh", l2=0.01), Dense(units, l1=0.1, trainable=False), LayerNorm(), Dense(3)
    alone = regressor(*layers, dtype="float64", optimizer=SGD(1, clip_norm=limit), batch_size=None, threads=1)
    gradients, before, team = alone.gradients(X, y), alone.model.get_weights(), copy.deepcopy(alone)
    factor, team.threads = min(1, limit / np.sqrt(sum((array**2).sum() for array in gradients))), 2
    for trainer in (alone, team):
        trainer.fit(X, y, epochs=1)
    assert_close(alone.model.get_weights(), [old - factor * g for old, g in zip(before, gradients, strict=True)])
    assert_same_weights(alone.model, team.model)


def test_a_gradient_whose_square_overflows_is_clipped(device):
    trainer = regressor(Dense(1, bias=False), optimizer=SGD(1, clip_norm=1), device=device)
    trainer.model.set_weights([np.zeros((4, 1))])
    trainer.apply_gradients([np.full((4, 1), 1e30)])
    assert_close(trainer.model.get_weights(), [np.full((4, 1), -0.5)], 1e-6)


def test_lbfgs_lengthens_a_step_that_is_lost_in_rounding():
    X, trainer = examples(67, 5, 1)[0], regressor(optimizer="lbfgs")
    trainer.fit(X, y := 1e8 * (X.sum(1) + 5), epochs=50)
    assert trainer.evaluate(X, y)["r2"] > 0.9999


def test_lbfgs_fits_a_sine_to_five_places():
    x = np.linspace(-1, 1, 200)[:, None]
    trainer = regressor(Dense(20, "tanh"), Dense(20, "tanh"), Dense(1), dtype="float64", optimizer=LBFGS())
    losses = trainer.fit(x, np.sin(3 * x), epochs=40_000)["loss"]
    assert np.sqrt(np.mean((trainer.model(x) - np.sin(3 * x)) ** 2)) < 1e-5
    assert (np.diff(losses) <= 0).all()


def test_lbfgs_ends_at_the_least_squares_solution(device):
    (X, y), weights = examples(50, 6, 2), np.random.default_rng(1).uniform(size=50)
    trainer = regressor(Dense(2, bias=False, l2=0.05), dtype="float64", optimizer="lbfgs", device=device)
    assert len(trainer.fit(X, y, epochs=1000, sample_weight=weights)["loss"]) < 100
    solution = np.linalg.solve(X.T * weights @ X + 100 * 0.05 * np.eye(6), X.T * weights @ y)
    assert_close(trainer.model.get_weights(), [solution], 1e-7)


def test_lbfgs_resumes_bit_for_bit_and_serves_a_search(tmp_path):
    X, y = examples(50, 3, 1)
    whole, parts = (regressor(Dense(9, "tanh"), BatchNorm(), Dense(1), optimizer=LBFGS(4)) for _ in range(2))
    whole.fit(X, y, epochs=13)
    parts.fit(X, y, epochs=6)
    parts.save(tmp_path / "checkpoint")
    parts = Trainer.load(tmp_path / "checkpoint")
    parts.fit(X, y, epochs=7)
    assert_same_weights(whole.model, parts.model)
    assert parts.step(X, y) > parts.step(X, y)
    grid = {"optimizer": ["sgd", "lbfgs"], "epochs": [5]}
    assert fastnn.grid_search(lambda optimizer: regressor(optimizer=optimizer), grid, X, X.sum(1)).best_score > 0.9999


def test_lbfgs_refuses_what_it_cannot_do():
    X, y = examples(9, 2, 1)
    with pytest.raises(ValueError, match="without noise"):
        regressor(Dropout(0.1), Dense(1), optimizer="lbfgs").fit(X, y, epochs=1)
    with pytest.raises(ValueError, match="during a fit"):
        regressor().fit(X, y, epochs=2, callbacks=[lambda epoch: setattr(epoch.trainer, "optimizer", "lbfgs")])
    with pytest.raises(TypeError, match="cannot apply"):
        regressor(optimizer="lbfgs").apply_gradients([])


def pretrained():
    layers = fastnn.Standardize(), Dense(6, "tanh"), BatchNorm(), Residual([LayerNorm(), BatchNorm(), Dense(6)])
    trainer = regressor(
        *layers, Dense(2), fastnn.TargetScale(), optimizer=Adam(0.01, weight_decay=0.1), dtype="float64"
    )
    trainer.fit(*examples(40, 3, 2), epochs=2)
    return trainer


def test_a_slice_has_a_copy_of_its_layers_weights():
    model, X = pretrained().model, examples(7, 3, 2)[0]
    for cut in range(1, 6):
        assert_close(model[:cut](X), model.predict(X, layer=cut - 1))
        assert_close(model[cut:](model[:cut](X)), model(X))
    before, part = model.get_weights(), model[:-2]
    part.add(Dense(1))
    Trainer(part, "mse", "adam").fit(X, X[:, 0], epochs=1)
    assert_same_weights(before, model)
    assert Sequential([Dense(2), Dense(1)])[:1].layers == (Dense(2),)
    for key in (0, slice(None, None, 2), slice(3, 3)):
        with pytest.raises((TypeError, ValueError), match="slice"):
            model[key]


def test_frozen_layers_keep_their_weights_and_statistics():
    (X, y), results = examples(30, 3, 2, seed=1), []
    for device in ("cpu", "numpy"):
        trainer = pretrained()
        model, before, trainer.device = trainer.model, trainer.model.get_weights(), device
        model.freeze(2, -3)
        trainer.batch_size = 1  # which a batch norm that learns would refuse
        trainer.fit(X, y, epochs=1)
        same = [np.array_equal(*pair) for pair in zip(before, model.get_weights(), strict=True)]
        assert same == [True] * 2 + [False] * 2 + [True] * 12 + [False] * 2 + [True] * 2
        model.unfreeze()
        trainer.batch_size = 32
        trainer.step(X, y)
        assert sum(np.array_equal(*pair) for pair in zip(before, model.get_weights(), strict=True)) == 4
        results.append(model.get_weights())
    assert_close(*results, 1e-6)
    with pytest.raises(ValueError, match="layers are 0 to 5"):
        model.freeze(6)
