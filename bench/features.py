"""The plain network with one thing changed, in fastnn and in JAX, which is the fastest peer on the plain one."""

import dataclasses
import importlib
from itertools import pairwise
from typing import NamedTuple

import numpy as np

import fastnn
from fastnn import SGD, Activation, BatchNorm, Dense, Dropout
from workloads import Workload

BASE = Workload((40, 96, 48, 10), 64, 16_000)
LAST = {"cross_entropy": "softmax", "poisson": "exp", "binary_cross_entropy": "sigmoid"}
OPTIMIZERS = {
    "adam": fastnn.Adam(),
    "sgd": SGD(0.05),
    "nesterov": SGD(0.01, 0.9, True),
    "rmsprop": fastnn.RMSprop(),
    "schedule": fastnn.Adam(fastnn.CosineDecay(1e-3, 100_000)),
}


class Variant(NamedTuple):
    activation: str = "relu"
    dropout: float = 0.0
    batch_norm: bool = False
    penalty: float = 0.0
    standardize: bool = False
    dtype: str = "float32"
    column_major: bool = False
    weighted: bool = False
    validation: float | None = None
    loss: str = "cross_entropy"
    optimizer: str = "adam"
    batch: int = BASE.batch
    layer_norm: bool = False
    residual: bool = False
    clip_norm: float | None = None
    accuracy: bool = False
    frame: str | None = None

    def data(self):
        X, labels = BASE.data()
        y = labels if self.loss == "cross_entropy" else np.eye(BASE.classes, dtype=np.float32)[labels]
        return np.asfortranarray(X, np.float64) if self.column_major else X.astype(self.dtype), y, 1 + labels % 2

    def in_fastnn(self):
        layers = [fastnn.Standardize()] * self.standardize
        for units in BASE.sizes[1:-1]:
            dense = Dense(units, l1=self.penalty, l2=self.penalty)
            norms = [BatchNorm()] * self.batch_norm + [fastnn.LayerNorm()] * self.layer_norm
            layers += [dense, *norms, Activation(self.activation), Dropout(self.dropout)]
            layers += [fastnn.Residual([Dense(units, "relu")])] * self.residual
        layers.append(Dense(BASE.classes, LAST.get(self.loss, "identity")))
        model, loss = fastnn.Sequential(layers, seed=0, dtype=self.dtype), self.loss
        loss = fastnn.Quantile(0.8) if loss == "quantile" else loss
        trainer = fastnn.Trainer(
            model,
            loss,
            dataclasses.replace(OPTIMIZERS[self.optimizer], clip_norm=self.clip_norm),
            batch_size=self.batch,
        )
        X, y, weights = self.data()
        settings = {"sample_weight": weights if self.weighted else None, "validation": self.validation}
        settings["metrics"] = ["accuracy"] * self.accuracy
        X = (
            importlib.import_module(self.frame).DataFrame(dict(zip(map(str, range(X.shape[1])), X.T, strict=True)))
            if self.frame
            else X
        )
        return lambda: trainer.fit(X, y, epochs=1, **settings)["loss"][0]

    def in_jax(self):
        """In JAX's favour: its table is converted and scaled beforehand, and its norms have no state or gain."""
        import jax
        import jax.numpy as jnp
        import optax

        jax.config.update("jax_enable_x64", self.dtype == "float64")
        X, y, weights = self.data()
        X, y, weights = jnp.asarray(X, self.dtype), jnp.asarray(y), jnp.asarray(weights, self.dtype)
        activation = (
            (lambda z: jax.nn.gelu(z, False)) if self.activation == "gelu" else getattr(jax.nn, self.activation)
        )
        loss = {
            "cross_entropy": optax.softmax_cross_entropy_with_integer_labels,
            "binary_cross_entropy": optax.sigmoid_binary_cross_entropy,
            "poisson": lambda z, y: jnp.exp(z) - y * z,
            "mse": optax.squared_error,
            "mae": lambda z, y: abs(z - y),
            "huber": optax.huber_loss,
            "quantile": lambda z, y: jnp.maximum(0.8 * (y - z), 0.2 * (z - y)),
        }[self.loss]
        optimizer = {
            "adam": optax.adam(1e-3),
            "sgd": optax.sgd(0.05),
            "nesterov": optax.sgd(0.01, 0.9, True),
            "rmsprop": optax.rmsprop(1e-3),
            "schedule": optax.adam(optax.cosine_decay_schedule(1e-3, 100_000)),
        }[self.optimizer]

        optimizer = optax.chain(optax.clip_by_global_norm(self.clip_norm), optimizer) if self.clip_norm else optimizer

        def forward(layers, rows, key):
            x, penalty = X[rows], 0
            for index, (w, b) in enumerate(layers[:-1]):
                z = x @ w + b
                if self.batch_norm or self.layer_norm:
                    z = jax.nn.standardize(z, int(self.layer_norm), epsilon=1e-3)
                x = x + activation(z) if self.residual and index % 2 else activation(z)
                if self.dropout:
                    kept = 1 - self.dropout
                    x *= jax.random.bernoulli(jax.random.fold_in(key, index), kept, x.shape) / kept
                penalty += self.penalty and self.penalty * (abs(w) + w * w).sum()
            return x @ layers[-1][0] + layers[-1][1], penalty

        def cost(layers, rows, key):
            outputs, penalty = forward(layers, rows, key)
            losses = loss(outputs, y[rows])
            return (losses * weights[rows] if self.weighted else losses).mean() + penalty

        def step(state, batch):
            value, gradient = jax.value_and_grad(cost)(state[0], *batch)
            changes, moments = optimizer.update(gradient, state[1])
            return (optax.apply_updates(state[0], changes), moments), value

        kept, key, rng = round(BASE.rows * (1 - (self.validation or 0))), jax.random.key(0), np.random.default_rng(0)

        @jax.jit
        def train(state, batches):
            state, values = jax.lax.scan(step, state, (batches, jax.random.split(key, len(batches))))
            accuracy = self.accuracy and (forward(state[0], slice(None), key)[0].argmax(1) == y).mean()
            return state, values.mean(), (self.validation and cost(state[0], slice(kept, None), key), accuracy)

        draw = jax.nn.initializers.glorot_uniform(dtype=self.dtype)
        sizes = BASE.sizes[0], *np.repeat(BASE.sizes[1:-1], 1 + self.residual).tolist(), BASE.classes
        layers = [(draw(key, shape), jnp.zeros(shape[1], self.dtype)) for shape in pairwise(sizes)]
        state = layers, optimizer.init(layers)

        def epoch():
            nonlocal state
            state, value, _ = train(state, rng.permutation(kept).astype(np.int32).reshape(-1, self.batch))
            return float(value)

        return epoch


VARIANTS = {
    **{name: Variant(activation=name) for name in ("relu", "tanh", "sigmoid", "gelu", "leaky_relu")},
    "dropout": Variant(dropout=0.1),
    "batch_norm": Variant(batch_norm=True),
    "l1_l2": Variant(penalty=1e-5),
    "standardize": Variant(standardize=True),
    "column_major_float64": Variant(column_major=True),
    "sample_weight": Variant(weighted=True),
    "validation": Variant(validation=0.1),
    **{name: Variant(loss=name) for name in ("mse", "mae", "huber", "quantile", "poisson", "binary_cross_entropy")},
    **{name: Variant(optimizer=name) for name in OPTIMIZERS if name != "adam"},
    "layer_norm": Variant(layer_norm=True),
    "residual": Variant(residual=True),
    "clip_norm": Variant(clip_norm=1.0),
    "accuracy": Variant(accuracy=True),
    **{name: Variant(frame=name) for name in ("pandas", "polars")},
    "full_batch": Variant(batch=BASE.rows),
    "float64": Variant(dtype="float64"),
}
