"""Checks of scalar arguments. Each returns its argument as a plain Python value."""

import contextlib
import dataclasses
import difflib
import math
from collections.abc import Collection, Iterator, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar, dataclass_transform

import numpy as np

Class = TypeVar("Class", bound=type)

SMALLEST_EPSILON = 1e-30  # float32 must not flush it to zero


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def optional_count(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else count(name, value, least)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, ends: str = "[)") -> float:
    """A finite number between `low` and `high`, whose brackets are `ends`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    value = float(value)
    on_an_open_end = (value == low and ends[0] == "(") or (value == high and ends[1] == ")")
    if not math.isfinite(value) or not low <= value <= high or on_an_open_end:
        raise ValueError(f"{name} must be a finite number in {ends[0]}{low:g}, {high:g}{ends[1]}, not {value}")
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(kind: str, value: Any, names: Collection[str], meanings: Mapping[str, str] | None = None) -> str:
    """`meanings` has the right guess for names that spelling would mislead."""
    if isinstance(value, str) and value in names:
        return value
    spelling = str(value).lower()
    guesses = difflib.get_close_matches((meanings or {}).get(spelling, spelling), names, n=1)
    hint = f" (did you mean {guesses[0]!r}?)" if guesses else ""
    raise ValueError(f"unknown {kind} {value!r}{hint}; choose from {', '.join(map(repr, names))}")


@dataclass_transform(frozen_default=True)
def description(kind: Class) -> Class:
    """Makes a frozen dataclass, which says what to do in place of assigning to it."""

    def refuse(self: Any, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(
            f"{type(self).__name__} cannot be changed. Make another with dataclasses.replace(it, {name}=...), "
            "and give that to the trainer or to a new model"
        )

    frozen: Any = dataclasses.dataclass(frozen=True)(kind)
    frozen.__setattr__ = refuse
    return frozen


def settle(frozen: Any, **fields: Any) -> None:
    """Stores checked fields in a frozen dataclass."""
    vars(frozen).update(fields)


@contextlib.contextmanager
def needing_extra(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f'run pip install ".[{extra}]" in a clone of fastnn'
        raise ModuleNotFoundError(f"{feature} needs {error.name}: {advice}", name=error.name) from error


def real_dtype(name: str, dtype: Any) -> np.dtype:
    if dtype is None or dtype not in ("float32", "float64", np.float32, np.float64, float):
        raise ValueError(f'{name} must be "float32" or "float64", not {dtype!r}')
    return np.dtype(dtype)
