"""The other libraries at their best: float32, compiled and warm. Each function returns one that runs an epoch."""

import warnings
from itertools import pairwise

import numpy as np


def scikit_learn(workload):
    from sklearn.neural_network import MLPClassifier

    warnings.simplefilter("ignore")
    X, y = workload.data()
    model = MLPClassifier(workload.sizes[1:-1], batch_size=workload.batch, alpha=0, random_state=0)
    return lambda: model.partial_fit(X, y, classes=np.arange(workload.sizes[-1])).loss_


def pytorch(workload):
    import torch

    torch.manual_seed(0)
    X, y = map(torch.from_numpy, workload.data())
    layers = [layer for sizes in pairwise(workload.sizes) for layer in (torch.nn.Linear(*sizes), torch.nn.ReLU(True))]
    model = torch.nn.Sequential(*layers[:-1])
    for layer in layers[::2]:
        torch.nn.init.xavier_uniform_(layer.weight)
        torch.nn.init.zeros_(layer.bias)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    def epoch():
        total = 0.0
        for rows in torch.randperm(len(X)).split(workload.batch):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(X.index_select(0, rows)), y[rows])
            loss.backward()
            optimizer.step()
            total += loss.item() * len(rows)
        return total / len(X)

    return epoch


def jax(workload):
    """The whole epoch is one jitted scan. The rows that do not fill a batch are left out, in JAX's favour."""
    import jax
    import optax

    X, y = map(jax.numpy.asarray, workload.data())
    rng, adam = np.random.default_rng(0), optax.adam(1e-3)
    start = jax.nn.initializers.glorot_uniform()
    layers = [(start(jax.random.key(0), sizes), jax.numpy.zeros(sizes[1])) for sizes in pairwise(workload.sizes)]
    state = (layers, adam.init(layers))

    def loss(layers, x, labels):
        for weights, bias in layers[:-1]:
            x = jax.nn.relu(x @ weights + bias)
        return optax.softmax_cross_entropy_with_integer_labels(x @ layers[-1][0] + layers[-1][1], labels).mean()

    @jax.jit
    def scan(state, X, y, batches):
        def step(state, rows):
            layers, moments = state
            value, gradient = jax.value_and_grad(loss)(layers, X[rows], y[rows])
            changes, moments = adam.update(gradient, moments)
            return (optax.apply_updates(layers, changes), moments), value

        state, values = jax.lax.scan(step, state, batches)
        return state, values.mean()

    def epoch():
        nonlocal state
        order = rng.permutation(len(X)).astype(np.int32)[: len(X) - len(X) % workload.batch]
        state, value = scan(state, X, y, order.reshape(-1, workload.batch))
        return float(value)

    return epoch


PEERS = {"scikit-learn": ("sklearn", scikit_learn), "PyTorch": ("torch", pytorch), "JAX": ("optax", jax)}
