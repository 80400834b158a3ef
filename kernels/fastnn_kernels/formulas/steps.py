"""The steps of users' expressions. Each gives its value, and its slope by each operand, or None where that is zero."""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import Real, activations, elementary

Result = tuple[Real, tuple[Any, ...]]


def is_true(x: Real) -> Any:
    return ~(x == 0)  # so that NaN is, as in NumPy


def _truth(condition: Any, like: Real) -> Real:
    return np.where(condition, np.ones_like(like), 0)


def _sign(x: Real) -> Real:
    return np.where(x > 0, 1, np.where(x < 0, -1, x))


def _chosen(first: Any, x: Real, y: Real) -> Result:
    """x where `first` holds or it is NaN, and else y. A tie shares the slope."""
    first = first | ~(x == x)
    share = np.where(x == y, 0.5, _truth(first, x))
    return np.where(first, x, y), (share, 1 - share)


def _is_whole(x: Real) -> Any:
    size, coarse = np.abs(x), 1 / float(np.finfo(x.dtype).eps)  # from which on no number has a fraction
    return (size >= coarse) | (size + coarse - coarse == size)


def _power(base: Real, exponent: Real) -> Result:
    def raised(power: Real) -> Real:
        sign = np.where(_is_whole(power * 0.5), 1, np.where(_is_whole(power), -np.ones_like(power), np.nan))
        return np.where(power == 0, 1, elementary.exp(power * logarithm) * np.where(base < 0, sign, 1))

    logarithm = elementary.log(np.abs(base))
    value = raised(exponent)
    by_base = np.where(exponent == 0, 0, exponent * raised(exponent - 1))
    return value, (by_base, np.where(value == 0, 0, np.where(base < 0, np.nan, value * logarithm)))


def _logaddexp(x: Real, y: Real) -> Result:
    gap = np.where(x == y, 0, x - y)  # two infinities have none
    value = np.where(gap > 0, x, y) + elementary.log1p(elementary.exp_of_negative(-np.abs(gap)))
    return value, (activations.sigmoid(gap)[0], activations.sigmoid(-gap)[0])


def _expm1(x: Real) -> Result:
    power = elementary.exp(x)
    return np.where(x > 40, power, elementary.expm1(np.where(x > 40, 40, x))), (power,)


def _log1p(x: Real) -> Result:
    return np.where((x > -1) & (x < 1e15), elementary.log1p(x), elementary.log(x + 1)), (1 / (x + 1),)


def _with_slope(formula: Callable[[Real], tuple[Real, Real]]) -> Callable[[Real], Result]:
    return lambda x: ((pair := formula(x))[0], (pair[1],))


STEPS: dict[str, Callable[..., Result]] = {
    "negative": lambda x: (-x, (-1,)),
    "absolute": lambda x: (np.abs(x), (_sign(x),)),
    "sign": lambda x: (_sign(x), (None,)),
    "sqrt": lambda x: (root := np.sqrt(x), (0.5 / root,)),
    "exp": _with_slope(activations.exp),
    "expm1": _expm1,
    "log": lambda x: (elementary.log(x), (1 / x,)),
    "log1p": _log1p,
    "tanh": _with_slope(activations.tanh),
    "sin": lambda x: (elementary.sin(x), (elementary.cos(x),)),
    "cos": lambda x: (elementary.cos(x), (-elementary.sin(x),)),
    "add": lambda x, y: (x + y, (1, 1)),
    "subtract": lambda x, y: (x - y, (1, -1)),
    "multiply": lambda x, y: (x * y, (y, x)),
    "divide": lambda x, y: (ratio := x / y, (1 / y, -ratio / y)),
    "power": _power,
    "minimum": lambda x, y: _chosen(x < y, x, y),
    "maximum": lambda x, y: _chosen(x > y, x, y),
    "logaddexp": _logaddexp,
    "less": lambda x, y: (_truth(x < y, x), (None, None)),
    "less_equal": lambda x, y: (_truth(x <= y, x), (None, None)),
    "equal": lambda x, y: (_truth(x == y, x), (None, None)),
    "where": lambda c, x, y: (np.where(is_true(c), x, y), (None, _truth(is_true(c), x), _truth(c == 0, x))),
}
