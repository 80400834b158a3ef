"""Where the arithmetic happens. Every device offers the same small protocol."""

import functools
import importlib
import re

from .._arguments import choice
from .protocol import Backend

_MODULES = {"cpu": "cpu", "cuda": "cuda", "numpy": "reference"}


def backend_class(device: str) -> type[Backend]:
    is_numbered = isinstance(device, str) and re.fullmatch("cuda:[0-9]+", device)
    backend = _imported(_MODULES["cuda" if is_numbered else choice("device", device, _MODULES)])
    backend.check_device(device)
    return backend


@functools.cache
def _imported(module: str) -> type[Backend]:
    """On first use, so that one device's libraries cost nothing to another's users."""
    return importlib.import_module(f"{__name__}.{module}").Backend
