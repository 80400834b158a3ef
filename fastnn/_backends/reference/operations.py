"""Each operation's value, and its way back: from the loss's derivative by that value, to those by its operands."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from fastnn_kernels.graph import operations as ops
from fastnn_kernels.graph.tensors import Features, Operation

from . import randomness
from .expressions import evaluate
from .functions import ACTIVATIONS, Array

Result = tuple[Any, Callable[[Array], list[tuple[Any, Array]]]]


class Pass(NamedTuple):
    features: Any
    values: dict[Any, Any]  # of the parameters, and of the tensors so far
    draw: tuple[int, int] | None  # in training: the noise's key, and the step


@functools.singledispatch
def forward(operation: Operation, of: Pass) -> Result:
    raise NotImplementedError(f"the reference has no {type(operation).__name__}")


@forward.register
def _features(op: Features, of: Pass) -> Result:
    return of.features, lambda d: []


@forward.register
def _linear(op: ops.Linear, of: Pass) -> Result:
    x, weights = of.values[op.x], of.values[op.weights]
    value = x @ weights + of.values.get(op.bias, 0)
    return value, lambda d: [(op.x, d @ weights.T), (op.weights, x.T @ d), *[(op.bias, d.sum(0))] * bool(op.bias)]


@forward.register
def _encoded_linear(op: ops.EncodedLinear, of: Pass) -> Result:
    encoding, weights, blocks = op.encoding, of.values[op.weights], []
    for cell, size in enumerate(np.diff(encoding.starts)):
        past = of.values[op.x][:, cell, None] - np.arange(size)
        blocks.append(past.clip(0, 1) if cell < encoding.ramps else past == 1)
    x = ((np.hstack(blocks) - encoding.centre) * encoding.factor).astype(weights.dtype)
    value = x @ weights + of.values.get(op.bias, 0)
    return value, lambda d: [(op.weights, x.T @ d), *[(op.bias, d.sum(0))] * bool(op.bias)]


@forward.register
def _activate(op: ops.Activate, of: Pass) -> Result:
    x, noise = of.values[op.x], None
    if of.draw and op.formula in ("dropout", "randomized_relu"):
        noise = randomness.noise(*of.draw, op.stream, x.shape).astype(x.dtype)
    if isinstance(op.formula, str):
        value, slope = ACTIVATIONS[op.formula](x, noise, *op.settings)
    else:
        value, slope = evaluate(op.formula.expression, x)
    slope = 0 if op.formula == "threshold" and not of.draw else slope
    return value.astype(x.dtype, copy=False), lambda d: [(op.x, (d * slope).astype(x.dtype, copy=False))]


@forward.register
def _softmax(op: ops.Softmax, of: Pass) -> Result:
    p = softmax(of.values[op.x], axis=1)
    return p, lambda d: [(op.x, p * (d - (d * p).sum(1, keepdims=True)))]


@forward.register
def _add(op: ops.Add, of: Pass) -> Result:
    return of.values[op.x] + of.values[op.addend], lambda d: [(op.x, d), (op.addend, d)]


@forward.register
def _rescale(op: ops.Rescale, of: Pass) -> Result:
    x, gain = of.values[op.x], of.values[op.gain]
    value = x * gain + of.values.get(op.shift, 0)
    return value, lambda d: [(op.x, d * gain), (op.gain, (d * x).sum(0)), *[(op.shift, d.sum(0))] * bool(op.shift)]


def _through_moments(d: Array, standard: Array, axis: int) -> Array:
    return d - d.mean(axis, keepdims=True) - standard * (d * standard).mean(axis, keepdims=True)


@forward.register
def _standardize_rows(op: ops.StandardizeRows, of: Pass) -> Result:
    x = of.values[op.x]
    deviation = np.sqrt(x.var(1, keepdims=True) + op.epsilon)
    standard = (x - x.mean(1, keepdims=True)) / deviation
    return standard, lambda d: [(op.x, _through_moments(d, standard, 1) / deviation)]


@forward.register
def _moments(op: ops.Moments, of: Pass) -> Result:
    return (of.values[op.x].mean(0), of.values[op.x].var(0)), lambda d: []


@forward.register
def _track(op: ops.Track, of: Pass) -> Result:
    mass = of.values[op.mass]
    kept = (1 - op.blend) * mass
    mass[...] = kept + op.blend
    for running, observed in zip((of.values[op.mean], of.values[op.variance]), of.values[op.moments], strict=True):
        running[...] = (kept * running + op.blend * observed) / mass
    return None, lambda d: []


@forward.register
def _normalize(op: ops.Normalize, of: Pass) -> Result:
    mean, variance = of.values[op.moments] if op.moments else (of.values[op.mean], of.values[op.variance])
    gain, deviation = of.values[op.gain], np.sqrt(variance + op.epsilon)
    standard = (of.values[op.x] - mean) / deviation

    def backward(d: Array) -> list[tuple[Any, Array]]:
        by_input = gain / deviation * (_through_moments(d, standard, 0) if op.moments else d)
        return [(op.x, by_input), (op.gain, (d * standard).sum(0)), (op.shift, d.sum(0))]

    return gain * standard + of.values[op.shift], backward
