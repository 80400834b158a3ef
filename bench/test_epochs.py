"""Whole epochs through `Trainer.fit`, beside the reference and every installed peer."""

import pytest

from peers import INSTALLED
from rivals import Local, at_each_thread_count
from workloads import WORKLOADS


def epochs_of(trainer, X, y, **settings):
    return lambda: trainer.fit(X, y, epochs=1, **settings)["loss"][0]


@pytest.mark.parametrize("name", WORKLOADS)
def test_epoch(name, race):
    workload = WORKLOADS[name]
    X, y = workload.data()
    ours = epochs_of(workload.trainer(), X, y)
    reference = Local("reference", epochs_of(workload.trainer(device="numpy"), X, y))
    peers = [peer for label, make in INSTALLED.items() for peer in at_each_thread_count(label, make, workload)]

    first_loss = ours()
    assert first_loss == pytest.approx(reference.answer(), rel=0.02)
    for peer in peers:  # from other starting weights
        assert peer.answer() == pytest.approx(first_loss, rel=0.4), peer.name
    race(ours, [reference, *peers], against=INSTALLED, flops=workload.flops)
