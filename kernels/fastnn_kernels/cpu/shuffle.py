"""An epoch's order of rows."""

from typing import Any

import numpy as np

from ..formulas import hashing
from ..memory import address
from ..staging import Pointer, Value, Variable, constant, kernel, loop_while, span
from .compilation import entry
from .tuning import lanes_of

LANES = 2 * lanes_of(np.dtype(np.uint32))  # two vectors at once hide each other's multiplications


@kernel(shared=True)
def permute(place: Value, rows: Value, key: Value, height: Value, width_bits: Value) -> None:
    """Writes int64 numbers at `place`, and up to `LANES` more after them."""
    order, grid = Pointer.at(place, np.int64), [number.astype(np.uint32) for number in (key, height, width_bits)]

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
def _fill(place: int, rows: int, key: int, height: int, width_bits: int) -> None:
    permute(place, rows, key, height, width_bits)


def permutation(rows: int, key: int) -> np.ndarray:
    order = np.empty(rows + LANES, np.int64)
    _fill(address(order), rows, key, *hashing.shuffle_grid(rows))
    return order[:rows]
