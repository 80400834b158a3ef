"""An expression: a list of steps as text, each a name, the numbers of earlier steps, and settings.

`lambda z: z + np.sin(z) ** 2` is ("z", "sin 0", "multiply 1 1", "add 0 2"). The last step is the result.
Every value is real: a comparison gives 0 or 1.
"""

import functools
import hashlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

MOST_STEPS, MOST_DEPTH, MOST_COLUMNS = 256, 64, 1500

# For each name, how many steps it takes.
ELEMENTWISE = {
    **dict.fromkeys(["negative", "absolute", "sign", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos"], 1),
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "power", "minimum", "maximum", "logaddexp"], 2),
    **dict.fromkeys(["less", "less_equal", "equal"], 2),
    "where": 3,
}
REDUCTIONS = ("sum", "mean", "max")
OF_ACTIVATIONS = ELEMENTWISE | {"z": 0, "constant": 0}
OF_LOSSES = ELEMENTWISE | {"output": 0, "y": 0, "constant": 0, "columns": 1, **dict.fromkeys(REDUCTIONS, 1)}


class Step(NamedTuple):
    name: str
    operands: tuple[int, ...]
    settings: Any  # a constant's values, one for each column or one for all; or the slice of "columns"


@dataclass(frozen=True)
class Expression:
    text: tuple[str, ...]
    is_loss: bool

    def __post_init__(self) -> None:
        if not 0 < len(self.text) <= MOST_STEPS:
            raise ValueError(f"a function has 1 to {MOST_STEPS} distinct operations, but this has {len(self.text)}")
        depths: list[int] = []
        for step in self.steps:
            depths.append(1 + max((depths[operand] for operand in step.operands), default=0))
        if max(depths) > MOST_DEPTH:
            raise ValueError(f"a function's operations nest at most {MOST_DEPTH} deep, but these nest {max(depths)}")

    @functools.cached_property
    def steps(self) -> list[Step]:
        return [self._parsed(line, position) for position, line in enumerate(self.text)]

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:24]

    def _parsed(self, line: str, position: int) -> Step:
        name, *words = line.split(" ", MOST_COLUMNS)
        count = (OF_LOSSES if self.is_loss else OF_ACTIVATIONS).get(name, -1)
        operands, words = tuple(map(int, words[: max(0, count)])), words[count:]
        settings: Any = None
        if name == "constant":
            settings = tuple(map(float, words))
            good = (len(words) == 1 or (self.is_loss and len(words) > 1)) and not any(map(math.isnan, settings))
        elif name == "columns" and len(words) == 3:
            settings = slice(*(None if word == "None" else int(word) for word in words))
            good = settings.step != 0
        else:
            good = not words and name != "columns"
        if not (good and len(operands) == count and all(0 <= operand < position for operand in operands)):
            raise ValueError(f"{line!r:.60} is not a step of {'a loss' if self.is_loss else 'an activation'}")
        return Step(name, operands, settings)

    def widths(self, outputs: int, targets: int) -> list[int]:
        """How many columns each of a loss's steps has."""
        widths: list[int] = []
        for name, operands, settings in self.steps:
            given = {widths[operand] for operand in operands}
            if name in ELEMENTWISE and len(given - {1}) > 1:
                cause = f"it has {name} of {' and '.join(map(str, sorted(given)))} columns"
            elif name == "columns" and not range(max(given))[settings]:
                cause = f"it takes columns [{settings.start}:{settings.stop}] of {max(given)}"
            else:
                own = {"output": outputs, "y": targets, **dict.fromkeys(REDUCTIONS, 1)}.get(name)
                widths.append(
                    own or (len(settings) if name == "constant" else len(range(max(given))[settings or slice(None)]))
                )
                continue
            raise ValueError(f"the loss does not fit {outputs} output(s) and {targets} column(s) of y: {cause}")
        return widths
