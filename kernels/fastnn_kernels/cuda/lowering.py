"""From a step's graph to the operations that kernels are staged from, and the settings that they read as data."""

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..graph import operations as ops
from ..graph.encoding import Encoding
from ..graph.steps import Rule
from ..graph.tensors import Graph, Operation, Parameter, Tensor

KEPT_GRAPHS = 512
ENCODING = "encoding"  # its name among the settings
Lowered = Iterator[tuple[Tensor, Operation]]


@dataclass(frozen=True)
class AddBias(Operation):
    x: Tensor
    bias: Parameter


@dataclass(frozen=True)
class RunningSums(Operation):
    product: ops.EncodedLinear


@dataclass(frozen=True)
class Lookup(Operation):
    """The product, from the positions in x and the running sums."""

    x: Tensor
    sums: Tensor
    product: ops.EncodedLinear


@dataclass(frozen=True)
class Slope(Operation):
    """dy × the slope of an activation at x. Computing that again costs less than storing it."""

    dy: Tensor
    x: Tensor
    activation: str  # the name of its result
    forward: ops.Activate


@dataclass(frozen=True)
class StandardizeRowsSlope(Operation):
    dy: Tensor
    x: Tensor
    epsilon: float


@dataclass(frozen=True)
class StoredGradient(Operation):
    """A parameter's gradient that an earlier stage has left in memory."""


@dataclass(frozen=True)
class ClippedUpdate(Operation):
    """The rest of an `Update`, once the norm of all the gradients is known."""

    parameter: Parameter


@functools.singledispatch
def lowered(op: Operation, result: Tensor, graph: Graph) -> Lowered:
    yield result, op


@lowered.register
def _linear(op: ops.Linear | ops.EncodedLinear, result: Tensor, graph: Graph) -> Lowered:
    product = Tensor(f"{result.name}.product", result.width) if op.bias else result
    if isinstance(op, ops.Linear):
        yield product, ops.Linear(op.x, op.weights)
    else:
        yield (sums := Tensor(f"{result.name}.sums", result.width)), RunningSums(op)
        yield product, Lookup(op.x, sums, op)
    if op.bias:
        yield result, AddBias(product, op.bias)


@lowered.register
def _activate_backward(op: ops.ActivateBackward, result: Tensor, graph: Graph) -> Lowered:
    forward: Any = graph.operations[op.y]
    # ReLU has the same slope at its result, which the next layer keeps anyway.
    yield result, Slope(op.dy, op.y if forward.formula == "relu" else forward.x, op.y.name, forward)


@lowered.register
def _standardize_rows_backward(op: ops.StandardizeRowsBackward, result: Tensor, graph: Graph) -> Lowered:
    forward: Any = graph.operations[op.y]
    yield result, StandardizeRowsSlope(op.dy, forward.x, forward.epsilon)


@functools.lru_cache(KEPT_GRAPHS)
def settings_of(graph: Graph) -> dict[str, tuple[float, ...]]:
    """What may differ between graphs that share their kernels, by the name of a parameter or of a result."""
    settings: dict[str, tuple[float, ...]] = {x.name: (x.rate, x.l1, x.l2) for x in graph.parameters}
    for encoding in (op.encoding for op in graph.operations.values() if isinstance(op, ops.EncodedLinear)):
        settings[ENCODING] = (*encoding.starts, *encoding.centre, *encoding.factor, *encoding.cell_of_input)
    return settings | {y.name: op.settings for y, op in graph.operations.items() if isinstance(op, ops.Activate)}


@functools.lru_cache(KEPT_GRAPHS)
def signature_of(graph: Graph) -> str:
    """All of a graph but those settings. As text, which is quick to hash and to compare."""
    return repr([graph.dtype, *((result, _signature(op)) for result, op in graph.operations.items())])


def _signature(item: Any) -> Hashable:
    if isinstance(item, Parameter):
        return item.name, item.shape, item.decays, bool(item.rate), bool(item.l1 or item.l2)
    if isinstance(item, Encoding):
        return item.cells, item.ramps, item.inputs
    if isinstance(item, ops.Activate):
        return ops.Activate(item.x, item.formula, (0,) * len(item.settings), item.stream)
    return (type(item), *map(_signature, vars(item).values())) if isinstance(item, Operation) else item


class RuleShape(NamedTuple):
    """Of a rule, what its kernels depend on."""

    formula: str
    debiases: bool
    decays: bool
    has_ridge: bool
    clips: bool

    @staticmethod
    def of(rule: Rule) -> "RuleShape":
        return RuleShape(rule.formula, any(rule.betas), bool(rule.weight_decay), bool(rule.ridge), rule.clip_norm > 0)
