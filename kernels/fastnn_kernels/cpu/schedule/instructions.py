"""The instructions that a program is made of."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

from ...formulas.updates import RULES, moment_count
from ...graph.steps import Rule


class Split(IntEnum):
    """What each member of a team takes of an instruction's work."""

    ROWS = 0  # its own rows of the chunk
    BLOCKS = 1  # likewise, or of a divisible product a block of rows and columns
    COLUMNS = 2  # its own columns of every row
    WEIGHTS = 3  # its own shards, or its own rows of the weights
    NOTHING = 4


class Opcode(IntEnum):
    split: Split

    def __new__(cls, split: Split) -> "Opcode":
        code = int.__new__(cls, len(cls.__members__))
        code._value_, code.split = int(code), split
        return code

    GATHER_FEATURES = Split.ROWS  # target = the table's rows, converted and scaled
    GATHER_TARGETS = Split.ROWS
    SCATTER = Split.ROWS  # the job's outputs, from the column at `position` on = source
    SELECT = Split.ROWS  # target = 1 in the column at `position`, and 0 elsewhere
    PRODUCT = Split.BLOCKS  # target = finish(source @ weights + bias), or with weights.T if transposed
    DOTS = Split.BLOCKS  # the same with weights.T, for one row or a few columns
    SPARSE_PRODUCT = Split.ROWS  # the same from the job's sparse rows
    ENCODED_PRODUCT = Split.ROWS  # the same from the positions in source, and the running sums in statistics
    PAIR_SIGNALS = Split.ROWS  # target = source in bfloat16, with column k and k + `position` in one float32's bits
    ACTIVATE = Split.ROWS  # target, slopes = formula(source)
    FINISH = Split.ROWS  # target = finish(source), where no product could do it
    ADD = Split.ROWS  # target = source + deltas
    RESCALE = Split.ROWS  # target = source × weights + bias
    SOFTMAX = Split.ROWS
    SOFTMAX_BACKWARD = Split.ROWS  # target = deltas taken back through the softmax whose output is source
    STANDARDIZE = Split.ROWS  # target = each row of source standardised; slopes = its inverse deviation
    STANDARDIZE_BACKWARD = Split.ROWS  # target = deltas taken back through that, whose output is source
    NORMALIZE = Split.ROWS  # target = gain × source standardised + shift; without statistics, by the running ones
    NORMALIZE_BACKWARD = Split.ROWS  # target = deltas taken back through it
    LOSS = Split.ROWS  # deltas = the slope of formula(source, target)
    CROSS_ENTROPY = Split.ROWS  # against labels, or the probabilities in target if there is one
    CALL = Split.ROWS  # ACTIVATE or LOSS, by a user's `function` that is compiled on its own
    MOMENTS = Split.COLUMNS  # the mean and variance in statistics take in source
    NORM_GRADIENT = Split.COLUMNS  # the gain's and shift's gradients in statistics take in deltas
    TRACK = Split.COLUMNS  # the running mean, variance and mass in weights take in the batch's statistics
    GRADIENT = Split.WEIGHTS  # target += source.T @ deltas, in a separate copy for each of `shards`
    PAIR_WEIGHTS = Split.WEIGHTS  # as PAIR_SIGNALS, from weights: their columns if transposed, and else their rows
    PAIR_ROWS = Split.WEIGHTS  # the same, with the first half of the chunk's rows and the second
    SPARSE_GRADIENT = Split.WEIGHTS  # target += (the job's sparse rows).T @ deltas, or its transpose
    SPARSE_DESCENT = Split.WEIGHTS  # weights −= rate × that, in the rows that the batch has
    RUNNING_SUMS = Split.WEIGHTS  # statistics = those of weights, for `depth` cells of which `position` are ramps
    ENCODED_GRADIENT = Split.WEIGHTS  # target += (what the positions in source stand for).T @ deltas
    LEARN = Split.WEIGHTS  # update weights by source.T @ deltas, which never leaves the cache
    UPDATE = Split.WEIGHTS  # update weights by deltas, summed over shards; or by source.T @ deltas of one row
    PENALIZE = Split.WEIGHTS  # tally the penalty of weights
    SQUARES = Split.WEIGHTS  # target, a number for each row of weights = the norm of what UPDATE would apply
    CLIP = Split.NOTHING  # the updates after it are scaled down by the norm of source
    BARRIER = Split.NOTHING


class Finish(IntEnum):
    """What a product does to its result before it leaves the registers."""

    NOTHING = 0
    RECTIFY = 1
    MASK = 2  # zero where slopes, a ReLU's output, is not positive
    MULTIPLY = 3  # by slopes


class NormRow(IntEnum):
    """The rows of a normalisation's weights."""

    GAIN = 0
    SHIFT = 1
    MEAN = 2
    VARIANCE = 3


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


class ParameterGroup(NamedTuple):
    """How the optimizer treats one parameter."""

    rate: float = 1.0  # multiplies the learning rate
    decay: float = 0.0  # multiplies the weight decay and the ridge
    l1: float = 0.0
    l2: float = 0.0
    tally: int = 0  # the first of one tally for each row's penalty


class Instruction(NamedTuple):
    """One row of the program's table. `Opcode` says which fields it reads."""

    code: Opcode
    columns: int = 0
    depth: int = 0  # a product's inner size, or the rows of the weights that are updated
    formula: int = 0  # a position in its table of formulas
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
    stream: int = 0  # of noise
    position: int = 0
    settings: tuple[float, float] = (0.0, 0.0)
    output_weight: float = 1.0
    reported: float = 1.0  # the loss's weight in the tallies: 0 if a later sweep computes it again
    group: ParameterGroup = ParameterGroup()
    function: int = 0  # an expression, until the program is packed, and then its code's address
    encoding: int = 0  # likewise, an `Encoding` and then its address
    split: int = 0  # the code's, where compiled code can read it


BARRIER = Instruction(Opcode.BARRIER)


class RuleRecord(NamedTuple):
    formula: int = 0
    moments: tuple[int, int] = (0, 0)  # elements from a weight to each of its moments; 0 where the rule has none
    settings: tuple[float, float, float] = (0.0, 0.0, 0.0)
    log_betas: tuple[float, float] = (-math.inf, -math.inf)
    weight_decay: float = 0.0
    ridge: float = 0.0
    clip_norm: float = 0.0


def rule_record(rule: Rule, to_first_moment: int, size: int) -> RuleRecord:
    count = moment_count(RULES[rule.formula])
    first, second = (to_first_moment + index * size if index < count else 0 for index in range(2))
    log_beta1, log_beta2 = (math.log(beta) if beta else -math.inf for beta in rule.betas)
    code = list(RULES).index(rule.formula)
    strengths = rule.weight_decay, rule.ridge, rule.clip_norm
    return RuleRecord(code, (first, second), padded(rule.settings, 3), (log_beta1, log_beta2), *strengths)


def padded(settings: tuple[float, ...], length: int = 2) -> Any:
    return settings + (0.0,) * (length - len(settings))
