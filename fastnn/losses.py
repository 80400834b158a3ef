"""Losses: a name, or an object where there are settings."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fastnn_kernels.formulas import without_settings
from fastnn_kernels.formulas.losses import ELEMENTWISE_LOSSES
from fastnn_kernels.plan.stages import Objective

from ._arguments import choice, number, settle


class Traits(NamedTuple):
    averages_outputs: bool = True
    needs: str | None = None  # the last activation, through which the loss is computed from logits


TRAITS = dict.fromkeys(without_settings(ELEMENTWISE_LOSSES), Traits()) | {
    "half_squared_error": Traits(averages_outputs=False),
    "poisson": Traits(needs="exp"),
    "binary_cross_entropy": Traits(needs="sigmoid"),
    "cross_entropy": Traits(averages_outputs=False, needs="softmax"),
}


@dataclass(frozen=True)
class Quantile:
    """The pinball loss, max(q·e, (q − 1)·e) with e = y − ŷ, which is least at the `q`th quantile of y."""

    q: float = 0.5

    def __post_init__(self) -> None:
        settle(self, q=number("q", self.q, 0, 1, "()"))


LossLike: TypeAlias = str | Quantile


def checked(loss: LossLike) -> LossLike:
    return loss if isinstance(loss, Quantile) else choice("loss", loss, TRAITS)


def check_fits(loss: LossLike, last_activation: str, scales_targets: bool) -> None:
    needs = None if isinstance(loss, Quantile) else TRAITS[loss].needs
    if needs and scales_targets:
        raise ValueError(f"the loss {loss!r} needs its targets as they are: remove TargetScale")
    if needs and needs != last_activation:
        raise ValueError(
            f"the loss {loss!r} needs a last layer of {needs!r}, but the model ends in {last_activation!r}"
        )


def objective(loss: LossLike, outputs: int) -> Objective:
    if isinstance(loss, Quantile):
        return Objective("quantile", (loss.q,), output_weight=1 / outputs)
    averages_outputs, needs = TRAITS[loss]
    return Objective(loss, from_logits=needs is not None, output_weight=1 / outputs if averages_outputs else 1.0)
