"""The formulas, for one thread's numbers. Each returns values of the type of its first argument."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numba import types

from ..formulas import activations, configured, elementary, hashing, losses, normalization, operand_names, updates
from ..staging import Variable, cases
from .primitives import SIMULATED, primitive


def _formula(results: int = 1) -> Callable[[Callable[..., Any]], Any]:
    return primitive(lambda first, *rest: first if results == 1 else types.UniTuple(first, results))


def _chosen(code: Any, options: Iterable[Any], apply: Callable[[Any], tuple[Any, ...]], like: tuple[Any, ...]) -> Any:
    """apply(options[code]). Results that it does not give stay as they are in `like`."""
    if SIMULATED:
        given = apply(list(options)[code])
        return (*given, *like[len(given) :])
    results = [Variable(value) for value in like]
    for option in cases(code, options):
        for result, value in zip(results, apply(option), strict=False):
            result.value = value
    return tuple(result.value for result in results)


def _bits(number: Any) -> Any:
    return (np.int64(number) if SIMULATED else number).astype(np.uint32)


@_formula(2)
def activation(z: Any, op: Any, key: Any, step: Any, row: Any, unit: Any) -> Any:
    def apply(formula: Any) -> Any:
        if "noise" not in operand_names(formula):
            return configured(formula, op.settings)(z)
        bits = _bits(key)
        for coordinate in (step, op.stream, row, unit):
            bits = hashing.derive(bits, _bits(coordinate))
        return configured(formula, op.settings)(z, hashing.uniform(bits, z.dtype))

    return _chosen(op.formula, activations.ACTIVATIONS.values(), apply, (z, z))


@_formula(2)
def elementwise_loss(output: Any, target: Any, op: Any) -> Any:
    formulas = losses.ELEMENTWISE_LOSSES.values()
    return _chosen(op.formula, formulas, lambda loss: configured(loss, op.settings)(output, target), (output, output))


@_formula(3)
def update_rule(rate: Any, gradient: Any, first: Any, second: Any, code: Any, settings: Any) -> Any:
    """The weight's change, and both moments, of which a rule may use fewer."""

    def apply(rule: Any) -> Any:
        return configured(rule, settings)(rate, gradient, *(first, second)[: updates.moment_count(rule)])

    return _chosen(code, updates.RULES.values(), apply, (rate, first, second))


@primitive(types.int64)
def shuffled(cell: Any, key: Any, height: Any, width_bits: Any) -> Any:
    grid = map(_bits, (key, height, width_bits))
    high, low = hashing.shuffled(_bits(cell >> width_bits), _bits(cell & ((1 << width_bits) - 1)), *grid)
    return (high.astype(np.int64) << width_bits) | low.astype(np.int64)


relu = _formula(2)(activations.relu)
exp_of_negative = _formula()(elementary.exp_of_negative)
log = _formula()(elementary.log)
cross_entropy = _formula(2)(losses.cross_entropy)
debiasing = _formula()(updates.debiasing)
penalty = _formula(2)(updates.penalty)
inverse_deviation = _formula()(normalization.inverse_deviation)
standardized = _formula()(normalization.standardized)
merged = _formula(2)(normalization.merged)
input_slope = _formula()(normalization.input_slope)
tracked = _formula(2)(normalization.tracked)
