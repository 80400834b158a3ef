"""An expression's value and gradient, as formulas: on a SIMD vector or in a CUDA thread alike."""

import functools
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils

from ..formulas import Real
from ..formulas.steps import STEPS
from ..staging import Pointer, Variable, builder, constant, span
from .expression import MOST_COLUMNS, MOST_STEPS, REDUCTIONS, Expression, Step

MOST_TERMS = 4 * MOST_STEPS
SINGULAR = {"sqrt", "exp", "expm1", "log", "log1p", "divide", "power"}  # whose slope can be infinite or NaN


class _Tape:
    """Values forward, and then gradients back. A `Step` may be of an expression, or a term of a `RowLoss`."""

    def __init__(self, steps: list[Step], one: Real) -> None:
        self.steps, self.one = steps, one
        self.values, self.slopes = dict[int, Real](), dict[int, tuple[Any, ...]]()
        self._singular = any(step.name in SINGULAR for step in steps)

    def forward(self, index: int) -> None:
        name, operands, settings = self.steps[index]
        if name == "constant":
            with np.errstate(over="ignore"):
                self.values[index] = self.one * settings[0]
        else:
            self.values[index], self.slopes[index] = STEPS[name](*(self.values[operand] for operand in operands))

    def backward(self, index: int, gradients: dict[int, Real]) -> None:
        for operand, slope in zip(self.steps[index].operands, self.slopes.get(index, ()), strict=True):
            if slope is not None and index in gradients:
                part = gradients[index] * slope
                if self._singular and not isinstance(slope, int):  # 0 must absorb a dropped branch, or an overflow
                    part = np.where((slope == 0) | (gradients[index] == 0), 0, part)
                gradients[operand] = gradients[operand] + part if operand in gradients else part


@dataclass(frozen=True)
class Elementwise:
    """An activation's expression, which is called as the built-in formulas are."""

    expression: Expression

    def __call__(self, z: Real) -> tuple[Real, Real]:
        steps = self.expression.steps
        tape, inputs = _Tape(steps, np.ones_like(z)), [index for index, step in enumerate(steps) if step.name == "z"]
        for index in range(len(steps)):
            tape.values.update({index: z}) if index in inputs else tape.forward(index)
        gradients = {len(steps) - 1: tape.one}
        for index in reversed(range(len(steps))):
            tape.backward(index, gradients)
        return tape.values[len(steps) - 1], sum((gradients.get(index, 0) for index in inputs), np.zeros_like(z))


class Column(NamedTuple):
    """start + stride × the counter of the loop that it is read in."""

    start: int
    stride: int


FIRST = Column(0, 0)


@dataclass(frozen=True)
class RowLoss:
    """A loss's expression on rows of known widths, as arithmetic on single numbers with a loop for each reduction.

    Its terms are steps at one column each. Those that vary with a loop's counter are that loop's body.
    """

    expression: Expression
    outputs: int
    targets: int

    def __post_init__(self) -> None:
        if max(self.outputs, self.targets) > MOST_COLUMNS:
            raise ValueError(f"a loss of your own takes at most {MOST_COLUMNS:,} outputs, and as many columns of y")
        self.plan  # noqa: B018 (which checks the widths)

    @functools.cached_property
    def plan(self) -> tuple[list[Step], dict[int | None, list[int]]]:
        """The terms; and for each reduction's step, and for None, those that are evaluated in its loop or in none."""
        steps, widths = self.expression.steps, self.expression.widths(self.outputs, self.targets)
        terms, bodies = list[Step](), {loop: list[int]() for loop in (None, *range(len(steps)))}

        @functools.cache
        def placed(index: int, column: Column, loop: int | None) -> int:
            name, operands, settings = steps[index]
            if name == "columns":
                taken = range(widths[operands[0]])[settings]
                return term(operands[0], Column(taken[column.start], taken.step * column.stride), loop)
            if name in REDUCTIONS:
                step = Step(name, (term(operands[0], Column(0, 1), index),), (index, widths[operands[0]]))
            elif name == "constant" and not column.stride:
                step = Step(name, (), settings[column.start :])
            elif not operands:
                step = Step("constants" if name == "constant" else name, (), (column, settings))
            else:
                step = Step(name, tuple(term(operand, column, loop) for operand in operands), None)
            if len(terms) == MOST_TERMS:
                raise ValueError(f"a loss may come to {MOST_TERMS} operations once its slices are taken apart")
            bodies[loop].append(len(terms))
            terms.append(step)
            return len(terms) - 1

        def term(index: int, column: Column, loop: int | None) -> int:
            column = FIRST if widths[index] == 1 else column
            return placed(index, column, loop if column.stride else None)

        if widths[-1] != 1:
            raise ValueError("a loss must end in one value for each row")
        bodies[None].append(term(len(steps) - 1, FIRST, None))  # once more, so that the result is last
        return terms, bodies

    def emit(self, read: Callable[[str, Any], Real], add: Callable[[Any, Real], None], like: Real) -> Real:
        """Gives a row's loss. `read` gives "output" or "y" at a column, and `add` adds to an output's gradient."""
        terms, bodies = self.plan
        *outside, result = bodies[None]
        tape, largest_at = _Tape(terms, np.ones_like(like)), dict[int, Real]()

        def column_of(index: int, counter: Any) -> Any:
            (start, stride), _ = terms[index].settings
            return start + stride * counter if stride else start

        def forward(indices: Iterable[int], counter: Any) -> None:
            for index in indices:
                name, _, settings = terms[index]
                if name in REDUCTIONS:
                    tape.values[index] = reduce(index)
                elif name == "constants":
                    with np.errstate(over="ignore"):
                        tape.values[index] = tape.one * _table(settings[1], like.dtype)[column_of(index, counter)]
                elif name in ("output", "y"):
                    tape.values[index] = read(name, column_of(index, counter))
                else:
                    tape.forward(index)

        def reduce(index: int) -> Real:
            name, (operand,), (loop, count) = terms[index]
            total, place = Variable(tape.one * (-np.inf if name == "max" else 0)), Variable(tape.one * 0)
            for counter in span(count):
                forward(bodies[loop], counter)
                if name == "max":  # by its place, since a value that is computed again may round otherwise
                    value = tape.values[operand]
                    larger = (value > total.value) | ~(value == value)
                    total.value = np.where(larger, value, total.value)
                    place.value = np.where(larger, _real(counter, like), place.value)
                else:
                    total.value += tape.values[operand]
            largest_at[index] = place.value
            return total.value * (1 / count) if name == "mean" else total.value

        def backward(indices: list[int], counter: Any, gradients: dict[int, Real]) -> None:
            for index in (index for index in reversed(indices) if index in gradients):
                if terms[index].name in REDUCTIONS:
                    back_through_loop(index, gradients)
                elif terms[index].name == "output":
                    add(column_of(index, counter), gradients[index])
                else:
                    tape.backward(index, gradients)

        def back_through_loop(index: int, gradients: dict[int, Real]) -> None:
            name, (operand,), (loop, count) = terms[index]
            used = {operand, *(used for inner in bodies[loop] for used in terms[inner].operands)}
            sums = {outer: Variable(gradients.get(outer, tape.one * 0)) for outer in sorted(used - set(bodies[loop]))}
            seed = gradients[index] * (1 / count) if name == "mean" else gradients[index]
            for counter in span(count):
                forward(bodies[loop], counter)
                own = {operand: np.where(largest_at[index] == _real(counter, like), seed, 0) if name == "max" else seed}
                backward(bodies[loop], counter, own)
                for outer in sums.keys() & own.keys():
                    sums[outer].value += own[outer]
            gradients |= {outer: total.value for outer, total in sums.items() if outer in own}

        forward(outside, None)
        backward(outside, None, {result: tape.one})
        return tape.values[result]


def _real(counter: Any, like: Real) -> Real:
    return counter.astype(np.int32).astype(like.dtype)


def _table(numbers: tuple[float, ...], dtype: np.dtype) -> Pointer:
    """Constants in the code's own memory."""
    values = cgutils.create_constant_array(constant(0, dtype).llvm.type, [constant(x, dtype).llvm for x in numbers])
    name = builder().module.get_unique_name(f"constants{zlib.crc32(repr(numbers).encode())}")
    return Pointer(cgutils.global_constant(builder(), name, values), dtype)
