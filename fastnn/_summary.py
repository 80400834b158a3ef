"""The table that describes a model."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._architecture import Architecture, Layer
from ._encoder import Encoder


def summary_table(layers: Sequence[Layer], architecture: Architecture | None, dtype: np.dtype) -> str:
    sizes, rows = [0] * len(layers), [("", "layer", "outputs", "parameters")]
    for scope in architecture.scopes if architecture else ():
        sizes[scope.path[0]] += sum(math.prod(item.parameter.shape) for item in scope.declared.values() if item.listed)
    for index, layer in enumerate(layers):
        width, size = (f"{architecture.taps[index].width:,}", f"{sizes[index]:,}") if architecture else ("?", "?")
        rows.append((str(index), _brief(layer), width, size))
    lines = _aligned(rows, "><>>")
    if architecture is None:
        return "\n".join([*lines, f"{dtype}; sizes follow from the first data"])
    inputs = architecture.taps[0].width if architecture.encodes else architecture.inputs
    return "\n".join([*lines, f"{inputs:,} inputs, {sum(sizes):,} parameters, {dtype}"])


def columns_table(encoder: Encoder) -> str:
    """A name that a terminal would act on is quoted."""
    rows = [
        (name if name.isprintable() else repr(name), kind or "", column.treatment)
        for column in encoder.columns
        for name, kind, *_ in [column]
    ]
    return "\n".join(_aligned([("column", "kind", "encoded as"), *rows], "<<<"))


def _aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{text:{side}{width}}" for text, side, width in zip(row, sides, widths, strict=True)).rstrip()
        for row in rows
    ]


def _brief(layer: Any) -> str:
    """The call that makes the layer, without its defaults or a scaler's statistics."""
    fields = () if layer.scales else dataclasses.fields(layer)
    changed = [(field, value) for field in fields if (value := getattr(layer, field.name)) != field.default]
    arguments = (f"{field.name}={value!r}" if field.kw_only else _text(value) for field, value in changed)
    return f"{type(layer).__name__}({', '.join(arguments)})"


def _text(value: Any) -> str:
    return f"[{', '.join(map(_brief, value))}]" if isinstance(value, tuple) else repr(value)
