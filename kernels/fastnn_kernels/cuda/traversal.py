"""The host's side of one graph's way through some rows: its memory, its record and its launches."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..formulas.stopping import LIVE
from ..graph import operations as ops
from ..graph.tensors import Parameter, Tensor
from ..memory import structure
from .block import Kernel, padded
from .device import BlasMatrix, Buffer, Device, Gemm, Launch
from .kernels import KINDS, epoch_kernels, schedule_for, stage_kernels
from .lowering import settings_of
from .records import DeviceJob, Totals, Traversal
from .schedule import BlasStage, StepShape
from .tuning import ceiling
from .update import NORM_BLOCKS

BLOCKS_A_PROCESSOR = 4  # beyond this, a block takes several tasks
# Outside training, rows are cut into batches with at most this scratch, and rows × parameters.
MOST_SCRATCH, MOST_WORK = 1 << 24, 1 << 37
MOST_BLOCK_ROWS = 2048  # of those batches in one block, since hundreds of fits may each have a scratch


class DeviceRows(NamedTuple):
    """The addresses of a dataset's arrays, or 0 for those that it lacks."""

    rows: int
    features: int
    targets: int = 0
    weights: int = 0
    entries: int = 0


class Traverser:
    def __init__(
        self, device: Device, name: str, shape: StepShape, rows: DeviceRows, cut: tuple[int, int] | None = None
    ) -> None:
        """`name` is its field of the job. `cut` has the number of batches and their rows, where those matter."""
        self.device, self.name, self.shape, self.schedule = device, name, shape, schedule_for(shape)
        schedule, self.data, self.rows = self.schedule, rows, rows.rows * self.schedule.repeats
        most = max(1, min(MOST_SCRATCH // max(1, schedule.row_size), MOST_WORK // max(1, shape.layout.parameter_size)))
        most = min(most, self.rows, MOST_BLOCK_ROWS if shape.geometry.alone else most)
        self.batches, self.batch_rows = cut or (ceiling(self.rows, most), most)
        self.largest = max(self.batch_rows, self.rows_of(self.batches - 1))
        self.capacity = ceiling(self.largest, shape.geometry.rows) * shape.geometry.rows
        if self.capacity * max((padded(tensor.width) for tensor in schedule.spilled), default=1) >= 2**31:
            raise ValueError(
                f'on device="cuda" a layer holds fewer than 2**31 values at once, and {self.largest:,} rows '
                'give more; use a smaller batch, or device="cpu"'
            )
        self.scratch = Buffer(device, schedule.statistics_size + self.capacity * schedule.row_size, schedule.dtype)
        self.settings = [number for numbers in settings_of(shape.graph).values() for number in numbers]

    def rows_of(self, batch: int) -> int:
        return self.rows - batch * self.batch_rows if batch == self.batches - 1 else self.batch_rows

    def record(self, settings: int, tallies: int, outputs: int = 0, order: int = 0) -> Traversal:
        data, sizes = self.data, (self.rows, self.batches, self.batch_rows)
        scratch = self.scratch.address, self.capacity
        return Traversal(*data[1:4], order or data.entries, *sizes, *scratch, settings, tallies, outputs)

    @functools.cached_property
    def kernels(self) -> dict[Any, Kernel]:
        return stage_kernels(self.schedule, self.name)

    @functools.cached_property
    def blocks(self) -> dict[Any, int]:
        """Of each stage's launch. A smaller batch leaves some idle."""
        most = max(NORM_BLOCKS, BLOCKS_A_PROCESSOR * self.device.limits.processors)
        return {
            stage: min(KINDS[type(stage)].tasks(stage, self.schedule, self.largest), most) for stage in self.kernels
        }

    def launch(
        self, job: Any, address: int, number: int, rows: int, precision: str | None = None, sweep: int = 0
    ) -> None:
        """One batch of `rows`, for the `job` that is at `address` on the device."""
        for stage in (stage for stage in self.schedule.stages if self.schedule.runs_in(stage, sweep)):
            if isinstance(stage, BlasStage):
                self.device.gemm(self._gemm(stage, job, rows, precision))
            else:
                self.device.launch(Launch(self.kernels[stage], self.blocks[stage], address, number))

    def launch_all(self, job: Any, address: int, between: Callable[[], Any] = lambda: None) -> None:
        for turn, (sweep, batch) in enumerate(itertools.product(range(self.schedule.sweeps), range(self.batches))):
            if turn:
                between()
            self.launch(job, address, batch, self.rows_of(batch), sweep=sweep)

    def _gemm(self, stage: BlasStage, job: Any, rows: int, precision: str | None) -> Gemm:
        """It includes the padding, which therefore stays zero."""
        schedule, op = self.schedule, stage.product

        def matrix(operand: Tensor | Parameter, transposed: bool = False, base: int = job.state) -> BlasMatrix:
            if isinstance(operand, Tensor):
                start = schedule.scratch_start(operand, self.capacity)
                return BlasMatrix(self.scratch.at(start), padded(operand.width), transposed)
            segment = schedule.layout.segments[operand.name]
            return BlasMatrix(base + segment.start * schedule.dtype.itemsize, segment.stride, transposed)

        if isinstance(op, ops.WeightGradient):
            sizes, factors = (padded(op.x.width), padded(op.dy.width), rows), (matrix(op.x, True), matrix(op.dy))
        else:
            (x,), backward = op.inputs, isinstance(op, ops.LinearBackward)
            sizes, factors = (rows, padded(op.width), padded(x.width)), (matrix(x), matrix(op.weights, backward))
        return Gemm(schedule.dtype, precision, *sizes, *factors, matrix(stage.result, base=job.gradients))


def new_job(state: int) -> Any:
    return structure(DeviceJob)(state=state, slot=LIVE)


def job_bytes(jobs: Any) -> np.ndarray:
    return np.frombuffer(jobs, np.uint8).copy()


def traverse_once(device: Device, name: str, shape: StepShape, rows: DeviceRows, state: int, outputs: int = 0) -> float:
    """Inference or calibration, outside a fit. Returns the loss, summed over the rows."""
    traverser, threads = Traverser(device, name, shape, rows), shape.geometry.threads
    blocks, collect = max(traverser.blocks.values()), epoch_kernels(shape.graph.dtype, threads).collect
    settings = Buffer.of(device, np.array(traverser.settings, shape.graph.dtype))
    tallies, totals = Buffer(device, blocks * threads, np.float64).cleared(), len(Totals._fields)
    results, job = Buffer(device, blocks * totals, np.float64), new_job(state)
    setattr(job, name, traverser.record(settings.address, tallies.address, outputs))
    job.totals = results.address
    record = Buffer.of(device, job_bytes(job))
    device.load([*traverser.kernels.values(), collect])
    traverser.launch_all(job, record.address, lambda: record.read(1))  # waits, so that Ctrl-C finds little queued
    device.launch(Launch(collect, blocks, record.address))
    with np.errstate(all="ignore"):
        return float(Totals(*results.read().reshape(blocks, totals).sum(0)).measuring)
