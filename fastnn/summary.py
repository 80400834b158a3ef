"""The table that describes a model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from .layers import Layer
from .network import Network
from .scalers import Scaler


def summary_table(layers: Sequence[Layer], network: Network | None, dtype: np.dtype) -> str:
    sizes = [sum(array.size for array in arrays) for arrays in network.weights()] if network else []
    rows = [("", "layer", "outputs", "parameters")]
    for index, layer in enumerate(layers):
        width, size = (f"{network.width(index):,}", f"{sizes[index]:,}") if network else ("?", "?")
        rows.append((str(index), _brief(layer), width, size))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(f"{text:{side}{width}}" for text, side, width in zip(row, "><>>", widths, strict=True))
        for row in rows
    ]
    if network is None:
        return "\n".join([*lines, f"{dtype}; sizes follow from the first data"])
    return "\n".join([*lines, f"{network.layout.inputs:,} inputs, {sum(sizes):,} parameters, {dtype}"])


def _brief(layer: Any) -> str:
    """The call that makes the layer, without its defaults or a scaler's statistics."""
    fields = () if isinstance(layer, Scaler) else dataclasses.fields(layer)
    changed = [(field, value) for field in fields if (value := getattr(layer, field.name)) != field.default]
    arguments = (f"{field.name}={value!r}" if field.kw_only else repr(value) for field, value in changed)
    return f"{type(layer).__name__}({', '.join(arguments)})"
