"""What is done with a network: each is its forward graph with more operations, and less what nothing needs."""

from dataclasses import dataclass
from typing import NamedTuple

from .operations import Add
from .tensors import Graph, Operation, Parameter, Source, Tensor


class Objective(NamedTuple):
    formula: str  # in formulas.losses
    settings: tuple[float, ...] = ()
    from_logits: bool = False  # the formula includes the network's last activation
    output_weight: float = 1.0  # 1 to sum a row's outputs, 1/outputs to average them
    reported: float = 1.0  # multiplies the loss that is reported, and not its gradient


class Rule(NamedTuple):
    formula: str  # in formulas.updates
    settings: tuple[float, ...] = ()
    betas: tuple[float, float] = (0.0, 0.0)  # of moments that need debiasing
    weight_decay: float = 0.0
    ridge: float = 0.0  # adds ridge / (the batch's rows) to the l2 of every parameter that decays
    clip_norm: float = 0.0  # if above 0, the most that the norm of the whole gradient may be


class Targets(Source):
    """The batch's rows of y, converted and scaled."""


class OneHot(Source):
    """1 in one column. Whatever depends on it is done once for each column."""


@dataclass(frozen=True)
class Loss(Operation):
    """Reports the batch's loss. Its result is that loss's gradient by x."""

    x: Tensor
    targets: Tensor | None  # None where they are class numbers
    objective: Objective

    has_effect = True


@dataclass(frozen=True)
class Penalize(Operation):
    """Adds a parameter's L1 and L2 penalties to the loss that is reported."""

    parameter: Parameter

    has_effect, width = True, 0


@dataclass(frozen=True)
class Update(Operation):
    """Does what `Penalize` does, and applies the optimizer's rule to the gradient and the penalties' slope."""

    parameter: Parameter
    slope: Tensor

    has_effect = True


@dataclass(frozen=True)
class Output(Operation):
    """Hands x to the caller."""

    x: Tensor

    has_effect = True


def training_step(forward: Graph, objective: Objective, labels: bool) -> Graph:
    step = forward.copy()
    scored, delta = _loss(step, objective, labels)
    gradients = _backward(step, scored, delta)
    for parameter in forward.parameters:
        if parameter in gradients and (parameter.rate or parameter.l1 or parameter.l2):
            step.add(Update(parameter, gradients[parameter]))
    return step.pruned()


def inference(forward: Graph, output: Tensor | None, objective: Objective | None, labels: bool) -> Graph:
    """Hands over `output`, and reports the rows' loss. Either may be left out."""
    step = forward.copy()
    if objective:
        _loss(step, objective, labels)
    if output:
        step.add(Output(output))
    return step.pruned()


def measurement(forward: Graph, objective: Objective, labels: bool) -> Graph:
    """Reports the loss with its penalties."""
    step = forward.copy()
    _loss(step, objective, labels)
    for parameter in forward.parameters:
        if parameter.l1 or parameter.l2:
            step.add(Penalize(parameter))
    return step.pruned()


def derivatives(forward: Graph) -> Graph | None:
    """Hands over each output's gradient by the inputs in turn. None if they are zero everywhere."""
    step = forward.copy()
    gradients = _backward(step, forward.output, step.add(OneHot(forward.output.width)))
    if forward.features not in gradients:
        return None
    step.add(Output(gradients[forward.features]))
    return step.pruned()


def _loss(step: Graph, objective: Objective, labels: bool) -> tuple[Tensor, Tensor]:
    """The tensor that is scored, and the loss's gradient by it."""
    scored = step.logits if objective.from_logits else step.output
    return scored, step.add(Loss(scored, None if labels else step.add(Targets(scored.width)), objective))


def _backward(step: Graph, last: Tensor, delta: Tensor) -> dict[Tensor | Parameter, Tensor]:
    """The gradient by everything that `last` depends on, from the gradient by `last`."""
    gradients: dict[Tensor | Parameter, Tensor] = {last: delta}
    for result, operation in reversed(list(step.operations.items())):
        if result in gradients:
            for operand, part in operation.gradient(step, result, gradients[result]):
                gradients[operand] = step.add(Add(gradients[operand], part)) if operand in gradients else part
    return gradients
