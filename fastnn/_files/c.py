"""The mean of some networks, as a C99 file."""

import functools
import json
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnn_kernels.graph import operations as ops
from fastnn_kernels.graph.tensors import Operation, Tensor

from .._network import Network

TYPES = {"float32": "float", "float64": "double", "int64": "long"}

# In these, @ stands for the suffix of the type's functions and literals: f, or nothing.
ACTIVATIONS = {
    "threshold": "{0} >= 0",
    "sigmoid": "1 / (1 + exp@(-{0}))",
    "tanh": "tanh@({0})",
    "relu": "{0} < 0 ? 0 : {0}",
    "leaky_relu": "{0} > 0 ? {0} : {1} * {0}",
    "gelu": "0.5@ * {0} * erfc@(-0.7071067811865476@ * {0})",
    "exp": "exp@({0})",
}
STEPS = {
    **{name: name + "@({0})" for name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (("add", "+"), ("subtract", "-"), ("multiply", "*"))},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (("divide", "/"), ("less", "<"), ("less_equal", "<="))},
    "equal": "{0} == {1}",
    "negative": "-{0}",
    "absolute": "fabs@({0})",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "power": "pow@({0}, {1})",
    "minimum": "{0} < {1} || isnan({0}) ? {0} : {1}",
    "maximum": "{0} > {1} || isnan({0}) ? {0} : {1}",
    "logaddexp": "({0} > {1} ? {0} : {1}) + log1p@(exp@({0} == {1} ? 0 : -fabs@({0} - {1})))",
    "where": "{0} != 0 ? {1} : {2}",
}


class _Source:
    """The tables and the body of the function that runs one network."""

    def __init__(self, network: Network, name: str) -> None:
        self.network, self.name, self.dtype = network, name, network.architecture.dtype
        self.real, self.tables, self.lines = TYPES[self.dtype.name], list[str](), list[str]()
        self.vectors: dict[Tensor, str] = {}

    def table(self, label: str, values: np.ndarray) -> str:
        """Declares an array, and gives its name."""
        name, shape = f"{self.name}_{label.replace('.', '_')}", "".join(f"[{size}]" for size in values.shape)
        self.tables.append(f"static const {TYPES[values.dtype.name]} {name}{shape} = {_braced(values)};\n")
        return name

    def parameter(self, parameter: Any) -> str:
        return self.table(parameter.name, self.network.arrays[parameter.name])

    def each(self, width: int, statement: str) -> None:
        self.lines.append(f"for (int j = 0; j < {width}; j++) {statement}")


def _literal(value: Any) -> str:
    return str(value).replace("inf", "INFINITY") if np.isinf(value) else str(value) + "f" * (value.dtype == np.float32)


def _braced(values: np.ndarray, indent: str = "") -> str:
    inner = indent + "  "
    if values.ndim > 1:
        return "{\n" + "".join(f"{inner}{_braced(row, inner)},\n" for row in values) + indent + "}"
    return (
        "{"
        + textwrap.fill(", ".join(map(_literal, values)), 110, subsequent_indent=inner, break_on_hyphens=False)
        + "}"
    )


@functools.singledispatch
def _written(operation: Operation, y: str, c: _Source) -> None:
    raise NotImplementedError(f"there is no C form of {type(operation).__name__}")


@_written.register
def _linear(op: ops.Linear, y: str, c: _Source) -> None:
    c.each(op.width, f"{y}[j] = {c.parameter(op.bias)}[j];" if op.bias else f"{y}[j] = 0;")
    c.lines.append(f"for (int i = 0; i < {op.x.width}; i++)")  # outermost, so that the sums vectorise as written
    c.each(op.width, f"{y}[j] += {c.vectors[op.x]}[i] * {c.parameter(op.weights)}[i][j];")
    c.lines[-1] = "  " + c.lines[-1]


@_written.register
def _encoded_linear(op: ops.EncodedLinear, y: str, c: _Source) -> None:
    table = c.table("running_sums", op.encoding.running_sums(c.network.arrays[op.weights.name]))
    first = c.table("first_row", op.encoding.starts[:-1] + np.arange(op.encoding.cells))
    c.each(op.width, f"{y}[j] = {c.parameter(op.bias)}[j];" if op.bias else f"{y}[j] = 0;")
    c.lines += [
        f"for (int i = 0; i < {op.x.width}; i++) {{",
        f"  const long whole = (long){c.vectors[op.x]}[i], row = {first}[i] + whole;",
        f"  const {c.real} part = {c.vectors[op.x]}[i] - whole;",
        f"  for (int j = 0; j < {op.width}; j++) {y}[j] += (1 - part) * {table}[row][j] + part * {table}[row + 1][j];",
        "}",
    ]


@_written.register
def _activate(op: ops.Activate, y: str, c: _Source) -> None:
    x = f"{c.vectors[op.x]}[j]"
    if isinstance(op.formula, str):
        settings = (_literal(c.dtype.type(setting)) for setting in op.settings)
        return c.each(op.width, f"{y}[j] = {ACTIVATIONS[op.formula].format(x, *settings)};")
    c.each(op.width, "{")
    for index, (name, operands, settings) in enumerate(steps := op.formula.expression.steps):
        with np.errstate(over="ignore"):
            given = _literal(c.dtype.type(settings[0])) if name == "constant" else x
        value = STEPS[name].format(*(f"t{operand}" for operand in operands)) if operands else given
        c.lines.append(f"  const {c.real} t{index} = {value};")
    c.lines += [f"  {y}[j] = t{len(steps) - 1};", "}"]
    return None


@_written.register
def _softmax(op: ops.Softmax, y: str, c: _Source) -> None:
    x = c.vectors[op.x]
    c.lines.append(f"{c.real} {y}_top = {x}[0], {y}_total = 0;")
    c.each(op.width, f"{y}_top = {x}[j] > {y}_top ? {x}[j] : {y}_top;")
    c.each(op.width, f"{y}_total += {y}[j] = exp@({x}[j] - {y}_top);")
    c.each(op.width, f"{y}[j] /= {y}_total;")


@_written.register
def _add(op: ops.Add, y: str, c: _Source) -> None:
    c.each(op.width, f"{y}[j] = {c.vectors[op.x]}[j] + {c.vectors[op.addend]}[j];")


@_written.register
def _rescale(op: ops.Rescale, y: str, c: _Source) -> None:
    shift = f" + {c.parameter(op.shift)}[j]" if op.shift else ""
    c.each(op.width, f"{y}[j] = {c.vectors[op.x]}[j] * {c.parameter(op.gain)}[j]{shift};")


@_written.register
def _standardize_rows(op: ops.StandardizeRows, y: str, c: _Source) -> None:
    x = c.vectors[op.x]
    c.lines.append(f"{c.real} {y}_sum = 0, {y}_squares = 0;")
    c.each(op.width, f"{y}_sum += {x}[j];")
    c.each(op.width, f"{y}[j] = {x}[j] - {y}_sum / {op.width};")
    c.each(op.width, f"{y}_squares += {y}[j] * {y}[j];")
    c.each(op.width, f"{y}[j] /= sqrt@({y}_squares / {op.width} + {_literal(c.dtype.type(op.epsilon))});")


@_written.register
def _normalize(op: ops.Normalize, y: str, c: _Source) -> None:
    gain, variance = (c.network.arrays[each.name] for each in (op.gain, op.variance))
    factor = c.table(op.gain.name, gain / np.sqrt(variance + op.epsilon))
    mean, shift = c.parameter(op.mean), c.parameter(op.shift)
    c.each(op.width, f"{y}[j] = ({c.vectors[op.x]}[j] - {mean}[j]) * {factor}[j] + {shift}[j];")


def _comment(vector: str, width: int, names: Sequence[str] | None) -> list[str]:
    """Names are JSON strings with * and ? escaped, so none can end the comment or make a trigraph."""
    quoted = [json.dumps(name).replace("*", r"\u002a").replace("?", r"\u003f") for name in names or ()]
    return [f" * {vector} has {width} value(s).", *(f" *   {vector}[{i}]: {text}" for i, text in enumerate(quoted))]


def _features(y: str, c: _Source) -> None:
    width = c.network.architecture.inputs
    if encoder := c.network.encoder:
        ramps, knots = encoder.by_column(), c.table("knots", np.append(encoder.knots, 0))  # C has no empty arrays
        source, first, count, gap = (f"{c.table(field, ramps[field])}[j]" for field in ramps.dtype.names or ())
        c.each(width, "{")
        c.lines += [
            f"  const double value = x[{source}], *knot = {knots} + {first};",
            "  long bin = 0;",
            f"  for (long k = 1; k + 1 < {count}; k++) bin += knot[k] <= value;",
            f"  const double part = {count} ? (value - knot[bin]) / (knot[bin + 1] - knot[bin]) : 0;",
            f"  {y}[j] = isnan(value) ? {gap} : bin + (part < 0 ? 0 : part > 1 ? 1 : part);",
            "}",
        ]
    elif scaling := c.network.scaling("inputs"):
        c.each(
            width,
            f"{y}[j] = (x[j] - {c.table('x_offset', scaling.offset)}[j]) * {c.table('x_factor', scaling.factor)}[j];",
        )
    else:
        c.each(width, f"{y}[j] = x[j];")


def _member(network: Network, name: str, outer: str) -> str:
    """A function that adds the network's outputs to some sums, with its tables."""
    c, graph = _Source(network, name), network.architecture.inference
    for index, (result, operation) in enumerate(graph.operations.items()):
        y = c.vectors[result] = f"v{index}"
        c.lines += ["", f"{c.real} {y}[{result.width}]; /* {type(operation).__name__} */"]
        _features(y, c) if result is graph.features else _written(operation, y, c)
    y = f"{c.vectors[graph.output]}[j]"
    if scaling := network.scaling("targets"):
        y = f"{y} / {c.table('y_factor', scaling.factor)}[j] + {c.table('y_offset', scaling.offset)}[j]"
    c.each(graph.output.width, f"sums[j] += {y};")
    body = textwrap.indent("\n".join(c.lines[1:]), "  ").replace("@", "f" * (c.real == "float"))
    return "\n".join([*c.tables, f"static void {name}(const {outer} *x, double *sums) {{\n{body}\n}}\n"])


def c_source(networks: Sequence[Network], name: str, input_dtype: np.dtype) -> str:
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name)):
        raise ValueError(f"name must be a C identifier, of ASCII letters, digits and _, not {name!r:.60}")
    first, outer, outputs = networks[0], TYPES[input_dtype.name], networks[0].architecture.outputs
    members = {f"{name}_member{index}": network for index, network in enumerate(networks)}
    return "\n".join(
        [
            f"/* Written by fastnn. {name}_predict(x, y) computes one row, and any number of threads may call it.",
            *_comment("x", first.inputs, first.column_names),
            *_comment("y", outputs, first.target_columns),
            " */\n#include <math.h>\n",
            *(_member(network, member, outer) for member, network in members.items()),
            f"void {name}_predict(const {outer} *x, {outer} *y) {{",
            f"  double sums[{outputs}] = {{0}};",
            *(f"  {member}(x, sums);" for member in members),
            f"  for (int j = 0; j < {outputs}; j++) y[j] = sums[j] / {len(networks)};",
            "}\n",
        ]
    )
