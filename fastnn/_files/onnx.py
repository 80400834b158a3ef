"""The mean of some networks as an ONNX graph, from the input "X", or from a table's columns, to the output "Y"."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper

from fastnn_kernels.expressions.expression import Expression
from fastnn_kernels.graph import operations as ops
from fastnn_kernels.graph.tensors import Operation

from .._network import Network
from . import onnx_encoder
from .onnx_builder import Builder, declared

OPSET, ML_OPSET = 17, 2
MOST_BYTES = 2**31 - (1 << 20)  # a protobuf message's limit, less room for the nodes


def _gelu(add: Builder, z: str) -> str:
    single = np.dtype(np.float32)  # ONNX Runtime has no Erf in float64
    erf = add.cast(add("Erf", add.cast(add("Mul", z, math.sqrt(0.5)), add.dtype, single)), single, add.dtype)
    return add("Mul", add("Mul", z, 0.5), add("Add", erf, 1))


# The activations that are not one operator of the same name.
_COMPOSED: dict[str, Callable[..., str]] = {
    "threshold": lambda add, z: add.cast(add("GreaterOrEqual", z, 0), np.dtype(bool), add.dtype),
    "leaky_relu": lambda add, z, slope: add("Where", add("Greater", z, 0), z, add("Mul", z, slope)),
    "gelu": _gelu,
}


def _truth(operator: str) -> Callable[..., str]:
    return lambda add, x, y: add.cast(add(operator, x, y), np.dtype(bool), add.dtype)


def _log1p(add: Builder, x: str) -> str:
    rounded = add("Sub", total := add("Add", x, 1), 1)  # x / rounded undoes the rounding of 1 + x
    return add(
        "Where",
        add("Equal", rounded, x),
        add("Log", total),
        add("Where", add("Equal", rounded, 0), x, add("Mul", add("Log", total), add("Div", x, rounded))),
    )


def _expm1(add: Builder, x: str) -> str:
    series = add("Mul", x, add("Add", add("Mul", x, add("Add", add("Div", x, 6), 0.5)), 1))
    small = add("Less", add("Abs", x), np.finfo(add.dtype).eps ** 0.25)
    return add("Where", small, series, add("Sub", add("Exp", x), 1))


# Likewise for the steps of an expression.
_OPERATORS = {"negative": "Neg", "absolute": "Abs", "subtract": "Sub", "multiply": "Mul", "divide": "Div"}
_OPERATORS |= {"power": "Pow", "minimum": "Min", "maximum": "Max"}
_STEPS: dict[str, Callable[..., str]] = {
    "less": _truth("Less"),
    "less_equal": _truth("LessOrEqual"),
    "equal": _truth("Equal"),
    "where": lambda add, condition, x, y: add("Where", add("Equal", condition, 0), y, x),
    "cos": lambda add, x: add(
        "Sub", 1, add("Mul", add("Pow", add("Sin", add("Mul", x, 0.5)), 2), 2)
    ),  # none in float64
    "log1p": _log1p,
    "expm1": _expm1,
    "logaddexp": lambda add, x, y: add(
        "Add", add("Max", x, y), _log1p(add, add("Exp", add("Neg", add("Abs", add("Sub", x, y)))))
    ),
}


def _expression(add: Builder, z: str, expression: Expression) -> str:
    values: list[Any] = []
    for name, operands, settings in expression.steps:
        given = [values[operand] for operand in operands]
        if not given:
            values.append(z if name == "z" else settings[0])
        else:
            values.append(
                _STEPS[name](add, *given) if name in _STEPS else add(_OPERATORS.get(name, name.title()), *given)
            )
    return values[-1]


@functools.singledispatch
def _exported(operation: Operation, add: Builder) -> str:
    raise NotImplementedError(f"there is no ONNX form of {type(operation).__name__}")


@_exported.register
def _linear(op: ops.Linear, add: Builder) -> str:
    return add("Gemm", *(add.values[operand] for operand in (op.x, op.weights, op.bias) if operand))


_exported.register(ops.EncodedLinear, onnx_encoder.encoded_product)


@_exported.register
def _activate(op: ops.Activate, add: Builder) -> str:
    x = add.values[op.x]
    if not isinstance(op.formula, str):
        return _expression(add, x, op.formula.expression)
    return _COMPOSED[op.formula](add, x, *op.settings) if op.formula in _COMPOSED else add(op.formula.capitalize(), x)


@_exported.register
def _softmax(op: ops.Softmax, add: Builder) -> str:
    return add("Softmax", add.values[op.x], axis=1)


@_exported.register
def _add(op: ops.Add, add: Builder) -> str:
    return add("Add", add.values[op.x], add.values[op.addend])


@_exported.register
def _rescale(op: ops.Rescale, add: Builder) -> str:
    return add("Add", add("Mul", add.values[op.x], add.values[op.gain]), add.values.get(op.shift, 0))


@_exported.register
def _standardize_rows(op: ops.StandardizeRows, add: Builder) -> str:
    centred = add("Sub", add.values[op.x], add("ReduceMean", add.values[op.x], axes=[1]))
    variance = add("ReduceMean", add("Mul", centred, centred), axes=[1])
    return add("Div", centred, add("Sqrt", add("Add", variance, op.epsilon)))


@_exported.register
def _normalize(op: ops.Normalize, add: Builder) -> str:
    x, gain, shift, mean, variance = (add.values[each] for each in (op.x, op.gain, op.shift, op.mean, op.variance))
    return add("Add", add("Mul", add("Sub", x, mean), gain / np.sqrt(variance + op.epsilon)), shift)


def _prediction(add: Builder, network: Network, x: str, input_dtype: np.dtype) -> str:
    forward, double, (features, targets) = network.architecture.inference, np.dtype(np.float64), network.scalings()
    if features:
        x = add("Mul", add("Sub", add.cast(x, input_dtype, double), features.offset), features.factor)
    x = add.cast(x, double if features else input_dtype, forward.dtype)
    add.values = {forward.features: x} | {parameter: network.arrays[parameter.name] for parameter in forward.parameters}
    for result, operation in forward.operations.items():
        if result not in add.values:
            add.values[result] = _exported(operation, add)
    x = add.values[forward.output]
    if targets:
        x = add("Add", add("Div", add.cast(x, forward.dtype, double), targets.factor), targets.offset)
    return x


def onnx_bytes(networks: Sequence[Network], input_dtype: np.dtype, metadata: Mapping[str, Any]) -> bytes:
    network, forward = networks[0], networks[0].architecture.inference
    if sum(member.parameters.nbytes for member in networks) > MOST_BYTES:
        raise ValueError("an ONNX file holds at most 2 GB, and this model is larger")
    encoders = [*dict.fromkeys(member.encoder for member in networks if member.encoder)]
    names = onnx_encoder.input_names(encoders) if encoders else None
    taken = list((names or {}).values())
    add, output = Builder(forward.dtype, onnx_encoder.unused("_", taken)), "Y"
    while output in taken:
        output += "_"
    positions: dict[Any, str] = {encoder: onnx_encoder.positions(add, encoder, names) for encoder in encoders}
    read_as = forward.dtype if encoders else input_dtype
    y, *others = (_prediction(add, member, positions.get(member.encoder, "X"), read_as) for member in networks)
    dtype = np.dtype(np.float64) if network.scaling("targets") else forward.dtype
    y = add("Div", add("Sum", y, *others), np.array(len(networks), dtype)) if others else y
    add.nodes.append(helper.make_node("Identity", [y], [output]))

    inputs = onnx_encoder.declared_inputs(encoders, names) if names else [declared("X", input_dtype, network.inputs)]
    graph = helper.make_graph(
        add.nodes, "fastnn", inputs, [declared(output, dtype, forward.output.width)], add.constants
    )
    versions = {"": OPSET} | ({"ai.onnx.ml": ML_OPSET} if any(encoder.texts for encoder in encoders) else {})
    opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
    model = helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="fastnn")
    metadata = {"columns": taken or network.column_names, **metadata}
    helper.set_model_props(model, {name: json.dumps(value, default=str) for name, value in metadata.items() if value})
    return model.SerializeToString()
