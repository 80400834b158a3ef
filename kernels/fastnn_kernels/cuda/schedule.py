"""A step's operations in stages, and where each tensor lies.

Within a stage, blocks need nothing from each other. So a stage is one launch, or in a block that has a fit
to itself, one loop. Most networks have two: rows forward and back, and then the update.
"""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from ..formulas.losses import ELEMENTWISE_LOSSES
from ..graph import operations as ops
from ..graph import steps
from ..graph.tensors import Graph, Mode, Operation, Parameter, Tensor
from .block import QUAD, padded, quads
from .lowering import (
    ClippedUpdate,
    Lookup,
    RuleShape,
    RunningSums,
    StandardizeRowsSlope,
    StoredGradient,
    lowered,
    settings_of,
)
from .state import StateLayout, is_wide
from .tuning import GpuTuning

PRODUCTS = (ops.Linear, ops.LinearBackward)
ACROSS_A_ROW = (ops.Softmax, ops.SoftmaxBackward, ops.StandardizeRows, StandardizeRowsSlope)
GRADIENTS = (
    ops.WeightGradient,
    ops.EncodedGradient,
    ops.ColumnSums,
    ops.Row,
)  # each is emitted with the `Update` that reads it
ON_PARAMETERS = (steps.Update, steps.Penalize)
STATISTICS_ROWS = 3  # a result's two, and one to work in


class Geometry(NamedTuple):
    threads: int
    rows: int  # that a block takes at a time
    shared_size: int  # the most numbers that it can keep in shared memory
    alone: bool = False  # one block does every task of every stage
    whole: bool = False  # and its rows are the whole batch, so tensors stay in shared memory between stages
    state_size: int = 0  # if the state is in shared memory too

    @property
    def partials_size(self) -> int:
        """Shared memory starts with room for partial sums: a quad for each thread, or a tile of four."""
        return self.threads * QUAD * (1 if self.alone else QUAD)


@dataclass(frozen=True)
class StepShape:
    """Steps of one shape share their kernels."""

    graph: Graph = field(compare=False)
    layout: StateLayout = field(compare=False)
    signatures: tuple[str, str]  # of those two
    rule: RuleShape | None
    geometry: Geometry
    tuning: GpuTuning


@dataclass(eq=False)
class RowStage:
    """A task is some rows. A chain is one phase: any operation, and the elementwise ones that follow it."""

    chains: list[list[Tensor]]
    shared: dict[Tensor, int] = field(default_factory=dict)  # where its tensors start in shared memory


@dataclass(eq=False)
class ColumnStage:
    """A task is a tile of a parameter, or some columns, and sums over the whole batch."""

    operations: list[tuple[Tensor, Operation]]


@dataclass(eq=False)
class SumsStage:
    """Takes the running sums of a first layer that reads an encoded table."""

    result: Tensor
    product: ops.EncodedLinear


@dataclass(eq=False)
class NormStage:
    """Sums the squares of the stored gradients."""


@dataclass(eq=False)
class BlasStage:
    result: Tensor | Parameter  # for a parameter, its gradient
    product: Any


def shared_stride(width: int) -> int:
    """An odd number of quads spreads a column over the banks."""
    return QUAD * (quads(width) | 1)


class StepSchedule:
    def __init__(self, shape: StepShape) -> None:
        self.graph, self.layout, self.rule = shape.graph, shape.layout, shape.rule
        self.geometry, self.tuning, self.dtype = shape.geometry, shape.tuning, shape.graph.dtype
        self.operations = dict(pair for y, op in self.graph.operations.items() for pair in lowered(op, y, self.graph))
        settings = settings_of(self.graph)
        self.setting_starts = dict(zip(settings, accumulate(map(len, settings.values()), initial=0), strict=False))
        # Each row is taken this many times: once for each output, if that is what is differentiated.
        self.repeats = next((op.width for op in self.operations.values() if isinstance(op, steps.OneHot)), 1)

        self.stages: list[Any] = []
        for result, op in self.operations.items():
            if not isinstance(op, GRADIENTS + ON_PARAMETERS + (ops.Track,)):
                self._append(result, op)
        self._append_updates()

        # Batch norm's statistics of all the rows take a sweep over them for each layer, in batches.
        self.sweeps = (
            sum(op.spans_batch for op in self.operations.values()) if self.graph.mode == Mode.CALIBRATION else 1
        )

        # The scratch has a few rows for each sum over the batch, and then the batch's rows of each spilled tensor.
        self.statistics: dict[Tensor, int] = {}
        self.spilled: dict[Tensor, int] = {}
        self.statistics_size = self.row_size = 0
        self.shared_size = self.geometry.partials_size + self.geometry.state_size
        self._place()

    @property
    def stores_gradients(self) -> bool:
        return any(isinstance(op, StoredGradient) for op in self.operations.values()) or bool(
            self.rule and self.rule.clips
        )

    def runs_in(self, stage: Any, sweep: Any) -> Any:
        """A sweep goes as far as its own statistics, and leaves the earlier ones as they are."""
        if self.sweeps == 1:
            return sweep == 0
        earlier = sum(isinstance(each, ColumnStage) for each in self.stages[: self.stages.index(stage)])
        return sweep == earlier if isinstance(stage, ColumnStage) else sweep >= earlier

    def _append(self, result: Tensor, op: Operation) -> None:
        last = self.stages[-1] if self.stages else None
        if isinstance(op, RunningSums):
            self.stages.insert(0, SumsStage(result, op.product))
        elif op.spans_batch:
            self.stages.append(ColumnStage([(result, op)]))
        elif isinstance(op, PRODUCTS) and is_wide(op.weights, self.tuning):
            self.stages.append(BlasStage(result, op))
        elif isinstance(last, RowStage) and _is_elementwise(op) and last.chains[-1][0].width == result.width:
            last.chains[-1].append(result)
        elif isinstance(last, RowStage) and len(last.chains) < self.tuning.kernel_size:
            last.chains.append([result])
        else:
            self.stages.append(RowStage([[result]]))

    def _append_updates(self) -> None:
        """They come last, since the way back reads the parameters."""
        last: list[Any] = [pair for pair in self.operations.items() if isinstance(pair[1], ON_PARAMETERS)]
        for _, op in last:
            if (
                isinstance(op, steps.Update)
                and is_wide(op.parameter, self.tuning)
                and op.parameter.name not in self.graph.looked_up
            ):
                self.stages.append(BlasStage(op.parameter, self.operations[op.slope]))
                self.operations[op.slope] = StoredGradient()
        self._append_columns(last)
        if self.rule and self.rule.clips:
            self.stages.append(NormStage())
            self._append_columns([(result, ClippedUpdate(op.parameter)) for result, op in last if op.parameter.rate])

    def _append_columns(self, operations: list[Any]) -> None:
        size = self.tuning.kernel_size
        self.stages += [ColumnStage(operations[first : first + size]) for first in range(0, len(operations), size)]

    def _readers(self) -> dict[Tensor, set[Any]]:
        """The stages that read each tensor from memory. Within a chain it stays in registers."""
        readers: dict[Tensor, set[Any]] = {result: set() for result in self.operations}
        for stage in self.stages:
            if isinstance(stage, RowStage):
                read = [x for chain in stage.chains for y in chain for x in self.operations[y].inputs if x not in chain]
            elif isinstance(stage, ColumnStage):
                sums = [self.operations[op.slope] if isinstance(op, steps.Update) else op for _, op in stage.operations]
                read = [x for op in sums for x in op.inputs]
            else:
                read = stage.product.inputs if isinstance(stage, BlasStage) else []
            for tensor in read:
                readers[tensor].add(stage)
        return readers

    def _place(self) -> None:
        """A tensor goes to shared memory while there is room, and to the scratch for readers that need that."""
        geometry, readers, start = self.geometry, self._readers(), self.shared_size
        self.resident: dict[Tensor, int] = {}  # in shared memory for the whole step
        end = start
        for stage in self.stages:
            end = end if geometry.whole else start
            if isinstance(stage, BlasStage) and isinstance(stage.result, Tensor):
                self._spill(stage.result)
            for result in (y for chain in stage.chains for y in chain) if isinstance(stage, RowStage) else ():
                waiting, size = readers[result], geometry.rows * shared_stride(result.width)
                served = waiting if geometry.whole else waiting & {stage}
                if served and end + size <= geometry.shared_size:
                    (self.resident if geometry.whole else stage.shared)[result] = end
                    waiting, end = waiting - served, end + size
                if waiting:
                    self._spill(result)
            self.shared_size = max(self.shared_size, end)
        for result, op in self.operations.items():
            rows = op.product.encoding.table_rows if isinstance(op, RunningSums) else STATISTICS_ROWS * op.spans_batch
            if rows:
                self.statistics[result] = self.statistics_size
                self.statistics_size += rows * padded(result.width)

    def _spill(self, tensor: Tensor) -> None:
        self.spilled[tensor] = self.row_size
        self.row_size += padded(tensor.width)

    def scratch_start(self, tensor: Tensor, capacity: Any) -> Any:
        return capacity * self.spilled[tensor] + self.statistics_size


def _is_elementwise(op: Operation) -> bool:
    if isinstance(op, steps.Loss):
        return op.objective.formula in ELEMENTWISE_LOSSES
    return not isinstance(op, (*PRODUCTS, *ACROSS_A_ROW, Lookup))
