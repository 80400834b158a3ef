"""What the disk caches are keyed on, since Numba does not notice a change to a callee in another file."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
