"""The few things that numba-cuda lacks: pointers, records and 16-byte loads. Each has a twin for the simulator."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numba import config, cuda, from_dtype, types
from numba.np.numpy_support import as_dtype

from ..staging import Pointer, kernel
from .records import TILE, BlockInstruction, DeviceJob, Task, layout_of

Function = TypeVar("Function", bound=Callable[..., Any])

SIMULATED = bool(config.ENABLE_CUDASIM)
if SIMULATED:
    from . import simulator

    steps: Any = range
else:
    from .steps import steps as steps


def device(function: Function) -> Function:
    """For a function that kernels call. Inlining lets the compiler see which pointers are to shared memory."""
    return function if SIMULATED else cuda.jit(device=True, forceinline=True)(function)


def primitive(returns: Any, simulated: Callable[..., Any] | None = None) -> Callable[[Callable[..., Any]], Any]:
    """A staged function. The simulator runs `simulated`, or else the function itself on NumPy scalars."""
    return (lambda staged: simulated or staged) if SIMULATED else kernel(returns)


@primitive(lambda address, like: types.CPointer(like), lambda address, like: simulator.view(address, like.dtype))
def pointer(address: Any, like: Any) -> Pointer:
    return Pointer.at(address, like.dtype)


@primitive(types.CPointer(types.int32), lambda address: simulator.view(address, np.dtype(np.int32)))
def integers(address: Any) -> Pointer:
    return Pointer.at(address, np.int32)


@primitive(lambda data, count: data, lambda data, count: data[count:])
def shift(data: Pointer, count: Any) -> Pointer:
    return data + count


def _index(position: Any) -> Any:
    return position.astype(np.int32)  # which lets LLVM do the arithmetic behind it in 32 bits


@primitive(lambda data, position: data.dtype, lambda data, position: data[position])
def load(data: Pointer, position: Any) -> Any:
    return data.load(_index(position), 1, align=data.dtype.itemsize)


@primitive(types.void, lambda data, position, value: data.__setitem__(position, value))
def store(data: Pointer, position: Any, value: Any) -> None:
    data[_index(position)] = value


def _place(matrix: Any, row: Any, column: Any) -> Any:
    row, column = (row, column) if SIMULATED else (_index(row), _index(column))
    return matrix.start + row * matrix.stride + column


@primitive(lambda data, *place: data.dtype, lambda data, *place: data[_place(*place)])
def get(data: Pointer, matrix: Any, row: Any, column: Any) -> Any:
    return data.load(_place(matrix, row, column), 1, align=data.dtype.itemsize)


@primitive(types.void)
def put(data: Pointer, matrix: Any, row: Any, column: Any, value: Any) -> None:
    data[_place(matrix, row, column)] = value


@primitive(
    lambda data, position: types.UniTuple(data.dtype, TILE),
    lambda data, position: simulator.vector(data, position, TILE).copy(),
)
def load_four(data: Pointer, position: Any) -> tuple[Any, ...]:
    """From a position that is a multiple of four."""
    vector = data.load(_index(position), TILE, align=16)
    return tuple(vector[lane] for lane in range(TILE))


@primitive(types.void, lambda data, position, values: np.copyto(simulator.vector(data, position, TILE), values))
def store_four(data: Pointer, position: Any, values: tuple[Any, ...]) -> None:
    data.store(_index(position), values[0].broadcast(TILE).with_lanes(values), align=16)


@primitive(lambda sums, factor, row: sums, lambda sums, factor, row: factor * row + sums)
def add_products(sums: tuple[Any, ...], factor: Any, row: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(total + factor * element for total, element in zip(sums, row, strict=True))


@primitive(lambda number, like: like, lambda number, like: like.dtype.type(number))
def real(number: Any, like: Any) -> Any:
    return number.astype(like.dtype)


def _record_reader(record: type) -> Any:
    def read(address: Any, index: Any, like: Any) -> Pointer:
        return Pointer.at(address, np.uint8) + index * layout_of(record, like.dtype).itemsize

    def simulated(address: int, index: int, like: Any) -> Any:
        return simulator.Record(simulator.view(address, layout_of(record, like.dtype))[index])

    read.__name__ = f"read_{record.__name__}"
    return primitive(lambda address, index, like: from_dtype(layout_of(record, as_dtype(like))), simulated)(read)


job_at, instruction_at, task_at = map(_record_reader, (DeviceJob, BlockInstruction, Task))


@primitive(lambda memory, like: types.CPointer(like))
def _retyped(memory: Pointer, like: Any) -> Pointer:
    return Pointer(memory.llvm, like.dtype)


@device
def _shared_memory(like: Any) -> Any:
    return _retyped(cuda.shared.array(0, types.uint8, alignment=16), like)


@device
def _barrier() -> None:
    cuda.syncthreads()


shared_memory, barrier = (simulator.shared_memory, simulator.barrier) if SIMULATED else (_shared_memory, _barrier)
