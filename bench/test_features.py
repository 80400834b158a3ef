"""What each feature costs beside the plain network and beside JAX, and the other calls beside the reference."""

import pytest

from features import BASE, VARIANTS, Variant
from peers import INSTALLED
from rivals import Local, at_each_thread_count

X, LABELS = BASE.data()


@pytest.mark.parametrize("name", VARIANTS)
def test_feature(name, race):
    ours, plain = VARIANTS[name].in_fastnn(), Local("plain", Variant().in_fastnn())
    peers = at_each_thread_count("JAX", Variant.in_jax, VARIANTS[name]) if "JAX" in INSTALLED else []
    first_loss = ours()
    for peer in peers:  # from other starting weights
        assert peer.answer() == pytest.approx(first_loss, rel=0.4)
    assert first_loss > ours()
    race(ours, [plain, *peers], against=peers and ["JAX"])


def test_against_itself(race):
    """How far a ratio can be from 1 by chance."""
    race(Variant().in_fastnn(), [Local("itself", Variant().in_fastnn())])


@pytest.mark.parametrize(("call", "rows"), [("step", 1), ("step", 64), ("evaluate", 16_000)])
def test_trainer(call, rows, race):
    ours, reference = (getattr(BASE.trainer(device=device), call) for device in ("cpu", "numpy"))
    batch = X[:rows], LABELS[:rows]
    assert ours(*batch) == pytest.approx(reference(*batch), rel=1e-3)
    ours(*batch)  # a second step compiles the short path
    race(lambda: ours(*batch), [Local("reference", lambda: reference(*batch))])
