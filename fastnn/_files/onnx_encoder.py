"""An encoder and the layer after it in ONNX: from raw columns to positions, and from those to their product."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fastnn_kernels.graph import operations as ops

from .._data.values import PARTS, Kind
from .._encoder import Encoder
from .onnx_builder import Builder, declared

LOOKED_UP_CELLS = 16  # at a time, which bounds the memory that a row takes
AXIS_1 = np.array([1])
_OPERATORS = {np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.divide: "Div", np.floor: "Floor"}


class _Doubles(NDArrayOperatorsMixin):
    """A float64 tensor whose arithmetic adds nodes."""

    def __init__(self, add: Builder, name: str) -> None:
        self.add, self.name = add, name

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: Any) -> "_Doubles":
        names = (x.name if isinstance(x, _Doubles) else np.array(x, np.float64) for x in operands)
        return _Doubles(self.add, self.add(_OPERATORS[ufunc], *names))


def input_names(encoders: Sequence[Encoder]) -> dict[int, str] | None:
    """Of the columns that any of them uses. None if the table is a plain array, which stays one input."""
    columns = {index: encoder.columns[index] for encoder in encoders for index in encoder.used}
    if not encoders[0].named and all(column.kind == Kind.NUMBER for column in columns.values()):
        return None
    names = {index: encoders[0].names[index] for index in sorted(columns) or [0]}
    return {index: name or unused("unnamed", encoders[0].names) for index, name in names.items()}


def unused(name: str, taken: Sequence[str]) -> str:
    """With underscores added, until none of `taken` begins with it."""
    return unused(f"{name}_", taken) if any(other.startswith(name) for other in taken) else name


def declared_inputs(encoders: Sequence[Encoder], names: Mapping[int, str]) -> list[Any]:
    inputs = []
    for index, name in names.items():
        kinds = {encoder.columns[index].kind for encoder in encoders if index in encoder.used}
        if len(kinds) > 1:
            raise ValueError(f"the members do not agree on what kind of column {name!r} is")
        inputs.append(
            declared(name, object if (kinds or {encoders[0].columns[index].kind}) == {Kind.TEXT} else np.float64)
        )
    return inputs


def positions(add: Builder, encoder: Encoder, names: Mapping[int, str] | None) -> str:
    """(rows, cells)."""

    def column(index: int) -> str:
        return add("Unsqueeze", names[index], AXIS_1) if names else add("Gather", "X", np.array([index]), axis=1)

    def source(index: int, part: str) -> str:
        return PARTS[part](_Doubles(add, column(index))).name

    blocks = []
    if encoder.ramps:
        sources = add("Concat", *(source(index, ramp.part) for index, ramp in encoder.ramps), axis=1)
        blocks.append(add.cast(_binned(add, encoder, sources), np.float64, add.dtype))
    for index in encoder.texts:
        keys = [text.encode(errors="backslashreplace") for text in encoder.columns[index].levels]
        table = {"keys_strings": keys, "values_int64s": range(1, len(keys) + 1), "default_int64": 0}
        blocks.append(add.cast(add("LabelEncoder", column(index), domain="ai.onnx.ml", **table), np.int64, add.dtype))
    if not blocks:
        return add("Expand", 0, add("Shape", column(0)))
    return add("Concat", *blocks, axis=1)


def _binned(add: Builder, encoder: Encoder, values: str) -> str:
    """One binary search in every ramp's knots at once. A ramp without knots gets two, and position 0."""
    counts, first = encoder.table["count"], np.where(encoder.table["count"], encoder.table["first"] + 2, 0)
    knots, spans = add.named(np.concatenate([[0, 1], encoder.knots])), np.maximum(counts - 1, 1)
    below = add.named(first)
    while spans.max() > 1:
        spans = spans - (halves := spans >> 1)
        middle = add("Add", below, halves)
        below = add("Where", add("LessOrEqual", add("Gather", knots, middle), values), middle, below)
    low, high = (_Doubles(add, add("Gather", knots, at)) for at in (below, add("Add", below, np.array(1))))
    fraction = add(
        "Min",
        add("Max", ((_Doubles(add, values) - low) / (high - low)).name, np.array(0.0)),
        np.sign(counts, dtype=np.float64),
    )
    position = add("Add", add.cast(add("Sub", below, first), np.int64, np.float64), fraction)
    return add("Where", add("IsNaN", values), encoder.table["gap"].copy(), position)


def encoded_product(op: ops.EncodedLinear, add: Builder) -> str:
    """A level's fraction is 0, so it is looked up as a ramp is."""
    encoding, x = op.encoding, add.values[op.x]
    table, whole = add.named(encoding.running_sums(add.values[op.weights])), add("Floor", x)
    below = add("Add", add.cast(whole, add.dtype, np.int64), encoding.starts[:-1] + np.arange(encoding.cells))
    rows = add("Concat", below, add("Add", below, np.array(1)), axis=1)
    shares = add("Concat", add("Sub", 1, fraction := add("Sub", x, whole)), fraction, axis=1)
    needed, total = np.arange(encoding.cells + encoding.ramps), add.values.get(op.bias, 0)
    for group in np.array_split(needed, -(-len(needed) // (2 * LOOKED_UP_CELLS))):
        own_rows, own_shares = (add("Gather", each, group, axis=1) for each in (rows, shares))
        product = add("MatMul", add("Unsqueeze", own_shares, AXIS_1), add("Gather", table, own_rows))
        total = add("Add", add("Squeeze", product, AXIS_1), total)
    return total
