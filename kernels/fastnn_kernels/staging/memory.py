"""Memory in the code being emitted. Nothing here checks bounds."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import DTypeLike

from .value import Value, builder, constant, llvm_call, llvm_type


class Pointer:
    """The address of an element. Arithmetic and indices count elements."""

    def __init__(self, llvm: ir.Value, dtype: DTypeLike) -> None:
        self.dtype: np.dtype = np.dtype(dtype)
        self.llvm = builder().bitcast(llvm, llvm_type(self.dtype).as_pointer())

    @staticmethod
    def at(address: Any, dtype: DTypeLike) -> Pointer:
        return Pointer(builder().inttoptr(address.llvm, cgutils.voidptr_t), dtype)

    @property
    def address(self) -> Any:
        return Value(builder().ptrtoint(self.llvm, ir.IntType(64)), np.int64)

    def __add__(self, count: Any) -> Pointer:
        count = count if isinstance(count, Value) else constant(count, np.int64)
        return Pointer(builder().gep(self.llvm, [count.llvm]), self.dtype)

    def __getitem__(self, index: Any) -> Any:
        return self.load(index, 1)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.store(index, value, self.dtype.itemsize)

    def store(self, index: Any, value: Any, align: int) -> None:
        """Stores a scalar, or a vector from `index` on."""
        if value.dtype != self.dtype:
            raise TypeError(f"storing {value.dtype} through a pointer to {self.dtype}")
        builder().store(value.llvm, self._address(index, value.lanes), align=align)

    def load(self, index: Any, lanes: int, align: int = 1) -> Any:
        # Users' arrays need not be aligned, and on a CPU it costs nothing to allow for that.
        return Value(builder().load(self._address(index, lanes), align=align), self.dtype)

    def load_where(self, index: Any, mask: Value) -> Any:
        """The other lanes are 0, and their memory is not touched."""
        zeros = constant(0, self.dtype).broadcast(mask.lanes).llvm
        operands = self._address(index, mask.lanes), ir.IntType(32)(1), mask.llvm, zeros
        return Value(llvm_call(self._masked("load", mask), zeros.type, *operands), self.dtype)

    def store_where(self, index: Any, value: Value, mask: Value) -> None:
        operands = value.llvm, self._address(index, mask.lanes), ir.IntType(32)(1), mask.llvm
        llvm_call(self._masked("store", mask), ir.VoidType(), *operands)

    def _masked(self, access: str, mask: Value) -> str:
        return f"llvm.masked.{access}.v{mask.lanes}{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}.p0"

    def prefetch(self, index: Any, *, to_write: bool = False) -> None:
        """Asks for the element's cache line. Any address is safe."""
        purpose, keep_close, data = map(ir.IntType(32), (int(to_write), 3, 1))
        address = builder().bitcast((self + index).llvm, cgutils.voidptr_t)
        llvm_call("llvm.prefetch.p0", ir.VoidType(), address, purpose, keep_close, data)

    def _address(self, index: Any, lanes: int) -> ir.Value:
        return builder().bitcast((self + index).llvm, llvm_type(self.dtype, lanes).as_pointer())


def stack_array(size: int, dtype: DTypeLike) -> Pointer:
    slot = cgutils.alloca_once(builder(), llvm_type(np.dtype(dtype)), size=size)
    slot.align = 64
    return Pointer(slot, dtype)
