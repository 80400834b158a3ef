import numpy as np
import pytest

import fastnn
from cases import classifier, examples, needs_bfloat16, regressor
from fastnn import SGD, BatchNorm, Dense


def rounded(array):
    return ((np.float32(array).view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32).astype(np.float64)


@needs_bfloat16
@pytest.mark.parametrize("sizes", [(33, 64, 65, 64), (75, 97, 530, 111), (1101, 129, 80, 600)], ids=str)
def test_a_step_is_the_textbooks_with_rounded_factors(sizes):
    rows, inputs, units, outputs = sizes
    X, y = examples(rows, inputs, outputs)
    layers = Dense(units, "relu", bias=False), Dense(outputs, bias=False)
    trainer = regressor(*layers, loss="half_squared_error", optimizer=SGD(1.0), precision="bfloat16")
    trainer.model.predict(X)
    first, second = trainer.model.get_weights()
    trainer.step(X, y)

    hidden = np.maximum(rounded(X) @ rounded(first), 0)
    deltas = (rounded(hidden) @ rounded(second) - y) / rows
    earlier = (rounded(deltas) @ rounded(second).T) * (hidden > 0)
    gradients = rounded(X).T @ rounded(earlier), rounded(hidden).T @ rounded(deltas)
    for before, after, gradient in zip((first, second), trainer.model.get_weights(), gradients, strict=True):
        # Without the rounding, the error is ten times this.
        assert np.linalg.norm(before - after - gradient) < 3e-4 * np.linalg.norm(gradient)


@needs_bfloat16
@pytest.mark.parametrize("batch_size", [45, 1300])
def test_it_follows_float32_and_is_saved(batch_size, tmp_path):
    X, y = examples(3 * batch_size - 7, 70, 3, "cross_entropy")
    layers = Dense(90, "gelu"), BatchNorm(), Dense(70, "relu")
    exact, rough = (classifier(*layers, batch_size=batch_size, precision=name) for name in (None, "bfloat16"))
    expected, losses = (trainer.fit(X, y, epochs=3)["loss"] for trainer in (exact, rough))
    assert expected != losses == pytest.approx(expected, rel=0.01)
    rough.save(tmp_path / "file")
    assert fastnn.Trainer.load(tmp_path / "file").fit(X, y, epochs=1) == rough.fit(X, y, epochs=1)


def test_what_it_cannot_do_is_refused(monkeypatch):
    for settings in ({"dtype": "float64"}, {"device": "numpy"}):
        with pytest.raises(ValueError, match="float32 model"):
            classifier(precision="bfloat16", **settings)
    with pytest.raises(ValueError, match="unknown precision"):
        classifier(precision="half")
    monkeypatch.setattr("fastnn._backends.cpu.HAS_BFLOAT16", False)
    with pytest.raises(ValueError, match="this processor lacks"):
        classifier(precision="bfloat16")
