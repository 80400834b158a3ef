"""Compiled code on disk, in place of Numba's own cache.

That one misses changes to callees in other files, raises on a damaged file, can store one process's
code under another's key, and will not read a folder that it cannot write. Here a file is named by
everything that its code depends on, carries a checksum, and appears whole or not at all.
"""

import contextlib
import functools
import hashlib
import pickle
import secrets
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.misc.appdirs import user_cache_dir

from ..digest import UNKNOWN, compiler_settings, source_digest

BESIDE_SOURCE = Path(__file__).with_name("__pycache__")
CHECKSUM_BYTES = 32


class Cache(NullCache):
    def __init__(self, function: Any) -> None:
        self._name = f"{function.__module__}.{function.__name__}"

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        for path in self._paths(signature, target_context.codegen()):
            with contextlib.suppress(OSError):
                content = path.read_bytes()
                if content[:CHECKSUM_BYTES] == hashlib.sha256(payload := content[CHECKSUM_BYTES:]).digest():
                    target_context.refresh()
                    return CompileResult._rebuild(target_context, *pickle.loads(payload))
        _announce()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        payload = serialize.dumps(compiled._reduce())
        for path in self._paths(signature, compiled.codegen):
            with contextlib.suppress(OSError):  # and if nowhere is writable, each process compiles
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = path.with_suffix(f".{secrets.token_hex(8)}")
                draft.write_bytes(hashlib.sha256(payload).digest() + payload)
                draft.replace(path)
                for other in BESIDE_SOURCE.glob("*.code"):  # elsewhere, another installation may need them
                    if not other.name.startswith(path.name[:16]):
                        other.unlink()
                return

    def _paths(self, signature: Any, codegen: Any) -> list[Path]:
        if (digest := source_digest()) == UNKNOWN:
            return []
        compiler = (sys.version, numba.__version__, llvmlite.__version__, codegen.magic_tuple(), compiler_settings())
        key = hashlib.sha256(repr((self._name, signature, compiler)).encode()).hexdigest()
        chosen = numba.config.CACHE_DIR
        folders = [Path(chosen, "fastnn")] if chosen else [BESIDE_SOURCE, Path(user_cache_dir("fastnn", False))]
        return [folder / f"{digest[:16]}-{key[:24]}.code" for folder in folders]


@functools.cache
def _announce() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("fastnn is compiling its kernels, which takes several seconds, once on this machine.", file=sys.stderr)
