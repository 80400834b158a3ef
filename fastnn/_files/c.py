"""The mean of some networks of one architecture, as a C99 file."""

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

TYPES = {"float32": "float", "float64": "double"}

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
    """The tables and the body of the function that runs member m."""

    def __init__(self, networks: Sequence[Network], name: str) -> None:
        self.networks, self.name, self.dtype = networks, name, networks[0].architecture.dtype
        self.real, self.tables, self.lines = TYPES[self.dtype.name], list[str](), list[str]()
        self.vectors: dict[Tensor, str] = {}

    def table(self, label: str, arrays: Sequence[np.ndarray]) -> str:
        """Declares an array for each member, and gives member m's."""
        values, name = np.array(arrays), f"{self.name}_{label.replace('.', '_')}"
        shape = "".join(f"[{size}]" for size in values.shape)
        self.tables.append(f"static const {TYPES[values.dtype.name]} {name}{shape} = {_braced(values)};\n")
        return f"{name}[m]"

    def parameter(self, parameter: Any) -> str:
        return self.table(parameter.name, [network.arrays[parameter.name] for network in self.networks])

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
    pairs = ((network.arrays[op.gain.name], network.arrays[op.variance.name]) for network in c.networks)
    factor = c.table(op.gain.name, [gain / np.sqrt(variance + op.epsilon) for gain, variance in pairs])
    mean, shift = c.parameter(op.mean), c.parameter(op.shift)
    c.each(op.width, f"{y}[j] = ({c.vectors[op.x]}[j] - {mean}[j]) * {factor}[j] + {shift}[j];")


def _comment(vector: str, width: int, names: Sequence[str] | None) -> list[str]:
    """Names are JSON strings with * and ? escaped, so none can end the comment or make a trigraph."""
    quoted = [json.dumps(name).replace("*", r"\u002a").replace("?", r"\u003f") for name in names or ()]
    return [f" * {vector} has {width} value(s).", *(f" *   {vector}[{i}]: {text}" for i, text in enumerate(quoted))]


def c_source(networks: Sequence[Network], name: str, input_dtype: np.dtype) -> str:
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name)):
        raise ValueError(f"name must be a C identifier, of ASCII letters, digits and _, not {name!r:.60}")
    c, first, outer = _Source(networks, name), networks[0], TYPES[input_dtype.name]
    graph, scalings = first.architecture.inference, zip(*(network.scalings() for network in networks), strict=True)
    features, targets = (
        each[0] and [c.table(f"{side}_{part}", [getattr(x, part) for x in each]) for part in ("offset", "factor")]
        for side, each in zip("xy", scalings, strict=True)
    )
    c.lines.append("(void)m;")
    for index, (result, operation) in enumerate(graph.operations.items()):
        y = c.vectors[result] = f"v{index}"
        c.lines += ["", f"{c.real} {y}[{result.width}]; /* {type(operation).__name__} */"]
        if result is graph.features:
            c.each(
                result.width,
                f"{y}[j] = (x[j] - {features[0]}[j]) * {features[1]}[j];" if features else f"{y}[j] = x[j];",
            )
        else:
            _written(operation, y, c)
    y, outputs = f"{c.vectors[graph.output]}[j]", graph.output.width
    c.each(outputs, f"sums[j] += {y} / {targets[1]}[j] + {targets[0]}[j];" if targets else f"sums[j] += {y};")
    body = textwrap.indent("\n".join(c.lines), "  ").replace("@", "f" * (c.real == "float"))
    return "\n".join(
        [
            f"/* Written by fastnn. {name}_predict(x, y) computes one row, and any number of threads may call it.",
            *_comment("x", graph.features.width, first.columns),
            *_comment("y", outputs, first.target_columns),
            " */\n#include <math.h>\n",
            *c.tables,
            f"static void {name}_add_member(int m, const {outer} *x, double *sums) {{\n{body}\n}}\n",
            f"void {name}_predict(const {outer} *x, {outer} *y) {{",
            f"  double sums[{outputs}] = {{0}};",
            f"  for (int m = 0; m < {len(networks)}; m++) {name}_add_member(m, x, sums);",
            f"  for (int j = 0; j < {outputs}; j++) y[j] = sums[j] / {len(networks)};",
            "}\n",
        ]
    )
