"""A network as an ONNX graph, from the input "X" to the output "Y"."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from fastnn_kernels.plan.stages import Affine, Elementwise, Normalization, Softmax, at_inference

from .network import Network

OPSET = 17
MOST_BYTES = 2**31 - (1 << 20)  # a protobuf message's limit, less room for the nodes


class _Graph:
    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.nodes, self.constants = dtype, list[Any](), list[Any]()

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


def _gelu(add: _Graph, z: str) -> str:
    single = np.dtype(np.float32)  # ONNX Runtime has no Erf in float64
    erf = add.cast(add("Erf", add.cast(add("Mul", z, math.sqrt(0.5)), add.dtype, single)), single, add.dtype)
    return add("Mul", add("Mul", z, 0.5), add("Add", erf, 1))


# The activations that are not one operator of the same name.
_COMPOSED: dict[str, Callable[..., str]] = {
    "threshold": lambda add, z: add.cast(add("GreaterOrEqual", z, 0), np.dtype(bool), add.dtype),
    "leaky_relu": lambda add, z, slope: add("Where", add("Greater", z, 0), z, add("Mul", z, slope)),
    "gelu": _gelu,
}


def onnx_bytes(network: Network, input_dtype: np.dtype) -> bytes:
    layout, double, (features, targets) = network.layout, np.dtype(np.float64), network.scalings()
    if network.parameters.nbytes > MOST_BYTES:
        raise ValueError("an ONNX file holds at most 2 GB, and this model is larger")
    add, x = _Graph(layout.dtype), "X"
    if features:
        x = add("Mul", add("Sub", add.cast(x, input_dtype, double), features.offset), features.factor)
    x = add.cast(x, double if features else input_dtype, layout.dtype)
    for stage, arrays in zip(map(at_inference, layout.stages), layout.views(network.parameters), strict=True):
        match stage:
            case Affine():
                x = add("Gemm", x, *arrays)
            case Softmax():
                x = add("Softmax", x, axis=1)
            case Normalization(epsilon=epsilon):
                gain, shift, mean, variance, _ = arrays
                x = add("Add", add("Mul", add("Sub", x, mean), gain / np.sqrt(variance + epsilon)), shift)
            case Elementwise(formula=formula, settings=settings):
                x = _COMPOSED[formula](add, x, *settings) if formula in _COMPOSED else add(formula.capitalize(), x)
    if targets:
        x = add("Add", add("Div", add.cast(x, layout.dtype, double), targets.factor), targets.offset)
    add.nodes.append(helper.make_node("Identity", [x], ["Y"]))

    def table(name: str, dtype: np.dtype, columns: int) -> list[Any]:
        return [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), ["rows", columns])]

    ends = table("X", input_dtype, layout.inputs), table("Y", double if targets else layout.dtype, network.outputs)
    graph = helper.make_graph(add.nodes, "fastnn", *ends, add.constants)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="fastnn")
    if network.feature_names:
        helper.set_model_props(model, {"columns": json.dumps(network.feature_names)})
    return model.SerializeToString()
