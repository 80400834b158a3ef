"""The CUDA engine behind the backend protocol. Importing this checks that it can run."""

from .availability import require_gpu

require_gpu()

from .engine import Backend  # noqa: E402

__all__ = ["Backend"]
