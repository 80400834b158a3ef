"""`fit` and `grid_search` on the GPU, beside PyTorch and JAX. Every contestant has its table on the device already."""

import tempfile
import time

import joblib
import numba
import numpy as np
import pytest
from sklearn.model_selection import StratifiedKFold

import fastnn
import peers
from rivals import Peer
from workloads import WORKLOADS, Workload

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

EPOCHS = 10
GPU_PEERS = {"PyTorch graphs": peers.pytorch_graphs, "JAX scan": peers.jax}


def repeated(name, workload):
    epoch = GPU_PEERS[name](workload)
    return lambda: [epoch() for _ in range(EPOCHS)]


def on_gpu(name, *recipe):
    return Peer(name, joblib.cpu_count(), *recipe, platform="cuda")


def timed(call):
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def first_call(make, *arguments):
    """For a peer's process: its first call, which compiles, without its imports and the upload of its data."""
    call = make(*arguments)
    return lambda: timed(call)


@pytest.fixture(autouse=True)
def _cold_cache(monkeypatch):
    """So that a first call compiles, as JAX's does. The GPU is opened beforehand for both."""
    fastnn.Sequential([fastnn.Dense(1)]).predict([[0.0]], device="cuda")
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(numba.config, "CACHE_DIR", folder)
        yield


# By default PyTorch multiplies in float32, and JAX in TF32. On the wide network each meets us at its own precision.
@pytest.mark.parametrize(
    ("name", "precision", "against"),
    [
        *((name, None, None) for name in ("small", "default", "deep", "images")),
        ("wide", None, ["PyTorch graphs"]),
        ("wide", "tf32", ["JAX scan"]),
        ("wide", "bfloat16", ["JAX scan"]),
    ],
    ids=["small", "default", "deep", "images", "wide", "wide-tf32", "wide-bfloat16"],
)
def test_ten_epochs_on_gpu(name, precision, against, race):
    workload = WORKLOADS[name]
    X, y = workload.data()
    expected = workload.trainer().fit(X, y, epochs=1)["loss"][0]
    trainer, table = workload.trainer(device="cuda", precision=precision), torch.from_numpy(X).cuda()

    def ours():
        return trainer.fit(table, y, epochs=EPOCHS, progress=False)["loss"]

    (losses, first), note = timed(ours), f"{EPOCHS * -(-workload.rows // workload.batch)} steps"
    assert losses[0] == pytest.approx(expected, rel=0.02)
    if precision is None:
        _, jax_first = on_gpu("JAX scan", first_call, repeated, "JAX scan", workload).answer()
        note += f"; first call {first:.2f} s, JAX's {jax_first:.2f} s"
    rivals = [on_gpu(label, repeated, label, workload) for label in against or GPU_PEERS]
    for rival in rivals if precision != "bfloat16" else ():  # from other starting weights; by then JAX has trained
        assert rival.answer()[0] == pytest.approx(expected, rel=0.4), rival.name
    race(ours, rivals, turns=2, cores=1, note=note)


# 4 shapes × 8 rates × 8 folds
SEARCH = Workload((16, 2), 32, 16_000)
HIDDEN, RATES, SEARCH_EPOCHS = [(32,), (64,), (32, 32), (64, 64)], np.geomspace(1e-4, 1e-2, 8).tolist(), 30
FOLDS = StratifiedKFold(8, shuffle=True, random_state=0)


def jax_search():
    X, y = SEARCH.data()
    return peers.jax_search(X, y, list(FOLDS.split(X, y)), HIDDEN, RATES, SEARCH_EPOCHS, SEARCH.batch, over_rates=True)


def build(hidden, rate):
    model = fastnn.Sequential([*(fastnn.Dense(units, "relu") for units in hidden), fastnn.Dense(1, "sigmoid")], seed=0)
    return fastnn.Trainer(model, "binary_cross_entropy", fastnn.Adam(rate), batch_size=SEARCH.batch, device="cuda")


def test_search_of_256_on_gpu(race):
    data, grid, rival = SEARCH.data(), {"hidden": HIDDEN, "rate": RATES}, on_gpu("JAX vmap", jax_search)

    def ours():
        return fastnn.grid_search(build, grid, *data, folds=FOLDS, epochs=SEARCH_EPOCHS, progress=False).best_score

    (score, first), (jax_score, jax_first) = timed(ours), on_gpu("JAX vmap", first_call, jax_search).answer()
    assert score == pytest.approx(jax_score, abs=0.005)
    race(ours, [rival], turns=2, cores=1, note=f"first call {first:.2f} s, JAX's {jax_first:.2f} s")
