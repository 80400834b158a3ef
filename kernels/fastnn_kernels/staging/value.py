"""A scalar or SIMD vector in the code being emitted, which follows NumPy's protocols."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

BUILDER: ContextVar[ir.IRBuilder] = ContextVar("builder")
builder = BUILDER.get

# The instruction for floats, signed integers and unsigned integers.
_INSTRUCTIONS: dict[np.ufunc, tuple[str | None, ...]] = {
    np.add: ("fadd", "add", "add"),
    np.subtract: ("fsub", "sub", "sub"),
    np.multiply: ("fmul", "mul", "mul"),
    np.divide: ("fdiv", None, None),
    np.floor_divide: (None, "udiv", "udiv"),  # sizes and indices are never negative
    np.remainder: (None, "urem", "urem"),
    np.left_shift: (None, "shl", "shl"),
    np.right_shift: (None, "ashr", "lshr"),
    np.bitwise_and: (None, "and_", "and_"),
    np.bitwise_or: (None, "or_", "or_"),
    np.bitwise_xor: (None, "xor", "xor"),
    np.invert: (None, "not_", "not_"),
}
_COMPARISONS: dict[np.ufunc, str] = {
    np.less: "<",
    np.less_equal: "<=",
    np.greater: ">",
    np.greater_equal: ">=",
    np.equal: "==",
    np.not_equal: "!=",
}


@contextlib.contextmanager
def emitting(function: ir.Function) -> Iterator[None]:
    """Staged code in this context becomes the body of `function`."""
    token = BUILDER.set(ir.IRBuilder(function.append_basic_block()))
    try:
        yield
    finally:
        BUILDER.reset(token)


def llvm_type(dtype: np.dtype, lanes: int = 1) -> ir.Type:
    if dtype.kind == "f":
        element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def llvm_call(name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder().call(cgutils.get_or_insert_function(builder().module, signature, name), arguments)


def constant(number: Any, dtype: DTypeLike) -> Value:
    """A number, or a vector of a sequence of numbers."""
    array = np.asarray(number, dtype)
    return Value(llvm_type(array.dtype, array.size)(array.tolist()), array.dtype)


class Value(NDArrayOperatorsMixin):
    """Scalars broadcast and Python numbers adapt, as in NumPy. Mixing two dtypes is an error."""

    def __init__(self, llvm: ir.Value, dtype: DTypeLike) -> None:
        self.llvm = llvm
        self.dtype: np.dtype = np.dtype(dtype)
        self.lanes: int = getattr(llvm.type, "count", 1)

    def __bool__(self) -> bool:
        raise TypeError("a staged value is not known until the kernel runs: use `when` or `np.where`")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: Any) -> Value:
        operands = _matched(operands)
        emit, dtype, llvm = builder(), operands[0].dtype, [operand.llvm for operand in operands]
        if ufunc in _COMPARISONS:
            compare = {"f": emit.fcmp_ordered, "i": emit.icmp_signed}.get(dtype.kind, emit.icmp_unsigned)
            return Value(compare(_COMPARISONS[ufunc], *llvm), bool)
        if ufunc in _COMPOSED:
            return _COMPOSED[ufunc](*operands)
        instruction = _INSTRUCTIONS[ufunc][{"f": 0, "i": 1}.get(dtype.kind, 2)]
        if instruction is None:
            raise TypeError(f"{ufunc.__name__} is not staged for {dtype}")
        # Fusing a multiply and an add is the only liberty taken: NaN and the order of sums stay.
        flags = {"flags": ["contract"]} if dtype.kind == "f" else {}
        return Value(getattr(emit, instruction)(*llvm, **flags), dtype)

    def __array_function__(self, function: Callable[..., Any], _: Any, arguments: Any, __: Any) -> Value:
        if function is np.where:
            return _select(*arguments)
        if function in (np.zeros_like, np.ones_like):
            return constant(function is np.ones_like, self.dtype).broadcast(self.lanes)
        return NotImplemented

    def __getitem__(self, lane: int) -> Value:
        return Value(builder().extract_element(self.llvm, ir.IntType(32)(lane)), self.dtype)

    def astype(self, dtype: DTypeLike) -> Value:
        old, new = self.dtype, np.dtype(dtype)
        if old.kind == "f":
            cast = "fptosi" if new.kind != "f" else "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif new.kind == "f":
            cast = "sitofp" if old.kind == "i" else "uitofp"
        else:
            cast = "trunc" if new.itemsize < old.itemsize else "sext" if old.kind == "i" else "zext"
        return Value(getattr(builder(), cast)(self.llvm, llvm_type(new, self.lanes)), new)

    def view(self, dtype: DTypeLike) -> Value:
        return Value(builder().bitcast(self.llvm, llvm_type(np.dtype(dtype), self.lanes)), dtype)

    def byteswap(self) -> Value:
        return _intrinsic("bswap", [self])

    def bits(self) -> Value:
        """A vector of truths as an int64, with lane 0 lowest."""
        return Value(builder().zext(builder().bitcast(self.llvm, ir.IntType(self.lanes)), ir.IntType(64)), np.int64)

    def bit_count(self) -> Value:
        return _intrinsic("ctpop", [self])

    def trailing_zeros(self) -> Value:
        """Of an integer that is not 0."""
        return Value(builder().cttz(self.llvm, ir.IntType(1)(1)), self.dtype)

    def broadcast(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        vector = llvm_type(self.dtype, lanes)
        if isinstance(self.llvm, ir.Constant):
            return Value(vector([self.llvm] * lanes), self.dtype)
        first = builder().insert_element(vector(ir.Undefined), self.llvm, ir.IntType(32)(0))
        return Value(first, self.dtype).shuffle([0] * lanes)

    def with_lanes(self, scalars: Sequence[Value]) -> Value:
        vector = self.llvm
        for lane, scalar in enumerate(scalars):
            vector = builder().insert_element(vector, scalar.llvm, ir.IntType(32)(lane))
        return Value(vector, self.dtype)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """The given lanes of this vector followed by `other`."""
        second = self if other is None else other
        return Value(builder().shuffle_vector(self.llvm, second.llvm, constant(lanes, np.int32).llvm), self.dtype)

    def part(self, first: int, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        return self[first] if lanes == 1 else self.shuffle(range(first, first + lanes))

    def reduce(self, combine: Callable[[Any, Any], Any] = np.add) -> Any:
        """The lanes combined into a scalar, by halves."""
        half = self.lanes // 2
        return combine(self.part(0, half), self.part(half, half)).reduce(combine) if half else self

    def plus_product(self, left: Value, right: Value) -> Value:
        """`self + left * right`, fused wherever the processor can, whatever code surrounds it."""
        return _intrinsic("fmuladd", _matched((left, right, self)))


def _matched(operands: Sequence[Any], lanes: int = 1) -> tuple[Value, ...]:
    """The operands as values of one dtype and one number of lanes."""
    staged = [operand for operand in operands if isinstance(operand, Value)]
    dtype = staged[0].dtype if staged else np.dtype(np.int64)
    if any(value.dtype != dtype for value in staged):
        raise TypeError(f"mixed dtypes {[str(value.dtype) for value in staged]}: convert with astype")
    lanes = max([lanes, *(value.lanes for value in staged)])
    return tuple((x if isinstance(x, Value) else constant(x, dtype)).broadcast(lanes) for x in operands)


def _select(condition: Value, if_true: Any, if_false: Any) -> Value:
    if_true, if_false = _matched((if_true, if_false), condition.lanes)
    return Value(builder().select(condition.llvm, if_true.llvm, if_false.llvm), if_true.dtype)


def _intrinsic(name: str, operands: Sequence[Value]) -> Value:
    first = operands[0]
    element = f"{'f' if first.dtype.kind == 'f' else 'i'}{8 * first.dtype.itemsize}"
    suffix = f"v{first.lanes}{element}" if first.lanes > 1 else element
    return Value(llvm_call(f"llvm.{name}.{suffix}", first.llvm.type, *(x.llvm for x in operands)), first.dtype)


def _copysign(magnitude: Value, sign: Value) -> Value:
    bits, sign_bit = f"u{sign.dtype.itemsize}", 1 << (8 * sign.dtype.itemsize - 1)
    return ((magnitude.view(bits) & (sign_bit - 1)) | (sign.view(bits) & sign_bit)).view(sign.dtype)


# Signs are spelled out because CUDA's LLVM has no fneg, fabs or copysign.
_COMPOSED: dict[np.ufunc, Callable[..., Value]] = {
    np.sqrt: lambda x: _intrinsic("sqrt", [x]),
    np.negative: lambda x: -0.0 - x,
    np.copysign: _copysign,
    np.absolute: lambda x: _copysign(x, np.zeros_like(x)),
    # Unlike NumPy's, these give the second operand if either is NaN. That makes them one instruction.
    np.minimum: lambda x, y: _select(x < y, x, y),
    np.maximum: lambda x, y: _select(x > y, x, y),
}
