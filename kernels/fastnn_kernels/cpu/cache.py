"""Compiled code on disk, in place of Numba's own cache.

That one misses changes to callees in other files, raises on a damaged file, can store one process's
code under another's key, and will not read a folder that it cannot write. Here a file is named by
everything that its code depends on, carries a checksum, and appears whole or not at all.
"""

import contextlib
import functools
import hashlib
import pickle
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from .. import cache_files
from ..digest import UNKNOWN, compiler_settings, source_digest

BESIDE_SOURCE = Path(__file__).with_name("__pycache__")
CHANGED_HOOK = (AttributeError, TypeError)  # in another version of Numba, which then compiles in each process


class Cache(NullCache):
    def __init__(self, function: Any) -> None:
        self._name = f"{function.__module__}.{function.__name__}"

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        for path in self._paths(signature, target_context.codegen()):
            if (payload := cache_files.read(path)) is not None:
                with contextlib.suppress(*CHANGED_HOOK):
                    target_context.refresh()
                    return CompileResult._rebuild(target_context, *pickle.loads(payload))
        _announce()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            payload = serialize.dumps(compiled._reduce())
        except CHANGED_HOOK:
            return
        for path in self._paths(signature, compiled.codegen):
            with contextlib.suppress(OSError):  # and if nowhere is writable, each process compiles
                cache_files.write(path, payload)
                for other in BESIDE_SOURCE.glob("*.code"):  # elsewhere, another installation may need them
                    if not other.name.startswith(path.name[:16]):
                        other.unlink()
                return

    def _paths(self, signature: Any, codegen: Any) -> list[Path]:
        if (digest := source_digest()) == UNKNOWN:
            return []
        compiler = (sys.version, numba.__version__, llvmlite.__version__, codegen.magic_tuple(), compiler_settings())
        key = hashlib.sha256(repr((self._name, signature, compiler)).encode()).hexdigest()
        return [folder / f"{digest[:16]}-{key[:24]}.code" for folder in cache_files.folders(BESIDE_SOURCE)]


@functools.cache
def _announce() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("fastnn is compiling its kernels, which takes several seconds, once on this machine.", file=sys.stderr)
