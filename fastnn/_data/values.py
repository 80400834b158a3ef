"""What one value of a raw table is, whichever library or reader it came through."""

import datetime
import math
import re
from collections.abc import Sized
from enum import StrEnum
from numbers import Integral
from typing import Any

import numpy as np

ISO_8601 = re.compile(r"(\d{4}-\d\d-\d\d)([T ]\d\d.*)?|\d\d:\d\d(:\d\d(\.\d+)?)?", re.ASCII)
EPOCH = datetime.datetime(1970, 1, 1)
DAY_SECONDS = 86_400


class Kind(StrEnum):
    NUMBER = "number"
    DATE = "date"  # in seconds from 1970, in UTC if it has a zone
    TIME = "time of day"  # in seconds from midnight
    DURATION = "duration"  # in seconds
    TEXT = "text"


def is_nested(kind: type) -> bool:
    return issubclass(kind, Sized) and not issubclass(kind, str | bytes)


def measured(value: Any) -> tuple[Kind | None, float]:
    """Its kind, which is None for a gap, and its number, which is NaN for a gap or text."""
    if isinstance(value, str):
        return (Kind.TEXT, math.nan) if value and not ISO_8601.fullmatch(value) else _parsed(value)
    if is_nested(type(value)):
        raise TypeError(f"holds a nested value, {value!r:.40}; give each of its parts a column")
    if value is None or ((same := value == value) is not True and same is not np.True_):  # NaN, NaT or pandas' NA
        return None, math.nan
    if hasattr(value, "to_timestamp"):  # pandas' periods
        return measured(value.to_timestamp())
    if isinstance(value, np.datetime64 | np.timedelta64):
        seconds, kind = in_seconds(np.array([value]))
        return kind, seconds.item()
    if isinstance(value, datetime.datetime):
        return Kind.DATE, (value - EPOCH.replace(tzinfo=value.tzinfo and datetime.UTC)).total_seconds()
    if isinstance(value, datetime.date):
        return Kind.DATE, (value - EPOCH.date()).total_seconds()
    if isinstance(value, datetime.time):
        return Kind.TIME, (datetime.datetime.combine(EPOCH, value, None) - EPOCH).total_seconds()
    if isinstance(value, datetime.timedelta):
        return Kind.DURATION, value.total_seconds()
    if isinstance(value, complex | np.complexfloating):
        raise TypeError("holds complex numbers; give their real and imaginary parts a column each")
    if hasattr(value, "__float__") and not isinstance(value, bytes):
        try:
            return Kind.NUMBER, float(value)
        except OverflowError:
            return Kind.NUMBER, math.inf if value > 0 else -math.inf
    return Kind.TEXT, math.nan


def _parsed(text: str) -> tuple[Kind | None, float]:
    """CSV readers differ: some parse dates and some leave them, and some give empty text for a gap."""
    try:
        return measured(
            (datetime.time if text[2:3] == ":" else datetime.datetime).fromisoformat(text) if text else None
        )
    except ValueError:
        return Kind.TEXT, math.nan


def as_level(value: Any) -> str:
    """The text by which a level is stored and matched. A gap is empty text, and 7.0 is "7"."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    kind, number = measured(value)
    if kind != Kind.NUMBER or isinstance(value, bool | np.bool_):
        return str(value) if kind else ""
    return str(int(value)) if isinstance(value, Integral) or number.is_integer() else repr(number)


def in_seconds(times: np.ndarray) -> tuple[np.ndarray, Kind]:
    """NumPy's dates or durations, to the microsecond as Python's are."""
    ticks = times.astype(f"{times.dtype.kind}8[us]", copy=False)
    kind = Kind.DATE if times.dtype.kind == "M" else Kind.DURATION
    return np.where(np.isnat(ticks), np.nan, ticks.view(np.int64) / 1e6), kind


# The parts of a date, from its seconds. They take anything that has arithmetic and `np.floor`, so ONNX shares them.


def _remainder(x: Any, period: int) -> Any:
    return x - np.floor(x / period) * period


def month(seconds: Any) -> Any:
    """From 0. Counted from a March, leap days end their years, and any five months have 153 days."""
    day = _remainder(np.floor(seconds / DAY_SECONDS) + 719_468, 146_097)  # of a cycle of 400 years
    year = np.floor((day - np.floor(day / 1460) + np.floor(day / 36_524) - np.floor(day / 146_096)) / 365)
    day = day - (year * 365 + np.floor(year / 4) - np.floor(year / 100))
    return _remainder(np.floor((day * 5 + 2) / 153) + 2, 12)


def weekday(seconds: Any) -> Any:
    return _remainder(np.floor(seconds / DAY_SECONDS) + 3, 7)


def hour(seconds: Any) -> Any:
    return _remainder(np.floor(seconds / 3600), 24)


PARTS = {"value": lambda value: value, "month": month, "weekday": weekday, "hour": hour}
