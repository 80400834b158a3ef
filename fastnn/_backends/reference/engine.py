"""Forward, backward and update, on a whole batch at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from fastnn_kernels.plan.stages import Affine, Elementwise, Normalization, Objective, Softmax, Stage

from ..._data.sparse import SparseTable
from ..host import HostEngine, require_host
from ..protocol import Dataset, Pass, Scaling, Trained, delivered
from ..work import Work, serve
from . import randomness
from .functions import ACTIVATIONS, LOSSES, Array, descent

INFERENCE_ROWS = 4096

# From the loss's derivative by a stage's output, to those by its input and by its learned arrays.
Backward = Callable[[Array], tuple[Array, list[Array]]]


class Draw(NamedTuple):
    """Which noise a training step uses."""

    key: int
    step: int


def forward(stage: Stage, arrays: list[Array], x: Array, draw: Draw | None) -> tuple[Array, Backward]:
    """A stage's output, and its way back. Without a `draw` this is inference."""
    match stage:
        case Affine():
            weights, *bias = arrays
            return x @ weights + sum(bias), lambda d: (d @ weights.T, [x.T @ d, d.sum(0)][: len(arrays)])
        case Elementwise():
            noisy = draw is not None and stage.formula in ("dropout", "randomized_relu")
            noise = randomness.noise(*draw, stage.layer, x.shape).astype(x.dtype) if draw and noisy else None
            value, derivative = ACTIVATIONS[stage.formula](x, noise, *stage.settings)
            return value.astype(x.dtype, copy=False), lambda d: ((d * derivative).astype(x.dtype, copy=False), [])
        case Softmax():
            p = softmax(x, axis=1)
            return p, lambda d: (p * (d - (d * p).sum(1, keepdims=True)), [])
        case Normalization():
            return _normalize(stage, arrays, x, training=draw is not None)


def _normalize(stage: Normalization, arrays: list[Array], x: Array, training: bool) -> tuple[Array, Backward]:
    gain, shift, running_mean, running_variance, mass = arrays
    mean, variance = (x.mean(0), x.var(0)) if training else (running_mean, running_variance)
    deviation = np.sqrt(variance + stage.epsilon)
    standard = (x - mean) / deviation
    if training:
        kept, added = stage.momentum * mass, 1 - stage.momentum
        mass[...] = kept + added
        running_mean[...] = (kept * running_mean + added * mean) / mass
        running_variance[...] = (kept * running_variance + added * variance) / mass

    def backward(d: Array) -> tuple[Array, list[Array]]:
        by_input = gain / deviation * (d - d.mean(0) - standard * (d * standard).mean(0) if training else d)
        return by_input, [(d * standard).sum(0), d.sum(0)]

    return gain * standard + shift, backward


class Engine(HostEngine):
    @staticmethod
    def serve_together(works: Sequence[Work[None]], threads: int | None) -> None:
        for work in works:
            serve(work, threads)

    def open(self, data: Dataset, beside: Any = None) -> "Session":
        require_host(data)
        return Session(self, data)


class Session:
    def __init__(self, engine: Engine, data: Dataset) -> None:
        self._engine, self._layout, self._data = engine, engine.layout, data
        self._arrays = engine.layout.views(engine.parameters)
        self._features: Any = data.features
        if isinstance(data.features, SparseTable):
            self._features = csr_array(data.features[:3], data.features.shape)
        self._rows = np.arange(data.rows) if data.subset is None else data.subset

    def train(self, plan: Pass, threads: int | None, report: Callable[[float], None]) -> Trained:
        order = self._rows
        if plan.order is not None:
            order = order[randomness.permutation(len(order), plan.order)] if isinstance(plan.order, int) else plan.order
        moments = [self._layout.views(moment) for moment in plan.moments]
        total = 0.0
        for batch, rows in enumerate(np.split(order, np.arange(1, plan.batches) * plan.batch_rows)):
            step, rate = plan.first_step + batch, float(plan.rates[batch % len(plan.rates)])
            with np.errstate(all="ignore"):
                loss, gradients = self.loss_and_gradients(
                    rows, plan.objective, Draw(plan.noise_key, step), plan.rule.ridge
                )
                for index, stage in enumerate(self._layout.stages):
                    stage_rate = 0.0 if isinstance(stage, Affine) and not stage.trainable else rate
                    for part, gradient in enumerate(gradients[index]):
                        array = self._arrays[index][part]
                        if isinstance(stage, Affine) and part == 0:
                            array *= 1 - stage_rate * plan.rule.weight_decay
                        array -= descent(plan.rule, stage_rate, step + 1, gradient, [m[index][part] for m in moments])
            total += loss * len(rows)
            report((batch + 1) / plan.batches)
        return self._engine.outcome(total / len(order), plan)

    def loss_and_gradients(
        self, rows: Array, objective: Objective, draw: Draw, ridge: float = 0
    ) -> tuple[float, list[list[Array]]]:
        stages = self._layout.stages
        x, backwards = self._forward(rows, len(stages) - objective.from_logits, draw)
        loss, delta = self._loss(rows, x, objective)
        gradients: list[list[Array]] = [[] for _ in stages]
        for index, backward in reversed(list(enumerate(backwards))):
            delta, gradients[index] = backward(delta)
            stage = stages[index]
            if isinstance(stage, Affine) and (stage.l1 or stage.l2 or ridge):
                weights, l2 = self._arrays[index][0], stage.l2 + ridge / len(rows)
                loss += float(stage.l1 * abs(weights).sum() + l2 * (weights**2).sum())
                gradients[index][0] += stage.l1 * np.sign(weights) + 2 * l2 * weights
        return loss, gradients

    def infer(self, depth: int | None, objective: Objective | None, threads: int | None) -> tuple[Array, float]:
        outputs = np.empty((self._data.rows, 0 if depth is None else self._layout.width(depth)), self._layout.dtype)
        order, total = self._rows, 0.0
        for start in range(0, len(order), INFERENCE_ROWS):
            rows = order[start : start + INFERENCE_ROWS]
            with np.errstate(all="ignore"):
                if objective:
                    x, _ = self._forward(rows, len(self._layout.stages) - objective.from_logits, None)
                    total += self._loss(rows, x, objective)[0] * len(rows)
                if depth is not None:
                    outputs[start : start + len(rows)], _ = self._forward(rows, depth, None)
        return delivered(outputs, total / len(order), self._data.target_scaling)

    def differentiate(self, threads: int | None) -> Array:
        with np.errstate(all="ignore"):
            x, backwards = self._forward(self._rows, len(self._layout.stages), None)
            deltas = [np.broadcast_to(one_hot, x.shape) for one_hot in np.eye(x.shape[1], dtype=x.dtype)]
            for backward in reversed(backwards):
                deltas = [backward(delta)[0] for delta in deltas]
        return np.stack(deltas, 1)

    def _forward(self, rows: Array, depth: int, draw: Draw | None) -> tuple[Array, list[Backward]]:
        x, backwards = self._scaled(self._features[rows], self._data.feature_scaling), []
        for stage, arrays in zip(self._layout.stages[:depth], self._arrays, strict=False):
            x, backward = forward(stage, arrays, x, draw)
            backwards.append(backward)
        return x, backwards

    def _loss(self, rows: Array, x: Array, objective: Objective) -> tuple[float, Array]:
        data = self._data
        assert data.targets is not None
        targets = data.targets[rows, None] == np.arange(x.shape[1]) if data.form.labels else data.targets[rows]
        targets = self._scaled(targets, data.target_scaling)
        losses, slopes = LOSSES[objective.formula](x, targets, *objective.settings)
        weights = (1 if data.weights is None else data.weights[rows, None]) * objective.output_weight / len(rows)
        return objective.reported * float((weights * losses).sum()), (weights * slopes).astype(x.dtype, copy=False)

    def _scaled(self, values: Array, scaling: Scaling | None) -> Array:
        scaled = (values - scaling.offset) * scaling.factor if scaling else values
        return scaled.astype(self._layout.dtype, copy=False)
