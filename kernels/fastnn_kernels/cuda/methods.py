"""Which method a network gets, and the sizes of its blocks."""

import functools
from typing import NamedTuple

from ..formulas.updates import RULES, moment_count
from ..graph.tensors import Graph
from .block import QUAD, padded
from .kernels import KEPT_SHAPES, schedule_for
from .lowering import RuleShape, signature_of
from .schedule import Geometry, StepShape
from .state import StateLayout, is_wide
from .tuning import GpuTuning, Limits, ceiling, power_of_two

LEAST_FIT_THREADS, OFF_CHIP_THREADS = 128, 256
MOST_WHOLE_ROWS = 256  # of a batch that one block takes at once
FIT_ROWS = 32  # that it takes at a time, otherwise
INFERENCE_ROWS = 8  # to a block, whatever their number, so that a network's predictions compile once


class Method(NamedTuple):
    """Makes the shapes of one network's steps, for one device."""

    layout: StateLayout
    tuning: GpuTuning
    limits: Limits

    def shape(self, graph: Graph, rule: RuleShape | None, geometry: Geometry) -> StepShape:
        return StepShape(graph, self.layout, (signature_of(graph), self.layout.signature), rule, geometry, self.tuning)

    @property
    def shared_size(self) -> int:
        return self.limits.shared_bytes // self.layout.dtype.itemsize

    def in_stages(self, graph: Graph, rule: RuleShape | None = None, batch_rows: int | None = None) -> StepShape:
        """For a launch a stage. Without `batch_rows`, for any number of rows."""
        tuning, rows = self.tuning, INFERENCE_ROWS
        if batch_rows:
            # Between cuBLAS's products a block has little to do with a row, so more blocks share them.
            blocks = tuning.row_blocks * (QUAD if self.has_wide_layer(graph) else 1)
            rows = min(power_of_two(ceiling(batch_rows, blocks)), tuning.most_rows)
        return self.shape(graph, rule, Geometry(tuning.stage_threads, rows, self.shared_size))

    def has_wide_layer(self, graph: Graph) -> bool:
        return any(is_wide(parameter, self.tuning) for parameter in graph.parameters)

    def in_one_block(self, graph: Graph, rule: RuleShape, batch_rows: int) -> StepShape | None:
        """With its state in shared memory, if its tensors leave room. None if the kernel would be too large."""
        if self.has_wide_layer(graph):
            return None
        whole = batch_rows <= MOST_WHOLE_ROWS
        rows = FIT_ROWS if not whole else batch_rows if batch_rows <= 2 else padded(batch_rows)
        most = self.tuning.fit_threads * 4 // self.layout.dtype.itemsize
        tiles = max(rows * _widest(graph) // (QUAD * self.tuning.fit_tile_rows), self.layout.parameter_size // QUAD**2)
        threads = max(min(max(LEAST_FIT_THREADS, power_of_two(tiles)), most), power_of_two(rows))
        geometry = Geometry(threads, rows, self.shared_size, alone=True, whole=whole)
        schedule = schedule_for(self.shape(graph, rule, geometry))
        if len(schedule.operations) > self.tuning.fit_size:
            return None
        state_size = self.layout.size_with(moment_count(RULES[rule.formula]))
        if schedule.shared_size + state_size <= self.shared_size:
            return self.shape(graph, rule, geometry._replace(state_size=state_size))
        # Addresses in global memory take more registers, which only half as many threads can have.
        return self.shape(graph, rule, geometry._replace(threads=min(threads, OFF_CHIP_THREADS)))

    def beside(self, training: StepShape, graph: Graph) -> StepShape:
        """For what follows an epoch, in the block that trains."""
        return self.shape(graph, None, training.geometry._replace(rows=FIT_ROWS, whole=False))


@functools.lru_cache(KEPT_SHAPES)
def _widest(graph: Graph) -> int:
    return max(result.width for result in graph.operations)
