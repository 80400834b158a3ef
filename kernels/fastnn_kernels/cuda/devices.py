"""Finding a device. With FASTNN_CUDA_TWIN=1, which is for tests, each is a twin on the CPU."""

import functools
import importlib
import os
import threading
from typing import Any

from .device import Device

_LOCK = threading.Lock()


@functools.cache
def _kind() -> Any:
    if os.environ.get("FASTNN_CUDA_TWIN") == "1":
        from .twin import Twin

        return Twin
    try:
        importlib.import_module("cuda.bindings")
    except ImportError:
        advice = 'in a clone of fastnn, run pip install ".[cuda]", or ".[cuda12]" if nvidia-smi reports CUDA 12'
        raise ImportError(f'device="cuda" needs the cuda extra: {advice}') from None
    from .gpu import Gpu

    return Gpu


def require_devices() -> int:
    """How many there are. Raises an error that says what to do, if none can be used."""
    return _kind().count()


def device_at(ordinal: int) -> Device:
    with _LOCK:
        return _opened(ordinal)


@functools.cache
def _opened(ordinal: int) -> Device:
    if ordinal >= (count := require_devices()):
        raise ValueError(f'there is no device="cuda:{ordinal}": this process sees {count} GPU(s), numbered from 0')
    return _kind()(ordinal)


def device_holding(address: int) -> Device:
    require_devices()
    return device_at(_kind().owner_of(address))
