"""What a backend is asked to compute, in numbers and the names of formulas."""

from typing import NamedTuple, TypeAlias


class Affine(NamedTuple):
    inputs: int
    width: int
    bias: bool = True
    l1: float = 0.0
    l2: float = 0.0
    trainable: bool = True


class Elementwise(NamedTuple):
    width: int
    formula: str  # in formulas.activations
    settings: tuple[float, ...] = ()
    layer: int = 0  # keeps its noise apart from other layers'


class Softmax(NamedTuple):
    width: int


class Normalization(NamedTuple):
    width: int
    momentum: float
    epsilon: float


Stage: TypeAlias = Affine | Elementwise | Softmax | Normalization


class Objective(NamedTuple):
    formula: str  # in formulas.losses
    settings: tuple[float, ...] = ()
    from_logits: bool = False  # the loss includes the network's last stage
    output_weight: float = 1.0  # 1 to sum a row's outputs, 1/outputs to average them
    reported: float = 1.0  # multiplies the loss that is reported, and not its gradient


class Rule(NamedTuple):
    formula: str  # in formulas.updates
    settings: tuple[float, ...] = ()
    betas: tuple[float, float] = (0.0, 0.0)  # of moments that need debiasing
    weight_decay: float = 0.0
    ridge: float = 0.0  # adds ridge / (the batch's rows) to every dense layer's l2


class Form(NamedTuple):
    """What a program must know of the data, and of how it is to be multiplied."""

    labels: bool = False  # targets are class numbers
    sparse: bool = False  # features are sparse rows, and the first stage is affine
    bfloat16: bool = False  # large layers round the factors of their products, in training


def at_inference(stage: Stage) -> Stage | None:
    """The stage with its noise replaced by the mean, or None if that leaves nothing to do."""
    if isinstance(stage, Elementwise) and stage.formula == "dropout":
        return None
    if isinstance(stage, Elementwise) and stage.formula == "randomized_relu":
        return Elementwise(stage.width, "leaky_relu", (sum(stage.settings) / 2,))
    return stage
