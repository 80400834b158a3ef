"""Where the arithmetic happens. Every device offers the same small protocol."""

import functools
import importlib

from .._arguments import choice
from .protocol import Backend

_MODULES = {"cpu": "cpu", "cuda": "cuda", "numpy": "reference"}


def backend_class(device: str) -> type[Backend]:
    return _imported(_MODULES[choice("device", device, _MODULES)])


@functools.cache
def _imported(module: str) -> type[Backend]:
    """On first use, so that one device's libraries cost nothing to another's users."""
    return importlib.import_module(f"{__name__}.{module}").Backend
