"""The ways a function is compiled. The CPU's use of Numba's private API is here and in `cache.py`."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

from numba import config, njit, types
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import register_jitable

from .cache import Cache

Function = TypeVar("Function", bound=Callable[..., Any])

# No allocation and no reference counts; no checks for division by zero; NaN keeps its meaning.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "fastmath": False, "no_cfunc_wrapper": True}


class _Fragment(JITCodeLibrary):
    """Code that is only linked into its callers.

    Numba would optimise and assemble each function along with all that it calls, so a kernel
    four calls down would be compiled five times.
    """

    # Asked only to register the function's Python objects with the JIT, and these functions have none.
    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _FragmentCompiler(Compiler):
    def __init__(self, typing_context: Any, target_context: Any, _: Any, *rest: Any) -> None:
        super().__init__(typing_context, target_context, _Fragment(target_context.codegen(), "fragment"), *rest)


def _hooks_are_as_known() -> bool:
    hooks = ("_optimize_functions", "_optimize_final_module", "_finalize_final_module", "get_pointer_to_function")
    pairs = [(getattr(JITCodeLibrary, name, None), getattr(_Fragment, name)) for name in hooks]
    same = all(theirs and len(_parameters(theirs)) == len(_parameters(ours)) for theirs, ours in pairs)
    return same and _parameters(Compiler)[:3] == ["typingctx", "targetctx", "library"]


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


# Under a Numba whose hooks differ, each function is compiled in full, which only takes longer.
_LINK_ONLY = {"pipeline_class": _FragmentCompiler} if _hooks_are_as_known() else {}


def inner(function: Function) -> Function:
    """For a function that only compiled code calls."""
    return register_jitable(**_OPTIONS, no_cpython_wrapper=True, forceinline=True, **_LINK_ONLY)(function)


def entry(function: Callable[..., Any]) -> Any:
    """For a function that Python calls. It releases the GIL, and is cached on disk."""
    return _refuse if config.DISABLE_JIT else _cached(njit(nogil=True, **_OPTIONS)(function), function)


def typed_entry(function: Callable[..., Any], *arguments: types.Type) -> Any:
    """An `entry` that is compiled now, and raises `TypeError` for other types where it would compile again."""
    if config.DISABLE_JIT:
        _refuse()
    compiled = entry(function)
    compiled.compile(arguments)
    compiled.disable_compile()
    return compiled


def on_arrays(function: Callable[..., Any]) -> Any:
    """An `entry` with nothing staged in it, which can also run as plain Python."""
    return function if config.DISABLE_JIT else entry(function)


def exported(function: Callable[..., None], *arguments: types.Type) -> CFunc:
    """The function compiled now, at an `address` that compiled code can call without compiling it again."""
    if config.DISABLE_JIT:
        _refuse()
    compiled = _cached(CFunc(function, (arguments, types.void), {}, _OPTIONS | {"no_cfunc_wrapper": False}), function)
    compiled.compile()
    return compiled


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        'NUMBA_DISABLE_JIT is set, but the CPU kernels only run compiled; unset it, or pass device="numpy"'
    )


def _cached(compiler: Any, function: Callable[..., Any]) -> Any:
    compiler._cache = Cache(function)
    return compiler
