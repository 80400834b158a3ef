"""Calling a staged function from code that Numba compiles."""

import functools
import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from .memory import Pointer
from .value import BUILDER, Value, builder


class Record:
    """A NumPy record, whose fields load when they are read."""

    def __init__(self, location: Pointer, layout: np.dtype) -> None:
        self.location, self.layout = location, layout

    def __getattr__(self, name: str) -> Any:
        dtype, offset = self.layout.fields[name][:2]  # type: ignore[index]
        field = self.location + offset
        if dtype.names:
            return Record(field, dtype)
        elements = Pointer(field.llvm, dtype.base)
        values = [elements.load(index, 1, dtype.base.itemsize) for index in range(math.prod(dtype.shape))]
        for value in values:  # no kernel writes to a record that it reads this way, so loops need not reload it
            value.llvm.set_metadata("invariant.load", builder().module.add_metadata([]))
        return values if dtype.shape else values[0]


def _staged(context: Any, llvm: ir.Value, numba_type: types.Type) -> Any:
    if isinstance(numba_type, types.BaseTuple):
        fields = map(functools.partial(_staged, context), cgutils.unpack_tuple(builder(), llvm), numba_type)
        return numba_type.instance_class(*fields) if isinstance(numba_type, types.BaseNamedTuple) else tuple(fields)
    if isinstance(numba_type, types.Record):
        return Record(Pointer(llvm, np.uint8), numba_type.dtype)
    if isinstance(numba_type, types.Array):
        return Pointer(context.make_array(numba_type)(context, builder(), llvm).data, as_dtype(numba_type.dtype))
    if isinstance(numba_type, types.CPointer):
        return Pointer(llvm, as_dtype(numba_type.dtype))
    return Value(llvm, as_dtype(types.unliteral(numba_type)))


def kernel(returns: Any = types.void, *, shared: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Makes a staged function callable from compiled code.

    Numbers arrive as `Value`, pointers and arrays as `Pointer`, and named tuples and records with their fields
    staged. `returns` is a Numba type, or a function from the arguments' types to one. A `shared`
    kernel is compiled once and called, where others are inlined at each call.
    """

    def decorate(staged: Callable[..., Any]) -> Any:
        def define(context: Any, function: ir.Function, argument_types: tuple[types.Type, ...]) -> None:
            function.linkage = "linkonce_odr"
            function.attributes.add("noinline" if shared else "alwaysinline")
            token = BUILDER.set(ir.IRBuilder(function.append_basic_block()))
            try:
                result = staged(*map(functools.partial(_staged, context), function.args, argument_types))
                if isinstance(result, tuple):
                    builder().ret(cgutils.pack_array(builder(), [element.llvm for element in result]))
                elif result is None:
                    builder().ret_void()
                else:
                    builder().ret(builder().bitcast(result.llvm, function.ftype.return_type))
            finally:
                BUILDER.reset(token)

        def call(context: Any, caller: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
            is_void = signature.return_type == types.void
            result = ir.VoidType() if is_void else context.get_value_type(signature.return_type)
            function = cgutils.get_or_insert_function(
                caller.module,
                ir.FunctionType(result, [argument.type for argument in arguments]),
                re.sub(r"\W", "_", context.mangler(f"{staged.__module__}.{staged.__name__}", signature.args)),
            )
            if function.is_declaration:
                define(context, function, signature.args)
            value = caller.call(function, arguments)
            return context.get_dummy_value() if is_void else value

        @functools.wraps(staged)
        def typer(_: Any, *arguments: types.Type) -> tuple[Any, Any]:
            result = returns if isinstance(returns, types.Type) else returns(*arguments)
            return result(*map(types.unliteral, arguments)), call

        # Numba folds a call's arguments by this signature, less its first parameter.
        context = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters = inspect.signature(staged).parameters.values()
        typer.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
        return intrinsic(typer)

    return decorate
