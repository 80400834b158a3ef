"""Statistics of a table's columns, in float64, a block of rows at a time."""

from typing import NamedTuple

import numpy as np

from fastnn_kernels.formulas.normalization import merged

from .device import DeviceFeatures
from .tables import BLOCK_BYTES

WIDE = 64  # columns


class ColumnSummary(NamedTuple):
    rows: int
    mean: np.ndarray
    variance: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray

    @property
    def varies(self) -> np.ndarray:
        """Whether each column varies by more than rounding, as one of 0.3 and 0.1 + 0.2 does not.

        A column may have been widened on its way here, so its precision is the narrowest that holds both its ends.
        """
        ends = np.array([self.minimum, self.maximum])
        with np.errstate(over="ignore"):
            extent, rounding = self.maximum - self.minimum, np.full(len(self.mean), 8 * np.finfo(np.float64).eps)
            for kind, steps in ((np.float32, 4), (np.float16, 2)):
                # Whole numbers are exact, and scaling does not magnify a difference of 1 or more.
                rounding[(ends.astype(kind) == ends).all(0) & (extent < 1)] = steps * np.finfo(kind).eps
        return extent > rounding * np.abs(self.maximum)

    def joined(self, other: "ColumnSummary") -> "ColumnSummary":
        rows = self.rows + other.rows
        with np.errstate(all="ignore"):  # the scaler reports an overflow
            mean, variance = merged(self.mean, self.variance, other.mean, other.variance, other.rows / rows)
        return ColumnSummary(
            rows, mean, variance, np.minimum(self.minimum, other.minimum), np.maximum(self.maximum, other.maximum)
        )


def summarize(table: np.ndarray | DeviceFeatures, subset: np.ndarray | None = None) -> ColumnSummary:
    rows, columns = table.shape[0] if subset is None else len(subset), table.shape[1]
    if isinstance(table, DeviceFeatures):
        return ColumnSummary(rows, *table.table.surveyed(subset))
    block_rows = max(16, BLOCK_BYTES // (8 * columns))
    # Measured from the first row, so that a large offset costs no digits and a constant column is exact.
    origin = table[0 if subset is None else subset[0]].astype(np.float64)
    summary = ColumnSummary(0, np.zeros(columns), np.zeros(columns), origin, origin)
    for start in range(0, rows, block_rows):
        picked = slice(start, start + block_rows)
        # NumPy is fast only along a long axis.
        block = np.array(
            table[picked if subset is None else subset[picked]], np.float64, order="C" if columns >= WIDE else "F"
        )
        with np.errstate(all="ignore"):
            minimum, maximum = block.min(0), block.max(0)
            block -= origin
            block -= (mean := block.mean(0))
            variance = np.einsum("ij,ij->j", block, block) / len(block)
        summary = summary.joined(ColumnSummary(len(block), mean, variance, minimum, maximum))
    return summary._replace(mean=origin + summary.mean)
