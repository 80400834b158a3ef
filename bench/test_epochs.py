"""Whole epochs through `Trainer.fit`, beside the reference and every installed peer."""

import functools
import subprocess
import sys

import pytest

from fastnn_kernels.cpu.tuning import HAS_BFLOAT16
from peers import INSTALLED, installed_peers, pytorch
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
    peers = installed_peers(workload)

    first_loss = ours()
    assert first_loss == pytest.approx(reference.answer(), rel=0.02)
    for peer in peers:  # from other starting weights
        assert peer.answer() == pytest.approx(first_loss, rel=0.4), peer.name
    race(ours, [reference, *peers], against=INSTALLED, flops=workload.flops)


@pytest.mark.skipif(not HAS_BFLOAT16, reason="needs AVX-512 BF16")
@pytest.mark.parametrize("name", ["deep", "images", "wide"])
def test_bfloat16(name, race):
    workload = WORKLOADS[name]
    ours, exact = (epochs_of(workload.trainer(precision=kind), *workload.data()) for kind in ("bfloat16", None))
    assert ours() == pytest.approx(exact(), rel=0.02)
    peers = installed_peers(workload)
    if "PyTorch" in INSTALLED:
        peers += at_each_thread_count("PyTorch bfloat16", pytorch, workload, "cpu", True)
    for peer in peers:
        peer.answer()
    race(ours, [Local("float32", exact), *peers], against=INSTALLED)


@pytest.fixture(params=["idle", "busy"])
def _other_cores(request):
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(request.param == "busy")]
    yield
    for spinner in spinners:
        spinner.kill()
        spinner.wait()


@pytest.mark.usefixtures("_other_cores")
@pytest.mark.parametrize("name", ["small", "default", "deep", "images"])
def test_threads(name, race):
    """Beside one thread, over about 0.3 s; also while another process takes a core."""
    workload = WORKLOADS[name]
    data, epochs = workload.data(), int(4e10 / workload.flops)
    ours, alone = (functools.partial(workload.trainer(threads=n).fit, *data, epochs=epochs) for n in (None, 1))
    assert ours() == alone()
    race(ours, [Local("one thread", alone)], turns=5)
