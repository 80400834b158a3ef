"""One batch's step, in the code being emitted: where its operands are, and which rows it has."""

from typing import Any

import numpy as np

from ..graph.layout import Segment
from ..graph.tensors import Parameter, Tensor
from ..staging import Pointer, Value, constant
from .block import Block, QuadMatrix, int32, padded
from .lowering import settings_of
from .records import read
from .schedule import StepSchedule, shared_stride


class StagedStep:
    def __init__(self, schedule: StepSchedule, block: Block, job: Any, traversal: Any, batch: Any) -> None:
        self.schedule, self.block, self.job, self.traversal = schedule, block, job, traversal
        self.geometry, self.tuning, self.dtype = schedule.geometry, schedule.tuning, schedule.dtype
        self.unroll = self.tuning.unroll * 4 // self.dtype.itemsize
        self.batch = batch.astype(np.int64)
        self.first = self.batch * traversal.batch_rows  # the position of the batch's first row
        is_last = self.batch + 1 == traversal.batches
        self.rows = int32(np.where(is_last, traversal.rows - self.first, traversal.batch_rows))
        self.state = state_of(schedule, block, job)

    @property
    def number(self) -> Any:
        """Among the job's steps."""
        return self.job.epoch * self.traversal.batches + self.batch

    def real(self, number: Any) -> Any:
        return number.astype(self.dtype) if isinstance(number, Value) else constant(number, self.dtype)

    def memory(self, address: Value) -> Pointer:
        return self.block.memory(address, self.dtype)

    def settings(self, name: str) -> list[Any]:
        numbers = self.memory(self.traversal.settings) + self.schedule.setting_starts[name]
        return [read(numbers, index) for index in range(len(settings_of(self.schedule.graph)[name]))]

    def parameter(self, parameter: Parameter) -> QuadMatrix:
        return _matrix(self.state, self.schedule.layout.segments[parameter.name])

    def transpose(self, parameter: Parameter) -> QuadMatrix | None:
        segment = self.schedule.layout.transposes.get(parameter.name)
        return segment and _matrix(self.state, segment)

    def moment(self, parameter: Parameter, index: int) -> QuadMatrix:
        layout = self.schedule.layout
        return _matrix(self.state + layout.size_with(index), layout.segments[parameter.name])

    def gradient(self, parameter: Parameter) -> QuadMatrix:
        return _matrix(self.memory(self.job.gradients), self.schedule.layout.segments[parameter.name])

    def tensor(self, tensor: Tensor) -> QuadMatrix:
        """All of its rows."""
        schedule = self.schedule
        if tensor in schedule.resident:
            return self.in_shared(tensor, schedule.resident[tensor])
        scratch, start = self.memory(self.traversal.scratch), schedule.statistics.get(tensor)
        start = schedule.scratch_start(tensor, self.traversal.capacity) if start is None else start
        return QuadMatrix(scratch + start, padded(tensor.width))

    def in_shared(self, tensor: Tensor, start: int) -> QuadMatrix:
        return QuadMatrix(self.block.shared(self.dtype) + start, shared_stride(tensor.width))

    def tally(self, loss: Value) -> None:
        """Adds to the loss, summed over rows. In float32, a long epoch's later steps would be rounded away."""
        block = self.block
        tallies = block.memory(self.traversal.tallies, np.float64)
        block.add(tallies + (block.index * block.threads + block.thread), loss.astype(np.float64))


def state_of(schedule: StepSchedule, block: Block, job: Any) -> Pointer:
    if schedule.geometry.state_size:
        return block.shared(schedule.dtype) + schedule.geometry.partials_size
    return block.memory(job.state, schedule.dtype)


def _matrix(data: Pointer, segment: Segment) -> QuadMatrix:
    return QuadMatrix(data + segment.start, segment.stride)
