"""Writing Numba intrinsics as plain Python.

A staged function runs once, when Numba compiles its caller. Arithmetic on a `Value` emits an LLVM
instruction, and `span`, `cases`, `either` and `when` emit loops and branches. Everything else is
ordinary Python that runs at compile time: a `for` over a `range` unrolls, and an `if` chooses what
to emit.
"""

from .bridge import kernel
from .control import Variable, cases, either, loop_while, span, when
from .memory import Pointer, stack_array
from .value import Value, builder, constant, emitting, llvm_call

__all__ = [
    "Pointer",
    "Value",
    "Variable",
    "builder",
    "cases",
    "constant",
    "either",
    "emitting",
    "kernel",
    "llvm_call",
    "loop_while",
    "span",
    "stack_array",
    "when",
]
