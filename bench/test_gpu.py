"""`fit` and `grid_search` on the GPU, beside PyTorch and JAX. Every contestant has its table on the device already."""

import functools
from importlib.util import find_spec

import joblib
import numpy as np
import pytest
from sklearn.model_selection import StratifiedKFold

import fastnn
import peers
from rivals import Peer
from workloads import WORKLOADS, Workload

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not (find_spec("numba_cuda") and torch.cuda.is_available()), reason="needs a GPU")

EPOCHS = 10
GPU_PEERS = {
    "PyTorch": functools.partial(peers.pytorch, device="cuda"),
    "PyTorch graphs": peers.pytorch_graphs,
    "JAX scan": peers.jax,
}


def repeated(name, workload):
    epoch = GPU_PEERS[name](workload)
    return lambda: [epoch() for _ in range(EPOCHS)]


def on_gpu(name, *recipe):
    return Peer(name, joblib.cpu_count(), *recipe, platform="cuda")


@pytest.mark.parametrize("name", ["small", "default", "deep", "images", "wide"])
def test_ten_epochs_on_gpu(name, race):
    workload = WORKLOADS[name]
    X, y = workload.data()
    trainer, table = workload.trainer(device="cuda"), torch.from_numpy(X).cuda()

    def ours():
        return trainer.fit(table, y, epochs=EPOCHS, progress=False)["loss"]

    first_loss, rivals = ours()[0], [on_gpu(label, repeated, label, workload) for label in GPU_PEERS]
    assert first_loss == pytest.approx(workload.trainer().fit(X, y, epochs=1)["loss"][0], rel=0.02)
    for rival in rivals:  # from other starting weights
        assert rival.answer()[0] == pytest.approx(first_loss, rel=0.4), rival.name
    race(ours, rivals, turns=2, cores=1, note=f"{EPOCHS * -(-workload.rows // workload.batch)} steps")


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

    assert ours() == pytest.approx(rival.answer(), abs=0.005)
    race(ours, [rival], turns=2, cores=1)
