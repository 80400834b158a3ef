"""`shuffle="blocks"`: an order of rows that reads a file in long runs.

The table is cut into blocks of neighbouring rows, and the blocks are shuffled. A few hundred at a time
make a window, whose rows are shuffled together. So a batch mixes the whole file, even one sorted by label.
"""

import mmap
from typing import Any

import numpy as np

from fastnn_kernels.cpu.shuffle import permutation

BLOCK_ELEMENTS = 1 << 18  # not bytes, so that the order does not depend on the dtype
WINDOW_BLOCKS = 256


class BlockOrder:
    """One epoch's order of `positions` in the table, or in `subset`."""

    def __init__(self, table: Any, subset: np.ndarray | None, key: int) -> None:
        rows = table.shape[0] if subset is None else len(subset)
        self._table, self._size = table, max(1, BLOCK_ELEMENTS // table.shape[1])
        starts = permutation(-(-rows // self._size), key) * self._size
        self._windows, self._requested = np.array_split(starts, -(-len(starts) // WINDOW_BLOCKS)), 0
        self._subset, self.positions, done = subset, np.empty(rows, np.int64), 0
        for index, window in enumerate(self._windows, 1):
            positions = (window[:, None] + np.arange(min(rows, self._size))).ravel()
            positions = positions[positions < rows]
            self.positions[done : done + len(positions)] = positions[permutation(len(positions), (key + index) % 2**32)]
            done += len(positions)

    def read_ahead(self, fraction_done: float) -> None:
        """Asks the system for the blocks of this window and the next, which page faults would read piecemeal."""
        mapping, wanted = self._table, min(len(self._windows), int(fraction_done * len(self._windows)) + 2)
        while isinstance(mapping, np.ndarray):
            mapping = mapping.base
        if not (isinstance(mapping, mmap.mmap) and hasattr(mapping, "madvise") and self._table.flags.c_contiguous):
            return
        origin, row_bytes = (
            self._table.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data,
            self._table.strides[0],
        )
        for window in self._windows[self._requested : wanted]:
            ends = np.sort(window)[:, None] + [0, self._size - 1]
            ends = ends if self._subset is None else self._subset.take(ends, mode="clip")
            for first, last in ends.tolist():
                start = (origin + first * row_bytes) & -mmap.PAGESIZE
                mapping.madvise(mmap.MADV_WILLNEED, start, max(0, origin + (last + 1) * row_bytes - start))
        self._requested = max(wanted, self._requested)
