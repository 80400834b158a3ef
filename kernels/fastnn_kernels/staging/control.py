"""Loops, branches and variables in the code being emitted."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from .value import Value, builder, constant

Option = TypeVar("Option")


class Variable:
    """A value that a loop or a branch changes. LLVM keeps it in a register."""

    def __init__(self, initial: Any) -> None:
        initial = initial if isinstance(initial, Value) else constant(initial, np.int64)
        self._dtype = initial.dtype
        self._slot = cgutils.alloca_once(builder(), initial.llvm.type)
        self.value = initial

    @property
    def value(self) -> Any:
        return Value(builder().load(self._slot), self._dtype)

    @value.setter
    def value(self, value: Value) -> None:
        builder().store(value.llvm, self._slot)


def when(condition: Any) -> AbstractContextManager[Any]:
    return builder().if_then(condition.llvm)


def loop_while(condition: Callable[[], Any], unroll: int = 1) -> Iterator[None]:
    """`for _ in loop_while(lambda: ...)` emits its body once, as a loop."""
    emit = builder()
    test, body, end = (emit.append_basic_block(name) for name in ("test", "body", "end"))
    emit.branch(test)
    emit.position_at_end(test)
    emit.cbranch(condition().llvm, body, end)
    emit.position_at_end(body)
    yield
    emit.branch(test).set_metadata("llvm.loop", _loop_hints(emit.module, unroll))
    emit.position_at_end(end)


def span(stop: Any, step: Any = 1, *, start: Any = 0, unroll: int = 1) -> Iterator[Any]:
    """`range(start, stop, step)` at run time."""
    counter = Variable(start)
    for _ in loop_while(lambda: counter.value < stop, unroll):
        index = counter.value
        yield index
        counter.value = index + step


def cases(code: Any, options: Iterable[Option]) -> Iterator[Option]:
    """Emits the body once for each option. At run time, the one at position `code` runs."""
    emit = builder()
    end = emit.append_basic_block("end")
    switch = emit.switch(code.llvm, end)
    for position, option in enumerate(options):
        block = emit.append_basic_block("case")
        switch.add_case(position, block)
        emit.position_at_end(block)
        yield option
        emit.branch(end)
    emit.position_at_end(end)


def either(condition: Any) -> Iterator[bool]:
    """Emits the body for each outcome, so that the loops inside it need not test the condition."""
    return cases(condition.astype(np.int32), (False, True))


def _loop_hints(module: ir.Module, unroll: int) -> ir.MDValue:
    """Leave the loop as written: LLVM's own vectorising and unrolling only add compile time here."""
    unrolling = ["llvm.loop.unroll.count", ir.IntType(32)(unroll)] if unroll > 1 else ["llvm.loop.unroll.disable"]
    hints = [module.add_metadata(hint) for hint in (unrolling, ["llvm.loop.isvectorized", ir.IntType(32)(1)])]
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, *hints)  # LLVM wants a loop's node to begin with itself
    return node
