"""Whole epochs through `Trainer.fit`, beside the reference and every installed peer."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import fastnn
from fastnn_kernels.cpu.tuning import HAS_BFLOAT16
from peers import INSTALLED, installed_peers, pytorch
from rivals import Local, at_each_thread_count
from workloads import WORKLOADS, Workload

NARROW = [Workload((8, 32, 4), 100_000, 100_000), Workload((5, 20, 20, 3), 4096, 100_000)]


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


@pytest.mark.parametrize("shape", NARROW, ids=lambda shape: "-".join(map(str, shape.sizes)))
def test_narrow_layers(shape, race):
    ours, peers = epochs_of(shape.trainer(), *shape.data()), installed_peers(shape)
    first_loss = ours()
    for peer in peers:
        assert peer.answer() == pytest.approx(first_loss, rel=0.5), peer.name
    race(ours, peers, flops=shape.flops)


@pytest.mark.parametrize(
    "shape", [WORKLOADS["images"], Workload((300, 100, 2), 200, 30_000)], ids=["images", "300-100-2"]
)
def test_mostly_zeros(shape, race):
    """A dense array that is 95% zeros, beside the same with none."""
    X, y = shape.data()
    thinned = X * (np.random.default_rng(1).random(X.shape) < 0.05)
    ours = epochs_of(shape.trainer(), thinned, y)
    assert ours() == pytest.approx(epochs_of(shape.trainer(device="numpy"), thinned, y)(), rel=0.02)
    race(ours, [Local("no zeros", epochs_of(shape.trainer(), X, y))], turns=5)


@pytest.mark.parametrize("hidden", [0, 100])
def test_a_wide_sparse_table(hidden, race):
    """Plain SGD on 100,000 columns, beside the same entries in 1,000."""

    def epoch(columns):
        X = scipy.sparse.random_array((20_000, columns), density=50 / columns, format="csr", dtype=np.float32, rng=0)
        layers = [fastnn.Dense(hidden, "relu")] if hidden else []
        model = fastnn.Sequential([*layers, fastnn.Dense(1, "sigmoid")], seed=0)
        return epochs_of(fastnn.Trainer(model, "binary_cross_entropy", fastnn.SGD(0.5)), X, np.arange(20_000) % 2)

    ours = epoch(100_000)
    assert ours() > [ours() for _ in range(5)][-1]
    race(ours, [Local("1,000 columns", epoch(1000))])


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
