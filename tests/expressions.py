"""Seeded random NumPy functions that are smooth almost everywhere and of moderate size."""

import numpy as np

UNARY = [
    np.tanh,
    np.sin,
    np.cos,
    np.abs,
    np.negative,
    lambda x: np.exp(np.clip(x, -3, 2)),
    lambda x: np.expm1(np.tanh(x)),
    lambda x: np.log(0.5 + np.square(x)),
    lambda x: np.log1p(abs(x)),
    lambda x: np.sqrt(1 + x**2),
    lambda x: np.sign(x) * x**3 / (1 + x**2),
    lambda x: (1 + x * x) ** -0.7,
    lambda x: 1.5 ** np.sin(x),
    lambda x: np.where(x > 0.31, np.log(x), x),  # whose dropped branch is NaN
]
BINARY = [
    np.add,
    np.subtract,
    np.logaddexp,
    lambda x, y: np.tanh(x) * y,
    lambda x, y: x / (2 + np.cos(y)),
    lambda x, y: np.minimum(x, y + 0.123),
    lambda x, y: np.maximum(x - 0.217, y),
    lambda x, y: np.where((x < 0.41) | ~(y >= -0.63), x, 0.5 * y),
    lambda x, y: (x > 0.17) * y + x,
]


def _tree(rng, depth, leaves):
    if depth == 0:
        leaf, factor = rng.integers(leaves), rng.uniform(0.5, 1.5)
        return lambda *given: factor * given[leaf]
    table, count = (UNARY, 1) if rng.random() < 0.5 else (BINARY, 2)
    function, parts = table[rng.integers(len(table))], [_tree(rng, depth - 1, leaves) for _ in range(count)]
    return lambda *given: function(*(part(*given) for part in parts))


def random_activation(seed):
    return _tree(np.random.default_rng(seed), 3, 1)


def random_loss(seed):
    """For three outputs or more, and one more column of y than that."""
    rng = np.random.default_rng(seed)
    across, down, outer = (_tree(rng, depth, 2) for depth in (2, 2, 1))
    reduce, whole = [np.sum, np.mean, np.max][seed % 3], seed % 2

    def loss(output, y):
        inner = reduce(across(output, y[:, 1:]) + 0.3 * output, axis=1, keepdims=True)
        if whole:
            return outer(output[:, ::-2] - inner, y[:, :1]) + inner
        return down(output[:, -1], y[:, 0]) + inner[:, 0]

    return loss
