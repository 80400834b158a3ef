"""The operations of each stage, forward and back, with the scratch that they need."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from ..formulas.activations import ACTIVATIONS
from ..formulas.losses import ELEMENTWISE_LOSSES
from .layout import Layout, Segment, suits_dots
from .ops import NONE, Finish, Kind, Op, Operand, StatisticsRow, padded
from .stages import Affine, Elementwise, Form, Normalization, Objective, Softmax, Stage, at_inference

FEW_ROWS = 8  # that do not pay for transposing the weights

Mixing: TypeAlias = Affine | Softmax | Normalization


class Scratch:
    """The working memory of a program, as it is handed out. Positions count elements, and none is 0."""

    def __init__(self, stride: Callable[[int], int]) -> None:
        self.stride = stride  # of a row of so many columns
        self.one = stride(1)  # where whoever runs the program puts 1.0
        self.size = 2 * self.one

    def take(self, size: int) -> int:
        self.size += size
        return self.size - size

    def matrix(self, rows: int, columns: int) -> Operand:
        stride = self.stride(columns)
        return Operand(self.take(rows * stride), stride)


@dataclass
class Signal:
    """A chunk's rows between two stages that mix columns. Elementwise stages change it in place."""

    width: int
    values: Operand
    deltas: Operand
    # How deltas go back through the elementwise stages: their slopes are multiplied as they go forward.
    finish: Finish = Finish.NOTHING
    slopes: Operand = NONE


class Link(NamedTuple):
    """A stage that mixes columns, between its two signals."""

    stage: Mixing
    segments: tuple[Segment, ...]
    before: Signal
    after: Signal
    output: Operand  # where the stage writes
    statistics: Operand


class Mode(Enum):
    INFERENCE = auto()
    DERIVATIVES = auto()  # inference, and the way back to the inputs
    TRAINING = auto()


class Lowering:
    def __init__(self, layout: Layout, scratch: Scratch, chunk_rows: int, form: Form, mode: Mode) -> None:
        self.layout, self.scratch, self.chunk_rows, self.form = layout, scratch, chunk_rows, form
        self.training, self.goes_back = mode == Mode.TRAINING, mode != Mode.INFERENCE
        self.signal = Signal(layout.inputs, NONE if form.sparse else self._buffer(layout.inputs), NONE)
        self.links: list[Link] = []
        self.inputs = self.signal
        if mode == Mode.DERIVATIVES:
            self.inputs.deltas = self._buffer(layout.inputs)

    def gather(self) -> list[Op]:
        return [] if self.form.sparse else [Op(Kind.GATHER_FEATURES, self.signal.width, target=self.signal.values)]

    def scatter(self) -> list[Op]:
        return [Op(Kind.SCATTER, self.signal.width, source=self.signal.values)]

    def forward(self, start: int, stop: int) -> list[Op]:
        """Through `layout.stages[start:stop]`."""
        stages = [stage if self.training else at_inference(stage) for stage in self.layout.stages[start:stop]]
        pending = [pair for pair in zip(stages, self.layout.segments[start:stop], strict=True) if pair[0]]
        ops: list[Op] = []
        while pending:
            stage, segments = pending.pop(0)
            match stage:
                case Affine():
                    rectified = _is_lone_relu([following for following, _ in pending[:2]])
                    ops.append(self._affine(stage, segments, rectified))
                    del pending[:rectified]
                case Elementwise():
                    ops.append(self._elementwise(stage))
                case Softmax():
                    link = self._link(stage, segments)
                    ops.append(Op(Kind.SOFTMAX, stage.width, source=link.before.values, target=link.output))
                case Normalization():
                    ops += self._normalization(stage, segments)
        return ops

    def loss(self, objective: Objective) -> list[Op]:
        signal = self.signal
        op = Op(Kind.CROSS_ENTROPY, signal.width, source=signal.values, deltas=signal.deltas)
        op = op._replace(
            settings=padded(objective.settings), output_weight=objective.output_weight, reported=objective.reported
        )
        if objective.formula != "cross_entropy":
            op = op._replace(kind=Kind.LOSS, formula=list(ELEMENTWISE_LOSSES).index(objective.formula))
        if not self.training:
            op = op._replace(deltas=self._buffer(signal.width))
        if self.form.labels:
            return [op]
        targets = self._buffer(signal.width)
        return [Op(Kind.GATHER_TARGETS, signal.width, target=targets), op._replace(target=targets)]

    def backward(self) -> Iterator[Op]:
        """From the last deltas back to the first stage that has parameters; or, if not training, to the inputs."""
        first = next(index for index, link in enumerate(self.links) if link.segments) if self.training else -1
        yield from _finish(self.signal)
        for index in reversed(range(max(0, first), len(self.links))):
            stage, segments, before, after, output, _ = self.links[index]
            if isinstance(stage, Normalization):
                op = self._normalize(Kind.NORM_GRADIENT, self.links[index])._replace(deltas=after.deltas)
                if self.training:
                    yield op
                if index > first:
                    yield op._replace(kind=Kind.NORMALIZE_BACKWARD, target=before.deltas)
                    yield from _finish(before)
            elif isinstance(stage, Softmax):
                yield Op(Kind.SOFTMAX_BACKWARD, stage.width, source=output, deltas=after.deltas, target=before.deltas)
                yield from _finish(before)
            elif index > first:
                by_unit = not segments[0].transposed
                few = self.chunk_rows <= FEW_ROWS or suits_dots(stage.width, stage.inputs, self.layout.dtype)
                yield Op(
                    Kind.DOTS if by_unit and few else Kind.PRODUCT,
                    transposed=by_unit,
                    columns=stage.inputs,
                    depth=stage.width,
                    source=after.deltas,
                    weights=self.parameter(segments[0]),
                    finish=before.finish,
                    slopes=before.slopes,
                    target=before.deltas,
                )

    def parameter(self, segment: Segment) -> Operand:
        return Operand(segment.start, segment.stride)

    def _affine(self, stage: Affine, segments: tuple[Segment, ...], rectified: bool) -> Op:
        link = self._link(stage, segments)
        if rectified:
            link.after.finish, link.after.slopes = Finish.MASK, link.after.values
        dense = Kind.DOTS if segments[0].transposed else Kind.PRODUCT
        return Op(
            Kind.SPARSE_PRODUCT if link.before.values == NONE else dense,
            transposed=segments[0].transposed,
            columns=stage.width,
            depth=stage.inputs,
            source=link.before.values,
            weights=self.parameter(segments[0]),
            bias=self.parameter(segments[1])._replace(stride=0) if stage.bias else NONE,
            finish=Finish.RECTIFY if rectified else Finish.NOTHING,
            target=link.after.values,
        )

    def _elementwise(self, stage: Elementwise) -> Op:
        signal = self.signal
        op = Op(Kind.ACTIVATE, stage.width, source=signal.values, finish=signal.finish, layer=stage.layer)
        if self.links and isinstance(self.links[-1].stage, Softmax) and signal.values == self.links[-1].output:
            signal.values = self._buffer(stage.width)  # the way back needs the softmax's own output
        if signal.deltas == NONE:
            op = op._replace(finish=Finish.NOTHING)
        elif signal.finish == Finish.NOTHING:
            signal.finish, signal.slopes = Finish.MULTIPLY, self._buffer(stage.width)
        return op._replace(
            formula=list(ACTIVATIONS).index(stage.formula),
            settings=padded(stage.settings),
            target=signal.values,
            slopes=signal.slopes if self.goes_back else NONE,
        )

    def _normalization(self, stage: Normalization, segments: tuple[Segment, ...]) -> list[Op]:
        statistics = self._buffer(stage.width, len(StatisticsRow)) if self.training else NONE
        link = self._link(stage, segments, statistics)
        normalize = self._normalize(Kind.NORMALIZE, link)._replace(target=link.after.values)
        return [self._normalize(Kind.MOMENTS, link), normalize] if self.training else [normalize]

    def _normalize(self, kind: Kind, link: Link) -> Op:
        assert isinstance(link.stage, Normalization)
        return Op(
            kind,
            link.stage.width,
            source=link.before.values,
            weights=self.parameter(link.segments[0]),
            statistics=link.statistics,
            settings=padded((link.stage.epsilon,)),
        )

    def _link(self, stage: Mixing, segments: tuple[Segment, ...], statistics: Operand = NONE) -> Link:
        before, output = self.signal, self._buffer(stage.width)
        self.signal = Signal(stage.width, output, self._buffer(stage.width) if self.goes_back else NONE)
        self.links.append(Link(stage, segments, before, self.signal, output, statistics))
        return self.links[-1]

    def _buffer(self, width: int, rows: int | None = None) -> Operand:
        return self.scratch.matrix(rows or self.chunk_rows, width)


def _is_lone_relu(stages: Sequence[Stage | None]) -> bool:
    """Whether these begin with a ReLU whose output nothing overwrites, and so can give its slope."""
    formulas = [stage.formula if isinstance(stage, Elementwise) else None for stage in stages]
    return formulas in (["relu"], ["relu", None])


def _finish(signal: Signal) -> Iterator[Op]:
    if signal.finish != Finish.NOTHING:
        yield Op(Kind.FINISH, signal.width, finish=signal.finish, slopes=signal.slopes, target=signal.deltas)
