"""An epoch's order of rows."""

from typing import Any

import numpy as np

from ..formulas import hashing
from ..staging import Pointer, Value, Variable, constant, kernel, loop_while, span
from .compilation import entry
from .matrix import first_element
from .tuning import lanes_of

LANES = 2 * lanes_of(np.dtype(np.uint32))  # two vectors at once hide each other's multiplications


@kernel()
def _permute(order: Pointer, rows: Value, key: Value, height: Value, width_bits: Value) -> None:
    grid = [number.astype(np.uint32) for number in (key, height, width_bits)]

    def moved(cells: Any) -> Any:
        high, low = cells >> width_bits, cells & ((1 << width_bits) - 1)
        high, low = hashing.shuffled(high.astype(np.uint32), low.astype(np.uint32), *grid)
        return (high.astype(np.int64) << width_bits) | low.astype(np.int64)

    for first in span(rows, LANES):
        cells = Variable(moved(np.minimum(constant(range(LANES), np.int64) + first, rows - 1)))
        for _ in loop_while(lambda: (cells.value >= rows).reduce(np.bitwise_or)):
            cells.value = np.where(cells.value >= rows, moved(cells.value), cells.value)
        order[first] = cells.value


@entry
def _fill(order: np.ndarray, rows: int, key: int, height: int, width_bits: int) -> None:
    _permute(first_element(order), rows, key, height, width_bits)


class Shuffler:
    """Keeps `order`, a permutation of range(rows) or of `subset`, at one address."""

    def __init__(self, rows: int, subset: np.ndarray | None = None) -> None:
        self._padded, self._subset = np.empty(rows + LANES, np.int64), subset
        self._grid = hashing.shuffle_grid(rows)
        self.order = self._padded[:rows]

    def shuffle(self, key: int) -> np.ndarray:
        _fill(self._padded, len(self.order), key, *self._grid)
        if self._subset is not None:
            self.order[:] = self._subset.take(self.order)
        return self.order
