"""What the disk caches are keyed on, since Numba notices neither a change to a callee in another file nor a setting."""

import functools
import hashlib
import secrets
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba

UNKNOWN = secrets.token_hex(32)  # stands for code that no other process can be assumed to have
SETTINGS = (
    *("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "ENABLE_AVX", "USING_SVML", "BOUNDSCHECK", "LLVM_REFPRUNE_PASS"),
    *("LLVM_REFPRUNE_FLAGS", "DEBUGINFO_DEFAULT", "EXTEND_VARIABLE_LIFETIMES", "DEBUG_JIT", "DEBUG_NRT"),
)


def compiler_settings() -> str:
    """Those of Numba's settings that change the code that it generates."""
    return repr([getattr(numba.config, name) for name in SETTINGS])


def source_digest() -> str:
    """Of the code that this process has loaded; or `UNKNOWN`, if some of it may be from after an upgrade."""
    _look_again(sum(name.startswith(__package__) for name in sys.modules.copy()))
    return next(iter(_SEEN)) if len(_SEEN) == 1 else UNKNOWN


@functools.lru_cache(1)
def _look_again(modules: int) -> None:
    """Only when more modules have been imported, since a change to the files cannot reach the others."""
    _SEEN.add(_files_digest())


def _files_digest() -> str:
    folder, archive = Path(__file__).parent, getattr(__spec__.loader, "archive", None)
    try:
        code = b"".join(
            _code(zipfile.Path(archive, f"{folder.relative_to(archive).as_posix()}/") if archive else folder)
        )
    except (OSError, zipfile.BadZipFile):
        return UNKNOWN
    return hashlib.sha256(code).hexdigest() if code else UNKNOWN


def _code(folder: Any) -> Iterator[bytes]:
    for path in sorted(folder.iterdir(), key=str):
        if path.name.endswith((".py", ".pyc")):
            yield path.read_bytes()
        elif path.name != "__pycache__" and path.is_dir():
            yield from _code(path)


_SEEN = {_files_digest()}  # now, while the files are those that are being imported
