"""What `Encode` has learned of a table."""

from .encoder import Encoder

__all__ = ["Encoder"]
