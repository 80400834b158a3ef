"""Views of matrices. Compiled code makes and moves them; staged kernels use their methods."""

from collections import namedtuple
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import types

from ..staging import Pointer, Value, Variable, constant, either, kernel, loop_while, span, when
from .compilation import inner
from .job import Job
from .schedule.instructions import Instruction, Operand
from .tuning import lanes_of


class _Rows:
    data: Pointer
    stride: Any  # 0 repeats one row

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def lanes(self) -> int:
        return lanes_of(self.dtype)

    @property
    def exists(self) -> Any:
        return self.data.address != 0

    def row(self, index: Any) -> Pointer:
        return self.data + index * self.stride

    def vectors(self, columns: Any) -> Iterator[Any]:
        """Loops over the first column of each vector in a row."""
        return span(columns, self.lanes)

    def masked_vectors(self, columns: Any) -> Iterator[tuple[Any, Callable[..., Any]]]:
        """Likewise, with a function that fills a vector's padding. Only a row's last vector pays for it."""
        last = (columns - 1) & -self.lanes
        for column in span(last, self.lanes):
            yield column, lambda vector, filling=0: vector
        yield last, lambda vector, filling=0: np.where(self.real(last, columns), vector, filling)

    def real(self, column: Any, columns: Any) -> Any:
        """Which lanes of the vector at `column` are not padding."""
        return lanes_before(columns - column, self.lanes, self.dtype)

    def splat(self, number: float) -> Any:
        return constant(number, self.dtype).broadcast(self.lanes)


class Matrix(namedtuple("Matrix", "data stride"), _Rows):
    """Rows that are padded with zeros to whole vectors."""

    def load(self, row: Any, column: Any) -> Any:
        return self.row(row).load(column, self.lanes)

    def store(self, row: Any, column: Any, vector: Any) -> None:
        self.row(row)[column] = vector


class Ragged(namedtuple("Ragged", "data stride columns"), _Rows):
    """Rows with no padding, as users' arrays are. A row's last vector is masked."""

    def load(self, row: Any, column: Any) -> Any:
        return partial_load(self.row(row), column, self.columns, self.lanes)

    def store(self, row: Any, column: Any, vector: Any) -> None:
        for whole in either(column + vector.lanes <= self.columns):
            if whole:
                self.row(row)[column] = vector
            elif vector.lanes > 1:
                self.row(row).store_where(column, vector, lanes_before(self.columns - column, vector.lanes, self.dtype))


def whole_then_ragged(columns: Any, *matrices: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Loops over the first column of each vector, with views of the matrices that mask only the last."""
    lanes = matrices[0].lanes
    for column in span(last := columns & -lanes, lanes):
        yield column, [Matrix(matrix.data, matrix.stride) for matrix in matrices]
    with when(last < columns):
        yield last, [Ragged(matrix.data, matrix.stride, columns) for matrix in matrices]


def lanes_before(count: Any, lanes: int, like: np.dtype) -> Any:
    integer = np.dtype(f"i{like.itemsize}")
    return constant(range(lanes), integer) < np.minimum(count, lanes).astype(integer)


def partial_load(row: Pointer, column: Any, columns: Any, lanes: int) -> Any:
    """Zeros past the row's end. Only AVX masks for nothing, so a whole vector takes a branch of its own."""
    vector = Variable(constant(0, row.dtype).broadcast(lanes))
    for whole in either(column + lanes <= columns):
        vector.value = (
            row.load(column, lanes)
            if whole
            else row.load_where(column, lanes_before(columns - column, lanes, row.dtype))
        )
    return vector.value


class Strip(NamedTuple):
    """Some columns of any matrix, as one value that takes several registers."""

    column: Any
    zero: Any

    def load(self, matrix: Matrix, row: Any) -> Any:
        return matrix.row(row).load(self.column, self.zero.lanes)

    def store(self, matrix: Matrix, row: Any, value: Any) -> None:
        matrix.store(row, self.column, value)


def strips(columns: Any, like: Matrix, *widths: int) -> Iterator[Strip]:
    """Loops over a row by the widest of these numbers of vectors that fits."""
    column = Variable(0)
    for lanes in (width * like.lanes for width in widths):
        for _ in loop_while(lambda: column.value + (lanes - like.lanes) < columns):
            yield Strip(column.value, constant(0, like.dtype).broadcast(lanes))
            column.value += lanes


class Strided(NamedTuple):
    """A matrix that is read an element at a time, so that its transpose is a view too."""

    data: Pointer
    row_step: Any
    column_step: Any


@kernel(lambda pointer, count: pointer)
def shift(pointer: Pointer, count: Value) -> Pointer:
    return pointer + count


@kernel(lambda array: types.CPointer(array.dtype))
def first_element(array: Pointer) -> Pointer:
    return array


@kernel(types.int64)
def item_bytes(pointer: Pointer) -> Value:
    return constant(pointer.dtype.itemsize, np.int64)


@kernel(types.int64)
def address_of(data: Pointer) -> Value:
    return data.address


@kernel(types.boolean)
def exists(matrix: Matrix) -> Value:
    return matrix.exists


@inner
def corner(matrix: Matrix, row: int, column: int) -> Matrix:
    """The part of a matrix from this row and column on."""
    return Matrix(shift(matrix.data, row * matrix.stride + column), matrix.stride)


class Operands(NamedTuple):
    """An operation's matrices, and a null one."""

    source: Matrix
    target: Matrix
    deltas: Matrix
    slopes: Matrix
    weights: Matrix
    bias: Matrix
    statistics: Matrix
    none: Matrix


@kernel(lambda address, like: like)
def pointer(address: Value, like: Pointer) -> Pointer:
    return Pointer.at(address, like.dtype)


@inner
def _matrix(base: int, operand: Operand, row: int, column: int, like: Pointer) -> Matrix:
    place = base + (operand.start + row * operand.stride + column) * item_bytes(like)
    return Matrix(pointer(place if operand.start else 0, like), operand.stride)


@inner
def operands(job: Job, op: Instruction, row: int, column: int, like: Pointer) -> Operands:
    """From this row of the chunk, and this column, on. Their elements have the type of `like`'s."""
    return Operands(
        _matrix(job.scratch, op.source, row, column, like),
        _matrix(job.scratch, op.target, row, column, like),
        _matrix(job.scratch, op.deltas, row, column, like),
        _matrix(job.scratch, op.slopes, row, column, like),
        Matrix(shift(pointer(job.parameters, like), op.weights.start + column), op.weights.stride),
        _matrix(job.parameters, op.bias, 0, column, like),
        _matrix(job.scratch, op.statistics, 0, column, like),
        Matrix(pointer(0, like), np.int64(0)),
    )
