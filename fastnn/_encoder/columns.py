"""What `Encode` learns of one column: its kind, and its bins or its levels."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from fastnn_kernels.cpu import binning

from .._data.raw import Coded, Numbers, RawTable
from .._data.values import PARTS, Kind, as_level, measured

LEAST_LEVEL_ROWS = 5  # which keeps identifiers out of the model and its file
MOST_LEVELS = 1 << 14
SAMPLE_ROWS = 1 << 13  # that the knots are taken from
TRUTHS = {"true": "1", "false": "0"}
MOST_MARKS = 3  # such as "?" and "NA", among the values of a column that is otherwise numbers
RAMP_GAIN, RAMP_POWER = 1.1, -0.18  # the inputs of a ramp of k bins are scaled by gain × k ** power


class Ramp(NamedTuple):
    """A part of a column, in bins between `knots`. One without knots marks the gaps."""

    part: str
    knots: np.ndarray
    gap: float  # a gap's position


class Column(NamedTuple):
    """One with neither ramps nor levels is ignored."""

    name: str
    kind: Kind | None  # None if it held only gaps
    ramps: tuple[Ramp, ...] = ()
    levels: tuple[str, ...] = ()

    @property
    def treatment(self) -> str:
        if self.levels:
            return f"{len(self.levels):,} level{'s' * (len(self.levels) > 1)}"
        parts = [
            "gaps" if not len(knots) else part if part != "value" else f"{len(knots) - 1} bin{'s' * (len(knots) > 2)}"
            for part, knots, _ in self.ramps
        ]
        reasons = {None: "empty", Kind.TEXT: f"constant, or no level has {LEAST_LEVEL_ROWS} rows"}
        return ", ".join(parts) or f"ignored: {reasons.get(self.kind, 'constant')}"


def changed_kind(now: Kind, before: Kind | None, example: str = "") -> TypeError:
    return TypeError(f"is of the kind '{now}'{example}, but was of the kind '{before}' in training")


def value_reader(column: Column) -> Callable[[Any], float]:
    """From one value to its number, or to its level's. An unseen level's is 0."""

    def number(value: Any) -> float:
        if type(value) is float and column.kind is Kind.NUMBER:
            return value
        kind, result = measured(value)
        if kind and kind is not column.kind:
            raise changed_kind(kind, column.kind, f", as {value!r:.40} is")
        return result

    levels: dict[Any, int] = {text: position for position, text in enumerate(column.levels, 1)}
    for text in column.levels:  # a reader that meets no letter among "007" and "A12" gives 7
        with contextlib.suppress(ValueError):
            levels.setdefault(float(TRUTHS.get(text.lower(), text)), levels[text])

    def level(value: Any) -> int:
        return levels.get(value, 0) if type(value) is str else levels.get(as_level(value)) or levels.get(value, 0)

    return level if column.levels else number


Scalings = list[tuple[Any, Any]]  # each cell's centres and factors


def fitted_column(table: RawTable, rows: np.ndarray, bins: int, index: int) -> tuple[Column, Scalings, Scalings]:
    name = table.names[index] if table.names else str(index)
    with table.naming(index):
        column = table.column(index)
        if isinstance(column, Coded):
            counts = np.bincount(column.codes[rows], minlength=len(column.values))
            present = np.flatnonzero(counts).tolist()
            if (numbers := _as_numbers(column, present)) is None:
                levels, shares = _common_levels([column.values[code] for code in present], counts[present], len(rows))
                if shares.sum() < 0.5 and not column.is_categorical:
                    _refuse_marked_gaps(column.values[code] for code in present)
                return Column(name, Kind.TEXT, (), levels), [], [(shares, np.ones(len(levels)))] * bool(levels)
            column = numbers
    with np.errstate(over="ignore"):
        values = np.require(column.values, np.float64, ["C", "A"]).view()
    values.flags.writeable = False  # so that one compilation serves every column
    ramps, scalings, gaps = [], Scalings(), 0
    for part in PARTS if column.kind == Kind.DATE else ["value"]:
        sample = np.empty(min(len(rows), SAMPLE_ROWS) + 2)
        held, gaps = binning.survey(PARTS[part](values), rows, sample)
        (sample := sample[:held]).sort()
        knots, centre = np.empty(bins + 1), np.empty(bins)
        if (count := held and binning.quantile_knots(sample, knots, centre)) > 1:
            gap = binning.position(sample[held // 2], knots, 0, count, 0.0)
            centre = centre[: count - 1]
            centre += gaps / len(rows) * ((gap - np.arange(count - 1)).clip(0, 1) - centre) if gaps else 0
            ramps.append(Ramp(part, knots[:count], float(gap)))
            scalings.append((centre, np.full(count - 1, RAMP_GAIN * (count - 1) ** RAMP_POWER)))
    if 0 < gaps < len(rows):
        ramps.append(Ramp("value", np.empty(0), 1.0))
        scalings.append(([gaps / len(rows)], [RAMP_GAIN]))
    return Column(name, column.kind if gaps < len(rows) else None, tuple(ramps)), scalings, []


def _as_numbers(column: Coded, present: list[int]) -> Numbers | None:
    """None if the values that are `present` are text, or are not all of one kind."""
    kinds, numbers = set[Kind](), np.full(len(column.values), np.nan)
    for code in present:
        kind, numbers[code] = measured(column.values[code])
        kinds.update([kind] if kind else ())
        if len(kinds) > 1 or kind == Kind.TEXT or (kind == Kind.NUMBER and column.is_categorical):
            return None
    return Numbers(numbers[column.codes], *kinds)


def _refuse_marked_gaps(values: Iterable[Any]) -> None:
    """For text that would be lost as too rare, though only a few marks keep it from being numbers or dates."""
    marks, others = list[Any](), 0
    for value in values:
        try:
            if measured(value)[0] == Kind.TEXT:
                float(value)
            others += 1
        except (ValueError, TypeError):
            if len(marks := [*marks, value]) > MOST_MARKS:
                return
    if marks and others > 4 * MOST_MARKS:
        advice = "mark those as gaps, as read_csv's na_values does, or make the column a category"
        raise TypeError(f"holds numbers or dates, but for {', '.join(f'{mark!r:.20}' for mark in marks)}; {advice}")


def _common_levels(values: list[Any], counts: np.ndarray, rows: int) -> tuple[tuple[str, ...], np.ndarray]:
    """In the order of their text, which no library's codes affect; and each one's share of the rows."""
    totals = Counter[str]()
    if set(map(type, values)) <= {str}:  # all different, so the rare need no second look
        kept = np.flatnonzero(counts >= LEAST_LEVEL_ROWS)
        values, counts = [values[i] for i in kept], counts[kept]
    for value, count in zip(values, counts.tolist(), strict=True):
        totals[as_level(value)] += count
    common = sorted((-count, text) for text, count in totals.items() if LEAST_LEVEL_ROWS <= count < rows)
    levels = sorted(text for _, text in common[:MOST_LEVELS])
    return tuple(levels), np.array([totals[text] / rows for text in levels])
