"""The other libraries at their best: float32, compiled and warm. Each function returns one that runs an epoch."""

import contextlib
import warnings
from importlib.util import find_spec
from itertools import pairwise

import numpy as np

from rivals import at_each_thread_count


def scikit_learn(workload):
    from sklearn.neural_network import MLPClassifier

    warnings.simplefilter("ignore")
    X, y = workload.data()
    model = MLPClassifier(workload.sizes[1:-1], batch_size=workload.batch, alpha=0, random_state=0)
    return lambda: model.partial_fit(X, y, classes=np.arange(workload.classes)).loss_


def _pytorch_training(workload, device, bfloat16=False, wrap=lambda model: model, **adam):
    """A function that makes one step on some rows, and returns their loss."""
    import torch

    torch.manual_seed(0)
    X, y = (torch.from_numpy(array).to(device) for array in workload.data())
    layers = [layer for sizes in pairwise(workload.sizes) for layer in (torch.nn.Linear(*sizes), torch.nn.ReLU(True))]
    for layer in layers[::2]:
        torch.nn.init.xavier_uniform_(layer.weight)
        torch.nn.init.zeros_(layer.bias)
    model = wrap(torch.nn.Sequential(*layers[:-1]).to(device))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True, **adam)

    criterion = torch.nn.BCEWithLogitsLoss() if workload.binary else torch.nn.CrossEntropyLoss()
    y = y[:, None].float() if workload.binary else y

    def step(rows):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16) if bfloat16 else contextlib.nullcontext():
            loss = criterion(model(X.index_select(0, rows)), y.index_select(0, rows))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def pytorch(workload, device="cpu", bfloat16=False, **options):
    import torch

    step = _pytorch_training(workload, device, bfloat16, **options)
    return lambda: (
        torch.stack([step(rows) for rows in torch.randperm(workload.rows, device=device).split(workload.batch)])
        .mean()
        .item()
    )


def pytorch_graphs(workload):
    """The whole epoch is one CUDA graph."""
    import torch

    step, order = _pytorch_training(workload, "cuda", capturable=True), torch.randperm(workload.rows, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(order[: workload.batch])  # so that the optimizer's state exists
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = torch.stack([step(rows) for rows in order.split(workload.batch)]).mean()

    def epoch(step=step):  # the graph reads tensors that `step` keeps alive
        torch.randperm(workload.rows, out=order)
        graph.replay()
        return loss.item()

    return epoch


def _jax_training(sizes, loss, activation=None):
    """Functions that give a network's starting state, its logits, and its state after a scan over batches."""
    import jax
    import optax

    def start():
        draw = jax.nn.initializers.glorot_uniform()
        layers = [(draw(jax.random.key(0), shape), jax.numpy.zeros(shape[1])) for shape in pairwise(sizes)]
        return layers, optax.adam(1.0).init(layers)

    def logits(layers, x):
        for weights, bias in layers[:-1]:
            x = (activation or jax.nn.relu)(x @ weights + bias)
        return x @ layers[-1][0] + layers[-1][1]

    def train(state, rate, X, y, batches):
        def step(state, rows):
            layers, moments = state
            value, gradient = jax.value_and_grad(lambda layers: loss(logits(layers, X[rows]), y[rows]).mean())(layers)
            changes, moments = optax.adam(rate).update(gradient, moments)
            return (optax.apply_updates(layers, changes), moments), value

        state, values = jax.lax.scan(step, state, batches)
        return state, values.mean()

    return start, logits, train


def jax(workload):
    import optax

    X, y = workload.data()
    if workload.binary:
        return jax_epoch(workload, X, y[:, None].astype(np.float32), optax.sigmoid_binary_cross_entropy)
    return jax_epoch(workload, X, y, optax.softmax_cross_entropy_with_integer_labels)


def jax_epoch(workload, X, y, loss, activation=None):
    """The whole epoch is one jitted scan. The rows that do not fill a batch are left out, in JAX's favour."""
    import jax

    X, y, (start, _, train) = *map(jax.numpy.asarray, (X, y)), _jax_training(workload.sizes, loss, activation)
    rng, state, train = np.random.default_rng(0), start(), jax.jit(train, static_argnums=1)

    def epoch():
        nonlocal state
        order = rng.permutation(len(X)).astype(np.int32)[: len(X) - len(X) % workload.batch]
        state, value = train(state, 1e-3, X, y, order.reshape(-1, workload.batch))
        return float(value)

    return epoch


def jax_search(X, y, folds, hidden, rates, epochs, batch, *, over_rates=False):
    """A binary search's best mean accuracy, by a `vmap` over the folds, and over the rates too if asked. No refit."""
    import jax
    import optax

    X, y = jax.numpy.asarray(X), jax.numpy.asarray(y[:, None], np.float32)
    trained, scored = (
        np.array([rows[: min(map(len, side))] for rows in side], np.int32) for side in zip(*folds, strict=True)
    )

    def compiled(sizes):
        start, logits, train = _jax_training((X.shape[1], *sizes, 1), optax.sigmoid_binary_cross_entropy)

        def accuracy(rate, X, y, batches, rows):
            (layers, _), _ = train(start(), rate, X, y, batches)
            return ((logits(layers, X[rows]) > 0) == y[rows]).mean()

        over_folds = jax.vmap(accuracy, (None, None, None, 0, 0))
        return jax.jit(jax.vmap(over_folds, (0, None, None, None, None)) if over_rates else over_folds)

    searches, rng = [compiled(sizes) for sizes in hidden], np.random.default_rng(0)

    def search():
        orders = [rng.permuted(trained, axis=1)[:, : trained.shape[1] // batch * batch] for _ in range(epochs)]
        batches = jax.numpy.asarray(np.hstack(orders).reshape(len(trained), -1, batch))
        arguments = [np.float32(rates)] if over_rates else rates
        scores = [run(rate, X, y, batches, scored) for run in searches for rate in arguments]
        return max(float(score.mean(-1).max()) for score in scores)

    return search


PEERS = {"scikit-learn": ("sklearn", scikit_learn), "PyTorch": ("torch", pytorch), "JAX": ("optax", jax)}
INSTALLED = {name: make for name, (module, make) in PEERS.items() if find_spec(module)}


def installed_peers(workload):
    return [peer for name, make in INSTALLED.items() for peer in at_each_thread_count(name, make, workload)]
