"""A network's state on the GPU. While it trains, that is the truth, and the host's arrays wait for `release`."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fastnn_kernels.cuda import launches
from fastnn_kernels.cuda.program import Purpose, program_for
from fastnn_kernels.cuda.running import DeviceWorkspace
from fastnn_kernels.cuda.runtime import Buffer, free_share, limits
from fastnn_kernels.cuda.state import StateLayout, is_wide
from fastnn_kernels.formulas.stopping import LIVE, SLOTS
from fastnn_kernels.memory import LINE_BYTES

from ..._architecture import Architecture
from ..._ranks import Ranks
from .. import protocol
from ..loop import Loop, Request
from ..protocol import Dataset, Run
from .session import CROWD_UPLOADS, LOCK, Order, Session, Uploads, run_orders

KEPT_WORKSPACES = 6
# Rows × parameters of a step, up to which one block is fastest: for a lone fit, and for one of many.
LONE_BLOCK_WORK = 1 << 17
CROWD_BLOCK_WORK = 1 << 24
CROWD = 4  # fewer fits than this are faster with the whole GPU each
FITS_A_PROCESSOR = 4
LEAST_FREE_SHARE = 0.5  # of the GPU's memory, below which no more fits start


class Backend(protocol.Backend):
    def __init__(self, architecture: Architecture, parameters: np.ndarray, device: str) -> None:
        super().__init__(architecture, parameters, device)
        if {"Add", "StandardizeRows"} & {type(op).__name__ for op in architecture.training.operations.values()}:
            raise ValueError('Residual and LayerNorm do not run on device="cuda"; use device="cpu"')
        self.layout = layout = architecture.layout
        self.places = StateLayout(layout)
        self.capacity = self.places.size + 2 * layout.size
        self.memory = Buffer(2 * self.capacity, layout.dtype)  # and after the state, a copy that each pass makes
        self.state, self.saved = self.memory.address, self.memory.address + self.capacity * layout.dtype.itemsize
        self.trained: Any = None  # the optimizer's state, while the device holds the truth
        self._workspaces: dict[Hashable, DeviceWorkspace] = {}

    @staticmethod
    def share_out(
        starts: Sequence[Callable[[], Run]],
        complete: Callable[[list[Run], int | None], None],
        threads: int | None,
        cancel: Callable[[], None],
    ) -> None:
        waiting, token = deque(starts), CROWD_UPLOADS.set(Uploads(crowded=len(starts) >= CROWD))
        try:
            while waiting:
                wave = [waiting.popleft()()]
                while (
                    waiting and len(wave) < FITS_A_PROCESSOR * limits().processors and free_share() > LEAST_FREE_SHARE
                ):
                    wave.append(waiting.popleft()())
                complete(wave, threads)
        finally:
            CROWD_UPLOADS.reset(token)

    def open(self, data: Dataset, beside: Any = None) -> Session:
        return Session(self, data, beside)

    def loop(self, ranks: Ranks) -> Loop:
        return DeviceLoop(self)

    def current(self) -> np.ndarray:
        with LOCK:
            return self.parameters if self.trained is None else self.memory.read(self.layout.size)

    def release(self) -> None:
        with LOCK:
            if self.trained is not None:
                moments = self.trained.moments
                state = self.memory.read(self.places.size + moments.size)
                self.parameters[...], moments[...] = (
                    state[: self.layout.size],
                    state[self.places.size :].reshape(moments.shape),
                )
                self.trained = None

    def upload(self, trained: Any) -> None:
        """Makes the device's state current: for training, given the optimizer's state, and otherwise for inference."""
        if self.trained is None or trained not in (None, self.trained):
            self.release()
            self.memory.write(self.places.packed(self.parameters, trained.moments if trained else self.parameters[:0]))
            self.trained = trained

    def workspace(self, purpose: Purpose, moments: int, crowded: bool) -> DeviceWorkspace:
        work = self.layout.size * (purpose.batch_rows or 1)
        limit = CROWD_BLOCK_WORK if crowded else LONE_BLOCK_WORK if purpose.batch_rows else 0
        wide = any(is_wide(segment.rows, segment.columns) for segment in self.layout.segments.values())
        key = (purpose, work <= limit and not wide, moments)
        if key not in self._workspaces:
            if len(self._workspaces) == KEPT_WORKSPACES:
                del self._workspaces[next(iter(self._workspaces))]
            program = program_for(*key[:2], limits())
            self._workspaces[key] = DeviceWorkspace(program, self.places.size + moments * self.layout.size)
        return self._workspaces[key]


class DeviceLoop(Loop):
    """Many runs in step, with one launch for all that are alike. Copies of their state stay on the device."""

    backend: Backend

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._copies = [Buffer(backend.capacity, backend.layout.dtype) for _ in range(SLOTS)]
        self._counters: dict[int, Any] = {}

    @classmethod
    def epoch(cls, requests: Sequence[Request], threads: int | None) -> list[tuple[float, bool, float]]:
        report = requests[0][2] if len(requests) == 1 else lambda fraction: None
        with LOCK:
            trained = _together([loop.training.training_order(plan, loop.state) for loop, plan, _ in requests], report)
            _together([loop.calibration.calibration_order() for loop, _, _ in requests if loop.calibrates])
            orders = [
                loop.measuring.inference_order(None, plan.objective) for loop, plan, _ in requests if loop.measuring
            ]
            losses = iter(_together(orders))
        for *_, report in requests:
            report(1.0)
        measured = [next(losses)[1] + loop.backend.penalty() if loop.measuring else 0.0 for loop, _, _ in requests]
        return [(loss, finite, after) for (loss, finite), after in zip(trained, measured, strict=True)]

    def _copy(self, target: int, source: int) -> None:
        size, zero = self.backend.places.size + self.state.moments.size, self.backend.layout.dtype.type(0)
        with LOCK:
            launches.restore(limits().processors, limits().block_threads, target, source, size, zero)

    def save(self, slot: int) -> None:
        with LOCK:
            self.backend.upload(self.state)
        self._copy(self._copies[slot].address, self.backend.state)
        self._counters[slot] = self.state.buffer[: LINE_BYTES // self.state.buffer.itemsize].copy()

    def restore(self, slot: int) -> None:
        with LOCK:
            self.backend.upload(self.state)
        self.state.buffer[: len(self._counters[slot])] = self._counters[slot]
        self._copy(self.backend.state, self._copies[slot].address)

    def parameters_in(self, slot: int) -> np.ndarray:
        with LOCK:
            return self.backend.current() if slot == LIVE else self._copies[slot].read(self.backend.layout.size)


def _together(orders: Sequence[Order], report: Callable[[float], None] = lambda fraction: None) -> list[Any]:
    groups, answers = defaultdict(list), dict[int, Any]()
    for index, order in enumerate(orders):
        program = order.workspace.program
        groups[(program.dtype, order.workspace.on_chip) if program.in_one_block else index].append(index)
    for group in groups.values():
        answers.update(zip(group, run_orders([orders[index] for index in group], report), strict=True))
    return [answers[index] for index in range(len(orders))]
