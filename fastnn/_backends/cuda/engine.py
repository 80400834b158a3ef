"""A network's state on the GPU. While it trains, that is the truth, and the host's arrays wait for `release`."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnn_kernels.cuda import fitting
from fastnn_kernels.cuda.device import Buffer, Device
from fastnn_kernels.cuda.devices import device_at
from fastnn_kernels.cuda.methods import Method
from fastnn_kernels.cuda.records import assign
from fastnn_kernels.cuda.state import StateLayout
from fastnn_kernels.cuda.tuning import GpuTuning
from fastnn_kernels.formulas.stopping import LIVE, SLOTS
from fastnn_kernels.graph.tensors import Tensor

from ..._architecture import Architecture
from ..._ranks import Ranks
from .. import protocol
from ..loop import Loop, Request
from ..protocol import Dataset, Plan, Report, Run
from .session import SEARCH_UPLOADS, Session, Uploads

TUNING = GpuTuning()
PRECISIONS = ("tf32", "bfloat16")
LEAST_SEARCH = 4  # fewer fits than this are faster with the whole GPU each
MOST_AT_ONCE = 512  # fits
LEAST_FREE_SHARE = 0.5  # of the GPU's memory, below which no more fits start


def _device(name: str) -> Device:
    return device_at(int(name.partition(":")[2] or 0))


class Backend(protocol.Backend):
    def __init__(self, architecture: Architecture, parameters: np.ndarray, device: str) -> None:
        super().__init__(architecture, parameters, device)
        self.device, self.layout = _device(device), StateLayout.for_training(architecture.training, TUNING)
        self.method = Method(self.layout, TUNING, self.device.limits)
        with self.device:
            self.memory = Buffer(self.device, self.layout.capacity, self.layout.dtype)
        self.is_ahead = False  # whether the device holds the truth
        self._optimizer: Any = None  # whose moments it then holds, if any

    @staticmethod
    def check_device(device: str) -> None:
        _device(device)

    @staticmethod
    def check_precision(precision: str) -> None:
        if precision not in PRECISIONS:
            protocol.Backend.check_precision(precision)

    @staticmethod
    def share_out(
        starts: Sequence[Callable[[], Run]],
        complete: Callable[[list[Run], int | None], None],
        threads: int | None,
        cancel: Callable[[], None],
    ) -> None:
        waiting, uploads = deque(starts), Uploads(is_search=len(starts) >= LEAST_SEARCH)
        token = SEARCH_UPLOADS.set(uploads)
        try:
            while waiting:
                wave = [waiting.popleft()()]
                while waiting and len(wave) < MOST_AT_ONCE and uploads.free_share() > LEAST_FREE_SHARE:
                    wave.append(waiting.popleft()())
                complete(wave, threads)
        finally:
            SEARCH_UPLOADS.reset(token)

    def open(self, data: Dataset, beside: Any = None) -> Session:
        return Session(self, data, beside)

    def loop(self, ranks: Ranks) -> Loop:
        return DeviceLoop(self)

    def predict_on_device(self, data: Dataset, output: Tensor) -> tuple[Any, bool]:
        with self.device:
            table, loss = self.open(data).infer_on_device(output, None, exported=True)
            if data.target_scaling:
                table = table.converted(np.dtype(np.float64), data.target_scaling, undo=True)
                self.device.synchronize()  # so that any stream may read it
        return table, bool(np.isnan(loss))

    def current(self) -> np.ndarray:
        with self.device:
            return self.parameters_at(self.memory, 0) if self.is_ahead else self.parameters

    def parameters_at(self, buffer: Buffer, start: int) -> np.ndarray:
        """In the host's layout."""
        with self.device:
            self.layout.unpack(
                buffer.read(self.layout.parameter_size, start), parameters := np.zeros_like(self.parameters)
            )
        return parameters

    def release(self) -> None:
        with self.device:
            if self.is_ahead:
                moments = self._optimizer.moments if self._optimizer else ()
                self.layout.unpack(self.memory.read(self.layout.size_with(len(moments))), self.parameters, moments)
                self.is_ahead, self._optimizer = False, None

    def upload(self) -> None:
        """Makes the device's parameters current."""
        if not self.is_ahead:
            self.memory.write(self.layout.packed(self.parameters))

    def take_over(self, optimizer: Any = None) -> None:
        """Makes the device's state the truth, with the moments of an optimizer's state if one is given."""
        if not self.is_ahead or optimizer not in (None, self._optimizer):
            self.release()
            self.memory.write(self.layout.packed(self.parameters, optimizer.moments if optimizer else ()))
            self.is_ahead, self._optimizer = True, optimizer


class DeviceLoop(Loop):
    """Whole epochs run on the device, with all that is decided between them. The copies of the state stay there."""

    backend: Backend

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._capacity = backend.layout.capacity
        with backend.device:
            self._copies = Buffer(backend.device, SLOTS * self._capacity, backend.layout.dtype)
        self._counters: dict[int, Any] = {}  # of each slot

    @classmethod
    def advance(cls, requests: Sequence[Request], threads: int | None) -> None:
        by_device = defaultdict(list)
        for loop, plan, report in requests:
            assert isinstance(loop, DeviceLoop)
            by_device[loop.backend.device].append(loop.request(plan, report))
        for together in by_device.values():
            fitting.advance(together)

    def request(self, plan: Plan, report: Report) -> fitting.EpochRequest:
        counters, stopping = self.state.counters, self.stopping
        first, self.losses = _copy(counters), np.zeros((plan.epochs, 2))

        def counted(target: Any, epochs: int) -> Any:
            target.steps, target.epochs = first.steps + epochs * plan.batches, first.epochs + epochs
            return target

        def receive(job: Any, losses: np.ndarray) -> None:
            self.losses = losses
            self._counters |= {slot: counted(_copy(first), epochs) for slot, epochs in enumerate(job.saved) if epochs}
            counted(counters, job.epoch)
            assign(stopping, job.stopping)

        others = self.calibration if self.calibrates else None, self.measuring
        return self.training.request(plan, self.state, stopping, receive, report, *others, self._copies.address)

    def save(self, slot: int) -> None:
        self._move(self._copies.at(slot * self._capacity), self.backend.memory.address)
        self._counters[slot] = _copy(self.state.counters)

    def restore(self, slot: int) -> None:
        self._move(self.backend.memory.address, self._copies.at(slot * self._capacity))
        assign(self.state.counters, self._counters[slot])

    def _move(self, target: int, source: int) -> None:
        with self.backend.device:
            self.backend.take_over(self.state)
            self.backend.device.copy(target, source, self._capacity * self._copies.dtype.itemsize)

    def parameters_in(self, slot: int) -> np.ndarray:
        return (
            self.backend.current() if slot == LIVE else self.backend.parameters_at(self._copies, slot * self._capacity)
        )


def _copy(record: Any) -> Any:
    return type(record).from_buffer_copy(record)
