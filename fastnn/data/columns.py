"""Statistics of a table's columns, in float64, a block of rows at a time."""

from typing import NamedTuple

import numpy as np

from .device import DeviceFeatures
from .tables import BLOCK_BYTES


class ColumnSummary(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray

    @property
    def varies(self) -> np.ndarray:
        """Whether each column varies by more than rounding, as one of 0.3 and 0.1 + 0.2 does not."""
        return self.maximum / 2 - self.minimum / 2 > 4 * np.finfo(np.float64).eps * np.abs(self.maximum)


def summarize(table: np.ndarray | DeviceFeatures, subset: np.ndarray | None = None) -> ColumnSummary:
    if isinstance(table, DeviceFeatures):
        return ColumnSummary(*table.table.surveyed(subset))
    rows, columns = len(table if subset is None else subset), table.shape[1]
    block_rows = max(16, BLOCK_BYTES // (8 * columns))
    # Measured from the first row, so that a large offset costs no digits and a constant column is exact.
    origin = table[0 if subset is None else subset[0]].astype(np.float64)
    mean, squares, minimum, maximum = np.zeros(columns), np.zeros(columns), origin, origin
    with np.errstate(all="ignore"):  # the scaler reports an overflow
        for start in range(0, rows, block_rows):
            picked = slice(start, start + block_rows)
            block = np.array(table[picked if subset is None else subset[picked]], np.float64, order="F")
            minimum, maximum = np.minimum(minimum, block.min(0)), np.maximum(maximum, block.max(0))
            block -= origin
            block_mean = block.mean(0)
            block -= block_mean
            gap, share = block_mean - mean, len(block) / (start + len(block))
            mean = mean + share * gap
            squares = squares + (block * block).sum(0) + start * share * gap * gap
    return ColumnSummary(origin + mean, squares / rows, minimum, maximum)
