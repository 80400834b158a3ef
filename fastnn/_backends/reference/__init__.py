"""The same arithmetic in plain NumPy, as a textbook gives it. It shares no formula with the kernels."""

from .engine import Backend

__all__ = ["Backend"]
