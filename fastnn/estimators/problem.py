"""What a solver is asked to minimise."""

from typing import NamedTuple

from fastnn_kernels.plan.stages import Objective

from .._backends.protocol import Dataset
from ..descent import DivergenceError


class Problem(NamedTuple):
    data: Dataset  # its weights have a mean of 1
    held_out: Dataset | None
    objective: Objective
    ridge: float  # ridge × ΣW² is added to the sum of a batch's losses
    constant: float  # the part of the loss that no weight changes
    held_out_constant: float


def diverged(cause: object) -> DivergenceError:
    return DivergenceError(
        f"{cause}. Solver produced non-finite parameter weights. The input data may contain large values "
        "and need to be preprocessed. If they do not, lower learning_rate_init."
    )
