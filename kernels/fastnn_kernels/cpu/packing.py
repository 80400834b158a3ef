"""Copying a block of the right operand into panels, which tiles then read in one stream."""

from typing import Any

import numpy as np

from ..staging import Value, kernel, span, when
from .matrix import Matrix, whole_then_ragged
from .tile import Panels
from .tuning import TUNING


def _place(panels: Panels, k: Any, column: Any, lanes: int) -> Any:
    width = TUNING.panel_vectors * lanes
    return column // width * panels.panel_step + k * width + column % width


def swapped(first: Value, second: Value, block: int) -> tuple[Any, Any]:
    """The odd blocks of the first vector exchanged with the even blocks of the second."""
    low = [lane + first.lanes - block if lane & block else lane for lane in range(first.lanes)]
    return first.shuffle(low, second), first.shuffle([lane + block for lane in low], second)


def transposed(rows: list[Any]) -> list[Any]:
    """A square of vectors, transposed by swapping ever larger blocks across the diagonal."""
    lanes, rows = len(rows), list(rows)
    for block in (1 << bit for bit in range(lanes.bit_length() - 1)):
        for upper in (row for row in range(lanes) if not row & block):
            rows[upper], rows[upper + block] = swapped(rows[upper], rows[upper + block], block)
    return rows


@kernel(shared=True)
def pack(depth: Value, columns: Value, source: Matrix, panels: Panels) -> None:
    width = TUNING.panel_vectors * source.lanes
    for k in span(depth):
        for column in span(columns, width):
            # Rows are padded to a cache line, which a panel may outreach.
            for offset in range(0, width, source.lanes):
                with when(column + offset < columns):
                    panels.data[_place(panels, k, column, source.lanes) + offset] = source.load(k, column + offset)


@kernel(shared=True)
def pack_transposed(depth: Value, columns: Value, source: Matrix, panels: Panels) -> None:
    """Packs source.T. Each panel needs room for `depth` rounded up to whole vectors."""
    lanes = source.lanes
    for column in source.vectors(columns):
        rows = [np.minimum(column + lane, columns - 1) for lane in range(lanes)]
        real = source.real(column, columns)
        for k, (part,) in whole_then_ragged(depth, source):
            for lane, vector in enumerate(transposed([part.load(row, k) for row in rows])):
                panels.data[_place(panels, k + lane, column, lanes)] = np.where(real, vector, 0)
