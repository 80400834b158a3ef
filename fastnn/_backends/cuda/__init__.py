"""The CUDA engine behind the backend protocol."""

from .engine import Backend

__all__ = ["Backend"]
