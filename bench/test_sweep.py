"""Shapes that nobody chose. FASTNN_SWEEP="seed,count" draws others."""

import os

import pytest

from peers import installed_peers
from workloads import drawn

SEED, COUNT = map(int, os.environ.get("FASTNN_SWEEP", "17,16").split(","))
SHAPES = [drawn(SEED, index) for index in range(COUNT)]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda s: f"{'-'.join(map(str, s.sizes))} {s.batch}/{s.rows}")
def test_shape(shape, race):
    X, y = shape.data()
    few = X[:64], y[:64]
    losses = [shape.trainer(device=device).fit(*few, epochs=2)["loss"] for device in ("cpu", "numpy")]
    assert losses[0] == pytest.approx(losses[1], rel=0.02, abs=1e-3)
    trainer = shape.trainer()
    peers = installed_peers(shape)
    for peer in peers:
        peer.answer()  # which compiles
    race(lambda: trainer.fit(X, y, epochs=1), peers, flops=shape.flops, group="sweep", turns=2)
