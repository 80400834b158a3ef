"""Forward, backward and update, on a whole batch at a time. Of a graph it takes only the way forward."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from fastnn_kernels.graph.steps import Objective, Rule, learned
from fastnn_kernels.graph.tensors import Graph, Parameter, Tensor

from ..._ranks import Ranks
from .. import protocol
from ..loop import Loop
from ..protocol import Dataset, Plan, Report, Scaling, delivered, require_host, shuffle_key
from . import randomness
from .expressions import evaluate
from .functions import LOSSES, Array, descent
from .operations import Pass, forward

INFERENCE_ROWS = 4096


class Backend(protocol.Backend):
    def open(self, data: Dataset, beside: Any = None) -> "Session":
        return Session(self, data)

    def loop(self, ranks: Ranks) -> Loop:
        return Loop(self)

    @np.errstate(all="ignore")
    def apply(self, gradient: Array, rule: Rule, rates: Array, state: Any) -> None:
        views = self.architecture.layout.views(gradient)
        gradients = {parameter: views[parameter.name] for parameter in learned(self.architecture.training)}
        self.update(gradients, rule, float(rates[0]), state.counters.steps, state)

    def update(self, gradients: dict[Parameter, Array], rule: Rule, rate: float, step: int, state: Any) -> None:
        arrays, *moments = map(self.architecture.layout.views, (self.parameters, *state.moments))
        gradients = {parameter: gradient for parameter, gradient in gradients.items() if parameter.rate}
        norm = sum(float(np.square(gradient, dtype=np.float64).sum()) for gradient in gradients.values()) ** 0.5
        for parameter, gradient in gradients.items():
            clipped = gradient * (rule.clip_norm / norm) if 0 < rule.clip_norm < norm else gradient
            array, own_rate = arrays[parameter.name], parameter.rate * rate
            array *= 1 - own_rate * rule.weight_decay * parameter.decays
            array -= descent(rule, own_rate, step + 1, clipped, [moment[parameter.name] for moment in moments])


class Session:
    def __init__(self, backend: Backend, data: Dataset) -> None:
        require_host(data)
        self._backend, self._architecture, self._data, self.rows = backend, backend.architecture, data, data.rows
        self._arrays = backend.architecture.layout.views(backend.parameters)
        self._features: Any = csr_array(data.features[:3], data.features.shape) if data.form.sparse else data.features
        self._entries = data.row_numbers if (entries := data.entries()) is None else entries

    @np.errstate(all="ignore")
    def train(self, plan: Plan, state: Any, threads: int | None, report: Report) -> tuple[float, bool]:
        order, counters, total = self._entries, state.counters, 0.0
        if plan.shuffle is not False:
            order = order[
                randomness.permutation(len(order), shuffle_key(counters)) if plan.shuffle is True else plan.shuffle[0]
            ]
        for batch, rows in enumerate(np.split(order, np.arange(1, plan.batches) * plan.batch_rows)):
            step = counters.steps + batch
            loss, gradients = self.loss_and_gradients(rows, plan.objective, (counters.noise_key, step), plan.rule.ridge)
            self._backend.update(gradients, plan.rule, float(plan.rates[batch % len(plan.rates)]), step, state)
            total += loss * len(rows)
            report((batch + 1) / plan.batches)
        return total / len(order), self._backend.is_finite(state)

    def loss_and_gradients(
        self, rows: Array, objective: Objective, draw: tuple[int, int], ridge: float = 0
    ) -> tuple[float, dict[Parameter, Array]]:
        graph = self._architecture.training
        scored = graph.logits if objective.from_logits else graph.output
        values, backward = self._forward(graph, rows, draw)
        loss, delta = self._loss(rows, values[scored], objective)
        slopes = backward(scored, delta)
        gradients = {parameter: slopes[parameter] for parameter in graph.parameters if parameter in slopes}
        for parameter in gradients:
            if parameter.decays and (parameter.l1 or parameter.l2 or ridge):
                weights, l2 = self._arrays[parameter.name], parameter.l2 + ridge / len(rows)
                loss += float(parameter.l1 * abs(weights).sum() + l2 * (weights**2).sum())
                gradients[parameter] = gradients[parameter] + parameter.l1 * np.sign(weights) + 2 * l2 * weights
        return loss, gradients

    @np.errstate(all="ignore")
    def calibrate(self, threads: int | None) -> None:
        assert self._architecture.calibration is not None
        self._forward(self._architecture.calibration, self._entries)

    @np.errstate(all="ignore")
    def infer(self, output: Tensor | None, objective: Objective | None, threads: int | None) -> tuple[Array, float]:
        graph, total = self._architecture.inference, 0.0
        outputs = np.empty((self.rows, output.width if output else 0), graph.dtype)
        for start in range(0, self.rows, INFERENCE_ROWS):
            rows = self._entries[start : start + INFERENCE_ROWS]
            values, _ = self._forward(graph, rows)
            if objective:
                scored = graph.logits if objective.from_logits else graph.output
                total += self._loss(rows, values[scored], objective)[0] * len(rows)
            if output:
                outputs[start : start + len(rows)] = values[output]
        return delivered(outputs, total / self.rows, self._data.target_scaling)

    @np.errstate(all="ignore")
    def differentiate(self, threads: int | None) -> Array:
        graph = self._architecture.inference
        values, backward = self._forward(graph, self._entries)
        one_hots = (
            np.broadcast_to(row, values[graph.output].shape) for row in np.eye(graph.output.width, dtype=graph.dtype)
        )
        return np.stack([backward(graph.output, one_hot)[graph.features] for one_hot in one_hots], 1)

    def _forward(
        self, graph: Graph, entries: Array, draw: tuple[int, int] | None = None
    ) -> tuple[dict[Any, Array], Callable[[Tensor, Array], dict[Any, Array]]]:
        """Every tensor's value; and a function from the gradient by one of them to that by all before it."""
        features = self._scaled(self._features[np.maximum(entries, ~entries)], self._data.feature_scaling)
        values: dict[Any, Any] = {parameter: self._arrays[parameter.name] for parameter in graph.parameters}
        this_pass, ways_back = Pass(features, values, draw), {}
        for result, operation in graph.operations.items():
            values[result], ways_back[result] = forward(operation, this_pass)

        def backward(last: Tensor, delta: Array) -> dict[Any, Array]:
            slopes: dict[Any, Array] = {last: delta}
            for result, way_back in reversed(ways_back.items()):
                for operand, slope in way_back(slopes[result]) if result in slopes else ():
                    slopes[operand] = slopes[operand] + slope if operand in slopes else slope
            return slopes

        return values, backward

    def _loss(self, entries: Array, x: Array, objective: Objective) -> tuple[float, Array]:
        data, rows = self._data, np.maximum(entries, ~entries)
        targets = data.targets[rows, None] == np.arange(x.shape[1]) if data.form.labels else data.targets[rows]
        formula = objective.formula
        function = LOSSES[formula] if isinstance(formula, str) else functools.partial(evaluate, formula.expression)
        losses, slopes = function(x, self._scaled(targets, data.target_scaling), *objective.settings)
        weights = 1 if data.weights is None else (data.weights[rows] * (entries >= 0)).astype(x.dtype)[:, None]
        weights = weights * objective.output_weight / len(rows)
        return objective.reported * float((weights * losses).sum()), (weights * slopes).astype(x.dtype, copy=False)

    def _scaled(self, values: Array, scaling: Scaling | None) -> Array:
        scaled = (values - scaling.offset) * scaling.factor if scaling else values
        return scaled.astype(self._architecture.dtype, copy=False)
