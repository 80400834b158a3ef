"""Files of compiled code, for the CPU and for CUDA. Each carries a checksum, and appears whole or not at all."""

import contextlib
import hashlib
import secrets
from pathlib import Path

import numba
from numba.misc.appdirs import user_cache_dir

CHECKSUM_BYTES = 32


def folders(*preferred: Path) -> list[Path]:
    """In the order in which to try them. `NUMBA_CACHE_DIR` replaces them all."""
    chosen = numba.config.CACHE_DIR
    return [Path(chosen, "fastnn")] if chosen else [*preferred, Path(user_cache_dir("fastnn", False))]


def read(path: Path) -> bytes | None:
    """None for a file that is missing or damaged."""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content[:CHECKSUM_BYTES] == hashlib.sha256(payload := content[CHECKSUM_BYTES:]).digest():
            return payload
    return None


def write(path: Path, payload: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{secrets.token_hex(8)}")
    draft.write_bytes(hashlib.sha256(payload).digest() + payload)
    draft.replace(path)
