"""The mean of some networks of one architecture as an ONNX graph, from the input "X" to the output "Y"."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from fastnn_kernels.expressions.expression import Expression
from fastnn_kernels.graph import operations as ops
from fastnn_kernels.graph.tensors import Operation

from .._network import Network

OPSET = 17
MOST_BYTES = 2**31 - (1 << 20)  # a protobuf message's limit, less room for the nodes


class _Builder:
    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.nodes, self.constants = dtype, list[Any](), list[Any]()
        self.values: dict[Any, Any] = {}  # each tensor's name, and each parameter's array

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Adds a node, and returns its output's name. An operand is a name, an array or a number."""
        self.nodes.append(
            helper.make_node(operator, [*map(self._name, operands)], [f"v{len(self.nodes)}"], **attributes)
        )
        return self.nodes[-1].output[0]

    def cast(self, x: str, old: np.dtype, new: np.dtype) -> str:
        return x if old == new else self("Cast", x, to=helper.np_dtype_to_tensor_dtype(new))

    def _name(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, self.dtype)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name


def _gelu(add: _Builder, z: str) -> str:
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


def _log1p(add: _Builder, x: str) -> str:
    rounded = add("Sub", total := add("Add", x, 1), 1)  # x / rounded undoes the rounding of 1 + x
    return add(
        "Where",
        add("Equal", rounded, x),
        add("Log", total),
        add("Where", add("Equal", rounded, 0), x, add("Mul", add("Log", total), add("Div", x, rounded))),
    )


def _expm1(add: _Builder, x: str) -> str:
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


def _expression(add: _Builder, z: str, expression: Expression) -> str:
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
def _exported(operation: Operation, add: _Builder) -> str:
    raise NotImplementedError(f"there is no ONNX form of {type(operation).__name__}")


@_exported.register
def _linear(op: ops.Linear, add: _Builder) -> str:
    return add("Gemm", *(add.values[operand] for operand in (op.x, op.weights, op.bias) if operand))


@_exported.register
def _activate(op: ops.Activate, add: _Builder) -> str:
    x = add.values[op.x]
    if not isinstance(op.formula, str):
        return _expression(add, x, op.formula.expression)
    return _COMPOSED[op.formula](add, x, *op.settings) if op.formula in _COMPOSED else add(op.formula.capitalize(), x)


@_exported.register
def _softmax(op: ops.Softmax, add: _Builder) -> str:
    return add("Softmax", add.values[op.x], axis=1)


@_exported.register
def _add(op: ops.Add, add: _Builder) -> str:
    return add("Add", add.values[op.x], add.values[op.addend])


@_exported.register
def _rescale(op: ops.Rescale, add: _Builder) -> str:
    return add("Add", add("Mul", add.values[op.x], add.values[op.gain]), add.values.get(op.shift, 0))


@_exported.register
def _standardize_rows(op: ops.StandardizeRows, add: _Builder) -> str:
    centred = add("Sub", add.values[op.x], add("ReduceMean", add.values[op.x], axes=[1]))
    variance = add("ReduceMean", add("Mul", centred, centred), axes=[1])
    return add("Div", centred, add("Sqrt", add("Add", variance, op.epsilon)))


@_exported.register
def _normalize(op: ops.Normalize, add: _Builder) -> str:
    x, gain, shift, mean, variance = (add.values[each] for each in (op.x, op.gain, op.shift, op.mean, op.variance))
    return add("Add", add("Mul", add("Sub", x, mean), gain / np.sqrt(variance + op.epsilon)), shift)


def _prediction(add: _Builder, network: Network, input_dtype: np.dtype) -> str:
    forward, double, (features, targets) = network.architecture.inference, np.dtype(np.float64), network.scalings()
    x = "X"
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


def onnx_bytes(networks: Sequence[Network], input_dtype: np.dtype) -> bytes:
    network, forward = networks[0], networks[0].architecture.inference
    if network.parameters.nbytes * len(networks) > MOST_BYTES:
        raise ValueError("an ONNX file holds at most 2 GB, and this model is larger")
    add, dtype = _Builder(forward.dtype), np.dtype(np.float64) if network.scaling("targets") else forward.dtype
    y, *others = (_prediction(add, member, input_dtype) for member in networks)
    y = add("Div", add("Sum", y, *others), np.array(len(networks), dtype)) if others else y
    add.nodes.append(helper.make_node("Identity", [y], ["Y"]))

    def table(name: str, dtype: np.dtype, columns: int) -> list[Any]:
        return [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), ["rows", columns])]

    ends = (table("X", input_dtype, forward.features.width), table("Y", dtype, forward.output.width))
    graph = helper.make_graph(add.nodes, "fastnn", *ends, add.constants)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="fastnn")
    if network.columns:
        helper.set_model_props(model, {"columns": json.dumps(network.columns)})
    return model.SerializeToString()
