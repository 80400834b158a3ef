"""An ONNX graph under construction."""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper


class Builder:
    """Its own names all begin with `prefix`."""

    def __init__(self, dtype: np.dtype, prefix: str) -> None:
        self.dtype, self.prefix, self.nodes, self.constants = dtype, prefix, list[Any](), list[Any]()
        self.values: dict[Any, Any] = {}  # each tensor's name, and each parameter's array

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Adds a node, and returns its output's name. An operand is a name, an array or a number."""
        inputs, output = list(map(self.named, operands)), f"{self.prefix}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def cast(self, x: str, old: Any, new: Any) -> str:
        return x if old == new else self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(new)))

    def named(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, self.dtype)
        self.constants.append(numpy_helper.from_array(array, f"{self.prefix}c{len(self.constants)}"))
        return self.constants[-1].name


def declared(name: str, dtype: Any, *columns: int) -> Any:
    """An input or an output, of any number of rows."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["rows", *columns])
