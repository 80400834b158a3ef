"""An encoded table, which is never spelled out.

Each cell of a row holds a position p, and stands for a block of k inputs:

- a ramp, with p from 0 to k: input j is clip(p − j, 0, 1), so the block reads 1, …, 1, a fraction, 0, …, 0
- a level, with a whole p from 0 to k: input p − 1 is 1 and the rest are 0

A block's product with its weights is then row p of a table of k + 1 running sums, or lies between two rows.
"""

import functools
from dataclasses import dataclass

import numpy as np

from .tensors import Tensor

MOST_INPUTS = 1 << 24  # float32 holds every position and every input's number


@dataclass(frozen=True, eq=False)
class Encoding:
    """The layer after it sees (input − centre) × factor."""

    starts: np.ndarray  # int64: each cell's first input, and then the number of inputs
    ramps: int  # how many of the cells, from the first, are ramps
    centre: np.ndarray
    factor: np.ndarray

    @property
    def cells(self) -> int:
        return len(self.starts) - 1

    @property
    def inputs(self) -> int:
        return len(self.centre)

    @property
    def table_rows(self) -> int:
        """A cell's rows begin at its start plus its number. One more lets a ramp at its top read on, with weight 0."""
        return self.inputs + self.cells + 1

    @functools.cached_property
    def cell_of_input(self) -> np.ndarray:
        return np.repeat(np.arange(self.cells), np.diff(self.starts))

    def running_sums(self, weights: np.ndarray) -> np.ndarray:
        """The table, for exports, whose weights no longer change."""
        table, scaled = np.zeros((self.table_rows, weights.shape[1])), weights * self.factor[:, None]
        for cell, block in enumerate(map(slice, self.starts, self.starts[1:])):
            rows = table[block.start + cell : block.stop + cell + 1]
            rows[1:] = scaled[block].cumsum(0) if cell < self.ramps else scaled[block]
            rows -= self.centre[block] @ scaled[block]
        return table.astype(weights.dtype)


@dataclass(frozen=True)
class Encoded(Tensor):
    """The inputs that some positions stand for. No operation makes it, and only a product can read it."""

    positions: Tensor
    encoding: Encoding
