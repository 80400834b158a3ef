"""A block of threads, as the code being emitted sees it. Here is all that differs between a GPU and its twin.

A kernel is written as phases. In `for thread in block.phase()`, every thread runs the body and then all
wait. What lies between phases is the same for every thread, and must not read what the next phase writes.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from ..staging import Pointer, Value, builder, constant, llvm_call, span, when

QUAD = 4  # columns that a thread loads, computes and stores at once
ALIGNMENT = 16  # bytes, of every quad
GLOBAL_SPACE, SHARED_SPACE = 1, 3


def quads(columns: int) -> int:
    return -(-columns // QUAD)


def padded(columns: int) -> int:
    return QUAD * quads(columns)


def int32(number: Any) -> Any:
    return number.astype(np.int32) if isinstance(number, Value) else constant(number, np.int32)


def loop(stop: Any, step: Any = 1, *, start: Any = 0, unroll: int = 1) -> Iterator[Any]:
    """`span` in 32 bits, which is a GPU's word."""
    return span(stop, step, start=int32(start), unroll=unroll)


def lanes(column: Any) -> Any:
    """The numbers of a quad's columns."""
    return constant(range(QUAD), np.int32) + column


def masked(quad: Any, column: Any, width: int, padding: float = 0) -> Any:
    return np.where(lanes(column) < width, quad, padding) if width % QUAD else quad


class QuadMatrix(NamedTuple):
    """Rows of whole quads. The padding after a row's last column is zero."""

    data: Pointer
    stride: int

    def at(self, row: Any, column: Any) -> "QuadMatrix":
        """Constant offsets from the result fold into the instructions that load them."""
        return QuadMatrix(self.data + (row * self.stride + column), self.stride)

    def load(self, row: Any = 0, column: Any = 0) -> Any:
        return self.data.load(row * self.stride + column, QUAD, ALIGNMENT)

    def store(self, row: Any, column: Any, quad: Value) -> None:
        self.data.store(row * self.stride + column, quad, ALIGNMENT)


class Block:
    thread: Any  # inside a phase

    def __init__(self, threads: int, index: Any, count: Any, shared: Pointer) -> None:
        """It is block `index` of `count`."""
        self.threads, self.index, self.count, self._shared = threads, index, count, shared

    def alone(self) -> Self:
        """The same block, as the only one that works on its job."""
        other = copy.copy(self)
        other.index, other.count = int32(0), int32(1)
        return other

    def shared(self, dtype: DTypeLike) -> Pointer:
        return Pointer(self._shared.llvm, dtype)

    def share(self, count: int, first: int = 0) -> Iterator[Any]:
        """This thread's items of `count`, when item 0 goes to the thread `first`."""
        shift = -first % self.threads
        item = (self.thread + shift) % self.threads if shift else self.thread
        if count > self.threads:
            yield from loop(count, self.threads, start=item)
        else:
            with when(item < count):
                yield item

    def tasks(self, count: Any) -> Iterator[Any]:
        """This block's tasks of `count`."""
        return loop(count, self.count, start=self.index)

    def spread(self, count: Any) -> Iterator[Any]:
        """This thread's items, in 64 bits, of a `count` that all the blocks share."""
        first, step = self.index * self.threads + self.thread, self.count * self.threads
        return span(count, step.astype(np.int64), start=first.astype(np.int64))

    def phase(self) -> Iterator[Any]:
        raise NotImplementedError

    def memory(self, address: Value, dtype: DTypeLike) -> Pointer:
        raise NotImplementedError

    def add(self, tally: Pointer, value: Value) -> None:
        """Adds to a float64 in global memory that no other thread touches."""
        raise NotImplementedError

    def early(self, count: int, load: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`load`, for items that a later phase shares out. Nothing may write what it reads until then."""
        raise NotImplementedError


class GpuBlock(Block):
    def phase(self) -> Iterator[Any]:
        # Read afresh, or the compiler would keep every phase's addresses in registers all through a loop of steps.
        fresh = builder().asm(ir.FunctionType(ir.IntType(32), []), "mov.u32 $0, %tid.x;", "=r", [], side_effect=True)
        self.thread = Value(fresh, np.int32) & (self.threads - 1)  # which says how large it can be
        yield self.thread
        llvm_call("llvm.nvvm.barrier0", ir.VoidType())

    def memory(self, address: Value, dtype: DTypeLike) -> Pointer:
        # Through its own address space, so that the compiler knows that it is not shared memory.
        return generic(builder().inttoptr(address.llvm, ir.IntType(8).as_pointer(GLOBAL_SPACE)), dtype)

    def add(self, tally: Pointer, value: Value) -> None:
        # Atomic only for speed: the thread does not wait for the old value.
        signature, operands = ir.FunctionType(ir.VoidType(), [ir.IntType(64), ir.DoubleType()]), (tally.address, value)
        builder().asm(signature, "red.add.f64 [$0], $1;", "l,d", [x.llvm for x in operands], side_effect=True)

    def early(self, count: int, load: Callable[[Any], Any]) -> Callable[[Any], Any]:
        assert count <= self.threads
        loaded = load(np.minimum(special_register("tid"), count - 1))
        return lambda item: loaded


def special_register(name: str) -> Any:
    return Value(llvm_call(f"llvm.nvvm.read.ptx.sreg.{name}.x", ir.IntType(32)), np.int32)


def generic(pointer: ir.Value, dtype: DTypeLike) -> Pointer:
    return Pointer(builder().addrspacecast(pointer, ir.IntType(8).as_pointer()), dtype)


@dataclass(frozen=True, eq=False)
class Kernel:
    """`emit(block, record, number)` emits its body. Each launch gives it an address and a 32-bit number."""

    name: str
    emit: Callable[[Block, Any, Any], None]
    threads: int
    shared_bytes: int = 0
