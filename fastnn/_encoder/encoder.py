"""From raw rows to the positions that the first layer reads."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastnn_kernels.cpu import binning
from fastnn_kernels.cpu.threads import mapped
from fastnn_kernels.graph.encoding import MOST_INPUTS, Encoding

from .._data.raw import Coded, Numbers, RawTable
from .._data.values import PARTS, Kind
from .columns import MOST_LEVELS, Column, Ramp, changed_kind, fitted_column, value_reader

FEW_ROWS = 8  # that are quicker to read value by value
TEAM_CELLS = 1 << 17  # the least table that pays for threads
GROUP_CELLS, BLOCK_ROWS = 16, 1 << 14  # encoded at a time: a cache line of each row


class Encoder:
    """The cells of a row are every column's ramps, and then the level of each column of text."""

    def __init__(self, columns: Sequence[Column], named: bool, centre: np.ndarray, factor: np.ndarray) -> None:
        self.columns, self.named = tuple(columns), named
        self.used = [index for index, column in enumerate(columns) if column.ramps or column.levels]
        self.ramps = [(index, ramp) for index in self.used for ramp in columns[index].ramps]
        self.texts = [index for index in self.used if columns[index].levels]
        sizes = [max(1, len(ramp.knots) - 1) for _, ramp in self.ramps] + [len(columns[i].levels) for i in self.texts]
        # With no column to use, one cell that is always 0 leaves the network to learn a constant.
        self.encoding = Encoding(np.cumsum([0, *(sizes or [1])], dtype=np.int64), len(self.ramps), centre, factor)
        if (inputs := self.encoding.starts[-1]) > MOST_INPUTS:
            raise ValueError(f"Encode makes {inputs:,} inputs of this table, and the limit is {MOST_INPUTS:,}")
        if not centre.shape == factor.shape == (inputs,):
            raise ValueError(f"the encoder has {inputs} inputs, but statistics of shape {centre.shape}")

        self.knots = np.concatenate([[], *(ramp.knots for _, ramp in self.ramps)])
        self.table = np.zeros(len(self.ramps), binning.RAMP)
        self.table["source"], self.table["gap"] = range(len(self.ramps)), [ramp.gap for _, ramp in self.ramps]
        self.table["count"] = counts = np.array([len(ramp.knots) for _, ramp in self.ramps], np.int64)
        self.table["first"] = np.cumsum(counts) - counts
        self._readers = {index: value_reader(columns[index]) for index in self.used}
        self._matched: tuple[Any, dict[int, int]] = ((), {})

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @staticmethod
    def fitted(table: RawTable, rows: np.ndarray, bins: int, threads: int | None) -> "Encoder":
        """On these of the table's rows."""
        fit = functools.partial(fitted_column, table, rows, bins)
        columns, ramps, levels = zip(*mapped(fit, range(table.shape[1]), _team(table, threads)), strict=True)
        scaling = [pair for pairs in (*ramps, *levels) for pair in pairs] or [([0.0], [1.0])]
        return Encoder(columns, table.names is not None, *map(np.concatenate, zip(*scaling, strict=True)))

    def positions(self, table: RawTable, dtype: np.dtype, threads: int | None = None) -> np.ndarray:
        places, rows = self._places(table), table.shape[0]
        positions = np.zeros((rows, self.encoding.cells), dtype)
        if rows <= FEW_ROWS:
            self._fill_few(table, places, positions)
            return positions
        threads = _team(table, threads)
        cells = [*self.ramps, *((index, None) for index in self.texts)]
        for left in range(0, len(cells), GROUP_CELLS):
            group = cells[left : left + GROUP_CELLS]
            needed = list(dict(group))
            read = mapped(lambda index: self._numbers(table, index, places[index]), needed, threads)
            fill = functools.partial(self._fill, positions, left, group, dict(zip(needed, read, strict=True)))
            mapped(fill, range(0, rows, BLOCK_ROWS), threads)
        return positions

    @np.errstate(invalid="ignore")
    def _fill(self, positions: np.ndarray, left: int, group: Any, numbers: Mapping[int, np.ndarray], top: int) -> None:
        block, ramps = slice(top, top + BLOCK_ROWS), self.table[left : left + len(group)].copy()
        sources = np.empty((len(ramps), len(positions[block])))
        for cell, (index, ramp) in enumerate(group):
            if ramp:
                sources[cell] = PARTS[ramp.part](numbers[index][block])
            else:
                positions[block, left + cell] = numbers[index][block]
        ramps["source"] -= left
        binning.place(sources, ramps, self.knots, positions, top, left)

    def _fill_few(self, table: RawTable, places: Mapping[int, int], positions: np.ndarray) -> None:
        for top, row in enumerate(table.rows()):
            numbers = {}
            try:
                for index, read in self._readers.items():
                    numbers[index] = read(row[places[index]])
            except TypeError as error:
                raise ValueError(f"{table.label(places[index])} {error}") from None
            sources = [numbers[i] if ramp.part == "value" else PARTS[ramp.part](numbers[i]) for i, ramp in self.ramps]
            binning.place(np.array(sources, np.float64)[:, None], self.table, self.knots, positions, top, 0)
            if self.texts:
                positions[top, len(sources) :] = [numbers[index] for index in self.texts]

    def _numbers(self, table: RawTable, index: int, place: int) -> np.ndarray:
        """A column as this encoder knows it: its numbers, or its levels' numbers."""
        with table.naming(place):
            column, kind = table.column(place), self.columns[index].kind
            if isinstance(column, Numbers):
                if column.kind == kind:
                    return column.values
                if kind != Kind.TEXT and not np.isnan(column.values).all():
                    raise changed_kind(column.kind, kind)
                values, codes = np.unique(column.values, return_inverse=True)
                column = Coded(codes, values.tolist())
            numbers = np.array(list(map(self._readers[index], column.values)))
        return numbers.astype(np.int16 if kind == Kind.TEXT else np.float64)[column.codes]

    def _places(self, table: RawTable) -> dict[int, int]:
        """Where the table has each column that is used."""
        last, places = self._matched
        if (key := table.names or table.shape[1]) == last:
            return places
        known = {name: place for place, name in enumerate(table.names or ())}
        # A frame made from a bare array has numbers for names, which say nothing about its columns.
        is_bare = table.names == tuple(map(str, range(table.shape[1]))) and known.keys().isdisjoint(self.names)
        by_name = self.named and table.names is not None and not is_bare
        if missing := [self.columns[index].name for index in self.used if self.columns[index].name not in known]:
            if by_name:
                more = f" and {len(missing) - 1} more" * (len(missing) > 1)
                raise ValueError(f"{table.name} lacks the column {missing[0]!r}{more}, which the model was fitted on")
            if table.shape[1] != len(self.columns):
                raise ValueError(
                    f"{table.name} has {table.shape[1]} columns, but the model was fitted on {len(self.columns)}"
                )
        places = {index: index if missing else known[self.columns[index].name] for index in self.used}
        self._matched = key, places
        return places

    def require_numbers(self, export: str) -> None:
        for name, kind, *_ in (self.columns[index] for index in self.used):
            if kind != Kind.NUMBER:
                raise ValueError(f"{export} takes only numbers, but the column {name!r} is {kind}; use to_onnx")

    def by_column(self) -> np.ndarray:
        """`table`, for a caller whose row has a number for each column. It has every cell."""
        table = np.zeros(self.encoding.cells, binning.RAMP)
        table[: len(self.ramps)], table["source"][: len(self.ramps)] = self.table, [index for index, _ in self.ramps]
        return table

    def describe(self) -> dict[str, Any]:
        columns = [
            [name, kind and str(kind), [[part, knots.tolist(), gap] for part, knots, gap in ramps], list(levels)]
            for name, kind, ramps, levels in self.columns
        ]
        return {"columns": columns, "named": self.named, "centre": self.encoding.centre, "factor": self.encoding.factor}

    @staticmethod
    def described(kept: Mapping[str, Any]) -> "Encoder":
        """Kernels read where positions point, so whatever decides one is checked."""
        columns = []
        for name, kind, described, levels in kept["columns"]:
            ramps = tuple(Ramp(part, np.array(knots, np.float64), float(gap)) for part, knots, gap in described)
            sound = (
                all(isinstance(text, str) for text in (name, *levels))
                and len(set(levels)) == len(levels) <= MOST_LEVELS
            )
            sound &= not (ramps if kind in (None, Kind.TEXT) else levels) and not (kind is None and levels)
            for part, knots, gap in ramps:
                sound &= part in PARTS and knots.ndim == 1 and len(knots) != 1 and 0 <= gap <= max(1, len(knots) - 1)
                sound = sound and bool((abs(knots) <= binning.LARGEST_KNOT).all() and (np.diff(knots) > 0).all())
            if not sound:
                raise ValueError(f"the encoder's column {name!r:.40} is not one that a fit gives")
            columns.append(Column(name, None if kind is None else Kind(kind), ramps, tuple(levels)))
        centre, factor = (np.array(kept[name], np.float64) for name in ("centre", "factor"))
        if not (np.isfinite(centre).all() and np.isfinite(factor).all()):
            raise ValueError("the encoder has a NaN or an infinity, which no fit gives")
        return Encoder(columns, bool(kept["named"]), centre, factor)


def _team(table: RawTable, threads: int | None) -> int | None:
    return threads if math.prod(table.shape) >= TEAM_CELLS else 1
