"""A network's numbers on the device: its parameters, their mirrors, and the optimizer's moments.

A mirror is the transpose of a layer's weights, kept so that products in both directions read
contiguous rows. Wide layers go to cuBLAS, which needs none.
"""

import numpy as np

from ..cpu.schedule.instructions import Operand
from ..graph.layout import Layout, Segment
from .records import TILE

WIDE_WEIGHTS = 1 << 18


def stride_of(columns: int) -> int:
    """An odd number of 16-byte loads, so that a column's elements fall in different banks of shared memory."""
    return (-(-columns // TILE) | 1) * TILE


def is_wide(rows: int, columns: int) -> bool:
    return rows * columns >= WIDE_WEIGHTS


class StateLayout:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.size = layout, layout.size  # without the moments, which follow
        self._mirrors: dict[Segment, Segment] = {}
        for name, weights in layout.segments.items():
            is_matrix = len(layout.shapes[name]) == 2
            if is_matrix and (weights.start or weights.transposed) and not is_wide(weights.rows, weights.columns):
                self._mirrors[weights] = Segment(self.size, weights.columns, weights.rows, stride_of(weights.rows))
                self.size += weights.columns * stride_of(weights.rows)
        self.mirrors = {
            weights.start: Operand(mirror.start, mirror.stride) for weights, mirror in self._mirrors.items()
        }

    def packed(self, parameters: np.ndarray, moments: np.ndarray) -> np.ndarray:
        state = np.concatenate([parameters, np.zeros(self.size - len(parameters), parameters.dtype), moments.ravel()])
        for weights, mirror in self._mirrors.items():
            mirror.view(state)[...] = weights._replace(transposed=False).view(parameters).T
        return state
