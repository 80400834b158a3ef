"""Tables on the device: the user's own, the converted copies that kernels read, and results that stay there."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..staging import Variable, constant, span, when
from .block import ALIGNMENT, Block, Kernel
from .device import Buffer, Device, Launch
from .devices import device_holding
from .records import Fields, read
from .tuning import ceiling

THREADS, SURVEY_THREADS = 256, 1 << 15


class TableJob(NamedTuple):
    """The kernels here work in float64."""

    table: int
    rows: int
    columns: int
    row_step: int  # in elements
    column_step: int
    target: int
    scaling: int = 0  # each column's offset, and then each one's factor
    subset: int = 0  # int32
    parts: int = 0


def _element(block: Block, job: Any, dtype: np.dtype, row: Any, column: Any) -> Any:
    return read(block.memory(job.table, dtype), row * job.row_step + column * job.column_step).astype(np.float64)


def convert(block: Block, job: Any, source: np.dtype, target: np.dtype, undo: bool) -> None:
    for index in block.spread(job.rows * job.columns):
        column = index % job.columns
        value = Variable(_element(block, job, source, index // job.columns, column))
        with when(job.scaling != 0):
            offset, factor = (read(block.memory(job.scaling, np.float64), i * job.columns + column) for i in range(2))
            value.value = value.value / factor + offset if undo else (value.value - offset) * factor
        block.memory(job.target, target)[index] = value.value.astype(target)


def survey(block: Block, job: Any, source: np.dtype) -> None:
    """For each of `parts` of each column: its first row's value, the sum and squares about that, and its extremes."""

    def value_at(position: Any, column: Any) -> Any:
        row = Variable(position)
        with when(job.subset != 0):
            row.value = read(block.memory(job.subset, np.int32), position).astype(np.int64)
        return _element(block, job, source, row.value, column)

    for index in block.spread(count := job.parts * job.columns):
        origin = value_at(0, column := index % job.columns)
        total, squares, low, high = (Variable(constant(start, np.float64)) for start in (0, 0, np.inf, -np.inf))
        for position in span(job.rows, job.parts, start=index // job.columns):
            value = value_at(position, column)
            total.value += value - origin
            squares.value += (value - origin) * (value - origin)
            low.value = np.minimum(value, low.value)
            high.value = np.maximum(np.where(value == value, value, np.inf), high.value)
        for place, result in enumerate((origin, total.value, squares.value, low.value, high.value)):
            block.memory(job.target, np.float64)[place * count + index] = result


@functools.cache
def table_kernel(emit: Callable[..., None], *variant: Any) -> Kernel:
    def body(block: Block, address: Any, _: Any) -> None:
        for _ in block.phase():
            emit(block, Fields.at(block, address, TableJob), *variant)

    return Kernel(emit.__name__, body, THREADS)


class DeviceTable:
    """A two-dimensional array in device memory, of any real dtype and strides. CuPy, PyTorch and JAX can take it."""

    def __init__(
        self, owner: Any, shape: tuple[int, ...], steps: tuple[int, int], dtype: np.dtype, address: int
    ) -> None:
        self.device: Device = owner.device if isinstance(owner, Buffer) else device_holding(address)
        self.shape, self.steps, self.address, self._owner = shape, steps, address, owner
        self.dtype = np.dtype(np.uint8) if dtype.kind == "b" else dtype

    @staticmethod
    def over(buffer: Buffer, rows: int, columns: int, by_column: bool = False) -> "DeviceTable":
        return DeviceTable(
            buffer, (rows, columns), (1, rows) if by_column else (columns, 1), buffer.dtype, buffer.address
        )

    @staticmethod
    def uploaded(device: Device, array: np.ndarray) -> "DeviceTable":
        native = array.dtype.newbyteorder("=")
        array = array.astype(np.float32 if native == np.float16 else native, copy=False)
        by_column, (rows, columns) = array.flags.f_contiguous and not array.flags.c_contiguous, array.shape
        return DeviceTable.over(Buffer.of(device, array.T if by_column else array), rows, columns, by_column)

    @staticmethod
    def borrowed(array: Any) -> "DeviceTable":
        """From anything with `__cuda_array_interface__`, such as a CuPy array or a PyTorch tensor."""
        interface = array.__cuda_array_interface__
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        steps: Any = tuple(stride // dtype.itemsize for stride in interface.get("strides") or ()) or (shape[1], 1)
        table = DeviceTable(array, shape, steps, dtype, interface["data"][0])
        with table.device:
            table.device.synchronize()  # whatever stream is writing it
        return table

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        strides = tuple(step * self.dtype.itemsize for step in self.steps)
        layout = {"shape": self.shape, "typestr": self.dtype.str, "strides": None if self._is_dense else strides}
        return {**layout, "data": (self.address, False), "stream": None, "version": 3}

    @property
    def _is_dense(self) -> bool:
        return self.steps == (self.shape[1], 1)

    def is_readable_as(self, dtype: np.dtype) -> bool:
        """By a network's kernels, with no copy."""
        return self.dtype == dtype and self._is_dense and self.address % ALIGNMENT == 0

    def copy_to_host(self) -> np.ndarray:
        with self.device:
            array, dense = np.empty(self.shape, self.dtype), self.converted(self.dtype, None)
            self.device.read(dense.address, array)
        return array

    def converted(
        self, dtype: np.dtype, scaling: tuple[np.ndarray, ...] | None, *, undo: bool = False
    ) -> "DeviceTable":
        """C-ordered, of `dtype`, and with each column mapped to (x − offset) × factor; or back from that."""
        if scaling is None and self.is_readable_as(dtype):
            return self
        rows, columns = self.shape
        with self.device:
            target = Buffer(self.device, rows * columns, dtype, exported=undo)
            numbers = Buffer.of(self.device, np.concatenate(scaling or [[]], dtype=np.float64))
            job = TableJob(self.address, rows, columns, *self.steps, target.address, numbers.address)
            self._run(table_kernel(convert, self.dtype, dtype, undo), job, target.size)
        return DeviceTable.over(target, rows, columns)

    def surveyed(self, subset: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """Each column's mean, variance, minimum and maximum. A NaN makes the maximum infinite."""
        rows, columns = self.shape[0] if subset is None else len(subset), self.shape[1]
        parts = max(1, min(rows // 16, SURVEY_THREADS // columns))
        with self.device:
            results = Buffer(self.device, 5 * parts * columns, np.float64)
            chosen = Buffer.of(self.device, np.array([] if subset is None else subset, np.int32))
            job = TableJob(self.address, rows, columns, *self.steps, results.address, 0, chosen.address, parts)
            self._run(table_kernel(survey, self.dtype), job, parts * columns)
            origins, totals, squares, lows, highs = results.read().reshape(5, parts, columns)
        with np.errstate(all="ignore"):
            gap = totals.sum(0) / rows
            return origins[0] + gap, np.maximum(squares.sum(0) / rows - gap * gap, 0), lows.min(0), highs.max(0)

    def _run(self, kernel: Kernel, job: TableJob, items: int) -> None:
        device = self.device
        record = Buffer.of(device, np.array(job, np.int64))
        device.load([kernel])
        device.launch(Launch(kernel, min(ceiling(items, THREADS), 8 * device.limits.processors), record.address))
