"""Each activation, loss and update rule, written once for every device.

A formula is an undecorated function of NumPy operations, with no branch on its values. Given
NumPy arrays or scalars it computes; given staged values (`fastnn_kernels.staging`) it emits the
same arithmetic as machine code, a SIMD vector or a CUDA thread at a time. Python constants take
the type of the value beside them, so float32 is never promoted.

Positional parameters vary by element. Keyword-only parameters are settings, fixed for a layer.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Real: TypeAlias = Any  # float32 or float64: an array, a NumPy scalar or a staged value
Bits: TypeAlias = Any  # likewise, of uint32
Formula: TypeAlias = Callable[..., Any]


@functools.cache
def _parameters(formula: Formula, keyword_only: bool) -> tuple[str, ...]:
    parameters = inspect.signature(formula).parameters.values()
    return tuple(p.name for p in parameters if (p.kind is p.KEYWORD_ONLY) == keyword_only)


def operand_names(formula: Formula) -> tuple[str, ...]:
    return _parameters(formula, False)


def setting_names(formula: Formula) -> tuple[str, ...]:
    return _parameters(formula, True)


def configured(formula: Formula, settings: Sequence[Real]) -> Formula:
    """The formula with its settings taken, in order, from the start of `settings`."""
    return functools.partial(formula, **dict(zip(setting_names(formula), settings, strict=False)))


def by_name(*formulas: Formula) -> dict[str, Formula]:
    """A table of formulas. A formula's position in it is its code in a program."""
    return {formula.__name__: formula for formula in formulas}


def without_settings(table: dict[str, Formula]) -> list[str]:
    """The formulas that a name alone can choose."""
    return [name for name, formula in table.items() if not setting_names(formula)]
