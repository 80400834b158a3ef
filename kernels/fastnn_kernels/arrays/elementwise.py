"""Activations, losses and the update on flat arrays. Each function here makes the kernel for one formula."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import types

from ..cpu.compilation import inner
from ..cpu.matrix import Matrix, Ragged, address_of, first_element, whole_then_ragged
from ..cpu.softmax import exponentiated
from ..expressions.activations import BUILT_IN, built_in
from ..expressions.evaluation import Elementwise
from ..formulas import Formula, configured, elementary, losses, operand_names, setting_names, updates
from ..formulas.activations import ACTIVATIONS
from ..staging import Pointer, Value, Variable, kernel, span, stack_array
from .product import overlap

# Each name's settings.
ACTIVATION_NAMES = {
    name: setting_names(formula) for name, formula in ACTIVATIONS.items() if "noise" not in operand_names(formula)
} | dict.fromkeys(BUILT_IN, ())
LOSS_NAMES = {name: setting_names(formula) for name, formula in losses.ELEMENTWISE_LOSSES.items()} | {
    "cross_entropy": ()
}


def _named(name: str, *functions: Any) -> None:
    """The disk cache and the linker both go by name."""
    for function in functions:
        function.__name__ = function.__qualname__ = f"{function.__name__}_{name}"


def _vectors(count: Value, *arrays: Pointer) -> Iterator[tuple[Any, list[Any]]]:
    """Loops over each vector's place, with the arrays as one row each. Only the last vector is masked."""
    return whole_then_ragged(count, *(Matrix(array, 0) for array in arrays))


@inner
def _is_in_the_way(source: np.ndarray, target: np.ndarray) -> bool:
    """An array may be written over itself, but not over itself moved along."""
    return overlap(source, target) and address_of(first_element(source)) != address_of(first_element(target))


@functools.cache
def activation(name: str) -> Callable[..., bool]:
    formula: Formula = Elementwise(built_in(name)) if name in BUILT_IN else ACTIVATIONS[name]

    def staged(count: Value, z: Pointer, setting: Value, value: Pointer, slope: Pointer) -> None:
        function = configured(formula, [setting.astype(z.dtype)]) if ACTIVATION_NAMES[name] else formula
        for place, (source, *targets) in _vectors(count, z, value, slope):
            for target, result in zip(targets, function(source.load(0, place)), strict=True):
                target.store(0, place, result)

    def activate(z: Any, setting: float, value: Any, slope: Any) -> bool:
        if _is_in_the_way(z, value) or _is_in_the_way(z, slope) or overlap(value, slope):
            return False
        body(len(z), z, setting, value, slope)
        return True

    _named(name, staged, activate)
    body = kernel(shared=True)(staged)
    return activate


def _elementwise_loss(formula: Formula, count: Value, arrays: tuple[Pointer, ...], per_row: Any) -> Any:
    total = Variable(Matrix(arrays[0], 0).splat(0).astype(np.float64))
    for place, (outputs, targets, gradient) in _vectors(count, *arrays):
        loss, slope = formula(outputs.load(0, place), targets.load(0, place))
        loss = np.where(outputs.real(place, count), loss, 0) if isinstance(outputs, Ragged) else loss
        total.value += loss.astype(np.float64)
        gradient.store(0, place, slope * per_row)
    return total.value.reduce()


def _cross_entropy(rows: Value, columns: Value, arrays: tuple[Pointer, ...], per_row: Any) -> Any:
    logits, targets, gradient = (Ragged(array, columns, columns) for array in arrays)
    total, log_totals = Variable(logits.splat(0).astype(np.float64)), stack_array(logits.lanes, logits.dtype)
    for group in exponentiated(rows, columns, logits, gradient):
        log_totals[0] = elementary.log(group.totals.load(0, logits.lanes))
        for member in span(group.rows):
            row, inverse = group.first + member, 1 / group.totals[member]
            for column in logits.vectors(columns):
                logarithm = logits.load(row, column) - group.tops[member] - log_totals[member]
                loss, slope = losses.cross_entropy(
                    logarithm, gradient.load(row, column) * inverse, targets.load(row, column)
                )
                total.value += loss.astype(np.float64)
                gradient.store(row, column, slope * per_row)
    return total.value.reduce()


@functools.cache
def loss(name: str) -> Callable[..., float | None]:
    by_rows = name == "cross_entropy"

    def staged(count: Value, columns: Value, arrays: tuple[Pointer, ...], setting: Value, per_row: Value) -> Any:
        setting, per_row = setting.astype(arrays[0].dtype), per_row.astype(arrays[0].dtype)
        if by_rows:
            return _cross_entropy(count // columns, columns, arrays, per_row)
        return _elementwise_loss(configured(losses.ELEMENTWISE_LOSSES[name], [setting]), count, arrays, per_row)

    def score(outputs: Any, targets: Any, columns: int, setting: float, per_row: float, gradient: Any) -> float | None:
        """These rows' share of the mean loss; or None, with nothing done."""
        if overlap(outputs, gradient) or overlap(targets, gradient):
            return None
        arrays = first_element(outputs), first_element(targets), first_element(gradient)
        return body(len(outputs), columns, arrays, setting, per_row) * per_row

    _named(name, staged, score)
    body = kernel(types.float64, shared=True)(staged)
    return score


@kernel(shared=True)
def _descend(count: Value, weights: Pointer, gradient: Pointer, rate: Value) -> None:
    for place, (own, slopes) in _vectors(count, weights, gradient):
        (change,) = updates.sgd(rate.astype(weights.dtype), slopes.load(0, place))
        own.store(0, place, own.load(0, place) + change)


def descend(weights: Any, gradient: Any, rate: float) -> bool:
    if _is_in_the_way(gradient, weights):
        return False
    _descend(len(weights), weights, gradient, rate)
    return True
