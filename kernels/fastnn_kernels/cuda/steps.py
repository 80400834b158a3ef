"""`steps(first, stop, step)`: a 32-bit `range` that only adds and compares.

Numba's own divides to count its turns, which on a GPU costs more than most of these loops' bodies.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.extending import intrinsic, lower_builtin, models, register_model


class _Cursor(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("cursor", types.int32)


class _Steps(types.SimpleIterableType):
    def __init__(self) -> None:
        super().__init__("steps", _Cursor())


@register_model(_Steps)
@register_model(_Cursor)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: types.Type) -> None:
        first = types.EphemeralPointer(types.int32) if isinstance(kind, _Cursor) else types.int32
        super().__init__(manager, kind, [("next", first), ("stop", types.int32), ("step", types.int32)])


@intrinsic
def steps(typing_context: Any, first: Any, stop: Any, step: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.make_anonymous_struct(builder, arguments)

    return _Steps()(types.int32, types.int32, types.int32), emit


@lower_builtin("getiter", _Steps)
def _begin(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    first, stop, step = cgutils.unpack_tuple(builder, arguments[0], 3)
    return cgutils.make_anonymous_struct(builder, [cgutils.alloca_once_value(builder, first), stop, step])


@lower_builtin("iternext", _Cursor)
@iternext_impl(RefType.UNTRACKED)
def _advance(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    slot, stop, step = cgutils.unpack_tuple(builder, arguments[0], 3)
    index = builder.load(slot)
    result.set_valid(builder.icmp_signed("<", index, stop))
    result.yield_(index)
    builder.store(builder.add(index, step), slot)
