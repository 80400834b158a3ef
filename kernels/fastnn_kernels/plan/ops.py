"""The operations that a program is made of."""

import functools
import math
import typing
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np

from ..formulas.updates import RULES, moment_count
from .stages import Rule

INT64 = np.dtype(np.int64)


class Kind(IntEnum):
    # Each member of a team takes its own rows of the chunk.
    GATHER_FEATURES = auto()  # target = the table's rows, converted and scaled
    GATHER_TARGETS = auto()
    SCATTER = auto()  # the job's outputs, from the column at `position` on = source
    SELECT = auto()  # target = 1 in the column at `position`, and 0 elsewhere
    PRODUCT = auto()  # target = finish(source @ weights + bias), or with weights.T if transposed
    SPARSE_PRODUCT = auto()  # the same from the job's sparse rows
    DOTS = auto()  # the same with weights.T, for one row or a few columns
    PAIR_SIGNALS = auto()  # target = source in bfloat16, with column k and k + `position` in one float32's bits
    ACTIVATE = auto()  # target, slopes = formula(source)
    FINISH = auto()  # target = finish(target), where no product could do it
    SOFTMAX = auto()
    SOFTMAX_BACKWARD = auto()  # deltas go back through the softmax whose output is source
    NORMALIZE = auto()  # target = gain × source standardised + shift; without statistics, by the running ones
    NORMALIZE_BACKWARD = auto()  # target = deltas taken back through it
    LOSS = auto()  # deltas = the slope of formula(source, target)
    CROSS_ENTROPY = auto()  # against labels, or the probabilities in target if there is one
    # Each member takes its own columns of every row.
    MOMENTS = auto()  # the mean and variance in statistics take in source
    NORM_GRADIENT = auto()  # the gain's and shift's gradients in statistics take in deltas
    TRACK = auto()  # the running statistics in weights take in the batch's
    # Each member takes its own shards, or its own rows of the weights.
    GRADIENT = auto()  # target += source.T @ deltas, in a separate copy for each of `shards`
    PAIR_WEIGHTS = auto()  # as PAIR_SIGNALS, from weights: their columns if transposed, and else their rows
    PAIR_ROWS = auto()  # the same, with the first half of the chunk's rows and the second
    SPARSE_GRADIENT = auto()  # target += (the job's sparse rows).T @ deltas, or its transpose
    LEARN = auto()  # update weights by source.T @ deltas, which never leaves the cache
    UPDATE = auto()  # update weights by deltas, summed over shards; or by source.T @ deltas of one row
    BARRIER = auto()


class Finish(IntEnum):
    """What a product does to its result before it leaves the registers."""

    NOTHING = 0
    RECTIFY = 1
    MASK = 2  # zero where slopes, a ReLU's output, is not positive
    MULTIPLY = 3  # by slopes


class StatisticsRow(IntEnum):
    """The rows of a normalisation's scratch. The first two lie as `NormRow.MEAN` and `VARIANCE` do."""

    MEAN = 0
    VARIANCE = 1
    GAIN_GRADIENT = 2
    SHIFT_GRADIENT = 3


class Operand(NamedTuple):
    """A matrix, in elements from the start of the parameters (`weights` and `bias`) or of the scratch.

    At 0 there is none, unless it is `weights`.
    """

    start: int = 0
    stride: int = 0

    def row(self, index: int) -> "Operand":
        return Operand(self.start + index * self.stride, self.stride)


NONE = Operand()


class Treatment(NamedTuple):
    """How the optimizer treats one segment of the parameters."""

    rate: float = 1.0  # multiplies the learning rate
    decay: float = 0.0  # multiplies the weight decay and the ridge
    l1: float = 0.0
    l2: float = 0.0
    tally: int = 0  # the first of one tally for each row's penalty


class Op(NamedTuple):
    """One row of the program's table. `Kind` says which fields it reads."""

    kind: Kind
    columns: int = 0
    depth: int = 0  # a product's inner size, or the rows of the weights that are updated
    formula: int = 0  # a position in the kind's table of formulas
    finish: Finish = Finish.NOTHING
    transposed: int = 0
    paired: int = 0  # the factors are pairs of bfloat16, and a product's right one is `deltas`
    divisible: int = 0  # a product so large that a team may share its columns too
    source: Operand = NONE
    target: Operand = NONE
    deltas: Operand = NONE
    slopes: Operand = NONE
    weights: Operand = NONE
    bias: Operand = NONE
    statistics: Operand = NONE
    shards: int = 1
    shard_stride: int = 0
    layer: int = 0
    position: int = 0
    settings: tuple[float, float] = (0.0, 0.0)
    output_weight: float = 1.0
    reported: float = 1.0  # the loss's weight in the tallies: 0 if a later sweep computes it again
    treatment: Treatment = Treatment()


class Optimizer(NamedTuple):
    formula: int = 0
    moments: tuple[int, int] = (0, 0)  # elements from a weight to each of its moments; 0 where the rule has none
    settings: tuple[float, float, float] = (0.0, 0.0, 0.0)
    log_betas: tuple[float, float] = (-math.inf, -math.inf)
    weight_decay: float = 0.0
    ridge: float = 0.0


def optimizer_record(rule: Rule, to_first_moment: int, size: int) -> Optimizer:
    count = moment_count(RULES[rule.formula])
    first, second = (to_first_moment + index * size if index < count else 0 for index in range(2))
    log_beta1, log_beta2 = (math.log(beta) if beta else -math.inf for beta in rule.betas)
    code = list(RULES).index(rule.formula)
    return Optimizer(
        code, (first, second), padded(rule.settings, 3), (log_beta1, log_beta2), rule.weight_decay, rule.ridge
    )


def padded(settings: tuple[float, ...], length: int = 2) -> Any:
    return settings + (0.0,) * (length - len(settings))


@functools.cache
def record_dtype(annotation: Any, real: np.dtype, integer: np.dtype = INT64) -> np.dtype:
    """The NumPy layout of a named tuple, whose floats have the network's precision."""
    if hasattr(annotation, "_fields"):
        fields = typing.get_type_hints(annotation).items()
        return np.dtype([(name, record_dtype(field, real, integer)) for name, field in fields], align=True)
    if elements := typing.get_args(annotation):
        return np.dtype((record_dtype(elements[0], real, integer), len(elements)))
    return real if annotation is float else integer
