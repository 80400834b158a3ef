"""L-BFGS's two loops over its history, in float64."""

from typing import Any

import numpy as np
from numba import types

from ..staging import Value, Variable, kernel, span
from .compilation import entry
from .matrix import Matrix
from .scanning import doubles

CHAINS = 4  # of a dot product's additions, so that none waits for the last
ROW_MULTIPLE = 8 * CHAINS  # to which vectors are padded with zeros


@kernel(types.float64, shared=True)
def _dot(left: Matrix, row: Value, right: Matrix, other: Value) -> Any:
    sums = [Variable(left.splat(0)) for _ in range(CHAINS)]
    for start in span(left.stride, CHAINS * left.lanes):
        for chain, total in enumerate(sums):
            column = start + chain * left.lanes
            total.value += left.load(row, column) * right.load(other, column)
    return sum((total.value for total in sums[1:]), sums[0].value).reduce()


@kernel(shared=True)
def _combine(target: Matrix, own: Value, source: Matrix, row: Value, factor: Value) -> None:
    for column in target.vectors(target.stride):
        target.store(0, column, own * target.load(0, column) + factor * source.load(row, column))


@entry
def precondition(vector: int, steps: int, changes: int, scales: int, size: int, history: int, pushed: int) -> None:
    """Multiplies `vector` by the inverse Hessian that the pairs imply: each a step, and the gradient's change over it.

    Pair i of those `pushed` is in row i % history. `scales` has each row's step · change, and room for as many more.
    """
    q, s, y = Matrix(doubles(vector), size), Matrix(doubles(steps), size), Matrix(doubles(changes), size)
    products, first = doubles(scales), max(0, pushed - history)
    for pair in range(pushed - 1, first - 1, -1):
        row = pair % history
        products[history + row] = _dot(s, row, q, 0) / products[row]
        _combine(q, 1.0, y, row, -products[history + row])
    if pushed:
        row = (pushed - 1) % history
        _combine(q, products[row] / _dot(y, row, y, row), y, row, np.float64(0))
    for pair in range(first, pushed):
        row = pair % history
        _combine(q, 1.0, s, row, products[history + row] - _dot(y, row, q, 0) / products[row])
