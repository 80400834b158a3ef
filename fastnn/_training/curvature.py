"""What L-BFGS knows of the loss's curvature: its last steps, and how the gradient changed over each."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastnn_kernels.cpu.curvature import ROW_MULTIPLE, precondition
from fastnn_kernels.graph.layout import Layout
from fastnn_kernels.memory import address, aligned_zeros

from .._arguments import count
from .._memory import require_memory
from .._network import check_arrays

FLATTEST = 1e-10  # a pair counts if its step and its change are at least this far from perpendicular


class Curvature:
    def __init__(self, layout: Layout, history: int) -> None:
        self.layout, self.history, self.pairs = layout, history, 0
        size = -(-layout.size // ROW_MULTIPLE) * ROW_MULTIPLE
        require_memory(16 * history * size, "LBFGS's history")
        self._table = aligned_zeros((2 * history + 1) * size, np.float64).reshape(-1, size)
        self._steps, self._changes, (self._vector,) = np.split(self._table[:, : layout.size], [history, 2 * history])
        self._products = np.zeros(2 * history)
        self._arguments = (*map(address, (self._vector, self._steps, self._changes, self._products)), size, history)

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        """It lasts until the next call."""
        np.negative(gradient, out=self._vector)
        precondition(*self._arguments, self.pairs)
        return self._vector

    def push(self, step: np.ndarray, change: np.ndarray) -> None:
        if (product := step.dot(change)) > FLATTEST * (step.dot(step) * change.dot(change)) ** 0.5 > 0:
            row = self.pairs % self.history
            self._steps[row], self._changes[row], self._products[row] = step, change, product
            self.pairs += 1

    def describe(self) -> dict[str, Any]:
        places, products = self.layout.places(self.layout.shapes), self._products[: self.history].copy()
        steps, changes = (rows.take(places, axis=1) for rows in (self._steps, self._changes))
        return {"pairs": self.pairs, "arrays": {"steps": steps, "changes": changes, "products": products}}

    @staticmethod
    def described(layout: Layout, kept: Mapping[str, Any]) -> "Curvature":
        arrays, places = kept["arrays"], layout.places(layout.shapes)
        shape = (count("history", len(arrays["products"])), len(places))
        check_arrays(arrays, {"steps": shape, "changes": shape, "products": shape[:1]}, np.dtype(np.float64))
        curvature = Curvature(layout, shape[0])
        curvature.pairs = count("pairs", kept["pairs"], 0) % 2**62
        curvature._steps[:, places], curvature._changes[:, places] = arrays["steps"], arrays["changes"]
        curvature._products[: shape[0]] = arrays["products"]
        return curvature
