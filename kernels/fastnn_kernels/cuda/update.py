"""From a parameter's gradient to its new value: penalties, clipping, weight decay and the optimizer's rule."""

from typing import Any

import numpy as np

from ..formulas import configured, setting_names, updates
from ..graph.tensors import Parameter
from ..staging import Variable, constant
from .block import QUAD, QuadMatrix, loop
from .records import RuleNumbers, read
from .schedule import Geometry
from .step import StagedStep
from .sums import block_total, folded

NORM_BLOCKS = 32


def norm_blocks(geometry: Geometry) -> int:
    return 1 if geometry.alone else NORM_BLOCKS


def emit_norm(step: StagedStep) -> None:
    """Each block's share of the gradient's squared norm. In float64, where no float32's square overflows."""
    block, gradients = step.block, QuadMatrix(step.memory(step.job.gradients), QUAD)

    def squares() -> Any:
        total = Variable(constant([0] * QUAD, np.float64))
        for index in block.spread(step.schedule.layout.parameter_size // QUAD):
            quad = gradients.load(index).astype(np.float64)
            total.value += quad * quad
        return total.value.reduce()

    def keep(total: Any) -> None:
        block.memory(step.job.squares, np.float64)[block.index] = total

    block_total(block, squares, keep)


class Updater:
    """What the updates of a step share. Its methods take some quads of a parameter, from (row, column) down."""

    def __init__(self, step: StagedStep) -> None:
        self.step, self.rule = step, step.schedule.rule
        if self.rule:
            job, formula, first = step.job, updates.RULES[self.rule.formula], len(RuleNumbers._fields)
            numbers = [read(step.memory(job.rule), index) for index in range(first + len(setting_names(formula)))]
            self.numbers, self.formula = RuleNumbers(*numbers[:first]), configured(formula, numbers[first:])
            self.moment_count = updates.moment_count(formula)
            self.rate = self.debiased_rate = read(step.memory(job.rates), step.number * job.rate_step)
            if self.rule.debiases:
                count = step.real(job.first_step + step.number + 1)
                self.debiased_rate = self.rate * updates.debiasing(count, *self.numbers[:2])

    def learn(self, parameter: Parameter, row: Any, column: Any, slopes: list[Any]) -> None:
        step, rule = self.step, self.rule
        assert rule is not None
        has_ridge = rule.has_ridge and parameter.decays
        if parameter.l1 or parameter.l2 or has_ridge:
            (_, l1, l2), rows = step.settings(parameter.name), step.real(step.rows)
            l2, weights = l2 + self.numbers.ridge / rows if has_ridge else l2, step.parameter(parameter).at(row, column)
            costs, pulls = zip(*(updates.penalty(weights.load(i), l1, l2) for i in range(len(slopes))), strict=True)
            step.tally(folded(costs).reduce() * rows)
            slopes = [slope + pull for slope, pull in zip(slopes, pulls, strict=True)]
        if rule.clips:  # what is frozen does not count towards the norm
            for number, slope in enumerate(slopes):
                step.gradient(parameter).store(row + number, column, slope if parameter.rate else np.zeros_like(slope))
        if not (rule.clips and parameter.rate):
            self._apply(parameter, row, column, slopes)

    def apply_clipped(self, parameter: Parameter, row: Any, column: Any, slopes: list[Any]) -> None:
        step, total = self.step, Variable(constant(0, np.float64))
        for index in loop(norm_blocks(step.geometry)):
            total.value += read(step.block.memory(step.job.squares, np.float64), index)
        factor = step.real(np.minimum(1, self.numbers.clip_norm.astype(np.float64) / np.sqrt(total.value)))
        self._apply(parameter, row, column, [slope * factor for slope in slopes])

    def _apply(self, parameter: Parameter, row: Any, column: Any, slopes: list[Any]) -> None:
        step, own_rate = self.step, self.step.settings(parameter.name)[0]
        weights = step.parameter(parameter).at(row, column)
        moments = [step.moment(parameter, index).at(row, column) for index in range(self.moment_count)]
        # All loads come first, so that they wait for memory together.
        old = [[matrix.load(number) for matrix in (weights, *moments)] for number in range(len(slopes))]
        fresh = []
        for number, (slope, (weight, *old_moments)) in enumerate(zip(slopes, old, strict=True)):
            if self.rule and self.rule.decays and parameter.decays:
                weight = weight - self.rate * own_rate * self.numbers.weight_decay * weight
            change, *new_moments = self.formula(self.debiased_rate * own_rate, slope, *old_moments)
            fresh.append(weight + change)
            for matrix, quad in zip((weights, *moments), (fresh[-1], *new_moments), strict=True):
                matrix.store(number, 0, quad)
        if transpose := step.transpose(parameter):
            _store_transposed(transpose.at(column, row), fresh)


def _store_transposed(target: QuadMatrix, lines: list[Any]) -> None:
    for lane in range(QUAD):
        if len(lines) == QUAD:
            target.store(lane, 0, lines[0].with_lanes([line[lane] for line in lines]))
        else:
            (line,) = lines
            target.data[lane * target.stride] = line[lane]
