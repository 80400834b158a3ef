"""Whatever differs between processors and operating systems, each behind one function."""

import sys

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..staging import Pointer, Value, builder, constant, kernel, llvm_call, stack_array
from .tuning import IS_ARM, IS_X86

# Adam's moments of a dead unit decay into subnormal numbers, which would slow every later step.
FLUSH_SUBNORMALS = 0x8040 if IS_X86 else 1 << 24


def _mxcsr(instruction: str, slot: Pointer) -> None:
    llvm_call(f"llvm.x86.sse.{instruction}", ir.VoidType(), builder().bitcast(slot.llvm, cgutils.voidptr_t))


@kernel(types.int64)
def float_mode() -> Value:
    if IS_X86:
        slot = stack_array(1, np.uint32)
        _mxcsr("stmxcsr", slot)
        return slot[0].astype(np.int64)
    return Value(llvm_call("llvm.aarch64.get.fpcr", ir.IntType(64)), np.int64) if IS_ARM else constant(0, np.int64)


@kernel()
def set_float_mode(mode: Value) -> None:
    if IS_X86:
        slot = stack_array(1, np.uint32)
        slot[0] = mode.astype(np.uint32)
        _mxcsr("ldmxcsr", slot)
    elif IS_ARM:
        llvm_call("llvm.aarch64.set.fpcr", ir.VoidType(), mode.llvm)


@kernel()
def pause() -> None:
    """Tells the core that this is a spin loop."""
    if IS_X86:
        llvm_call("llvm.x86.sse2.pause", ir.VoidType())
    elif IS_ARM:
        llvm_call("llvm.aarch64.hint", ir.VoidType(), ir.IntType(32)(1))


@kernel()
def yield_core() -> None:
    llvm_call("SwitchToThread" if sys.platform == "win32" else "sched_yield", ir.IntType(32))


@kernel()
def publish(address: Value, value: Value) -> None:
    """Stores a flag. Whoever observes it also sees every earlier store."""
    builder().store_atomic(value.llvm, Pointer.at(address, np.int64).llvm, "release", 8)


@kernel(types.int64)
def observe(address: Value) -> Value:
    return Value(builder().load_atomic(Pointer.at(address, np.int64).llvm, "acquire", 8), np.int64)


def plus_paired_products(total: Value, left: Value, right: Value) -> Value:
    """Each lane of the factors holds two bfloat16 numbers. Only where `HAS_BFLOAT16`."""
    halves = ir.VectorType(_BFloat(), 2 * total.lanes)
    factors = (builder().bitcast(factor.llvm, halves) for factor in (left, right))
    return Value(llvm_call("llvm.x86.avx512bf16.dpbf16ps.512", total.llvm.type, total.llvm, *factors), total.dtype)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)
