"""Whole fits on a device. The host gives them out in slices, between which it sees their progress and Ctrl-C."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..formulas.hashing import shuffle_grid
from ..formulas.stopping import Verdict
from ..formulas.updates import RULES, moment_count
from ..graph.steps import Rule
from ..memory import structure
from .block import Kernel
from .device import Buffer, Device, Launch
from .kernels import JOB_BYTES, epoch_kernels, fit_kernel
from .records import DeviceJob, Totals, assign, rule_numbers
from .traversal import Traverser, job_bytes, new_job
from .update import NORM_BLOCKS

# Rough speeds, which only size the slices: a step's least time, and rows × parameters a second.
STEP_SECONDS, BLOCK_SPEED, GPU_SPEED = 5e-6, 4e10, 2e12


class DeviceFit:
    """What a run keeps on the device, for as long as its graphs and its batches stay the same."""

    def __init__(self, traversers: Sequence[Traverser], state: int, slots: int, precision: str | None) -> None:
        """The first traverser trains, and the others follow each epoch."""
        self.traversers, self.training, self.precision = traversers, traversers[0], precision
        self.device, shape = self.training.device, self.training.shape
        assert shape.rule is not None
        self.dtype, self.tuning, self.threads = shape.graph.dtype, shape.tuning, shape.geometry.threads
        self.kernel = fit_kernel(*((each.name, each.shape) for each in traversers)) if shape.geometry.alone else None
        self.blocks = 1 if self.kernel else max(max(each.blocks.values()) for each in traversers)

        tallies, stores = self.blocks * self.threads, self.training.schedule.stores_gradients
        self._sums = Buffer(self.device, 2 * tallies + self.blocks * len(Totals._fields) + NORM_BLOCKS, np.float64)
        self._tallies = {"training": self._sums.address, "calibration": 0, "measuring": self._sums.at(tallies)}
        self._gradients = Buffer(self.device, shape.layout.parameter_size * stores, self.dtype).cleared()
        self._order: Buffer | None = None
        self.template = job = new_job(state)
        job.totals, job.squares = self._sums.at(2 * tallies), self._sums.at(self._sums.size - NORM_BLOCKS)
        job.gradients, job.blocks, job.slots, job.slot_size = (
            self._gradients.address,
            self.blocks,
            slots,
            shape.layout.capacity,
        )
        job.state_size = shape.layout.size_with(moment_count(RULES[shape.rule.formula]))
        job.entries = self.training.data.entries

    @property
    def step_seconds(self) -> float:
        """By estimate, with its share of what follows an epoch."""
        rows = sum(each.rows for each in self.traversers) / self.training.batches
        return STEP_SECONDS + self.training.shape.layout.step_work(rows) / (BLOCK_SPEED if self.kernel else GPU_SPEED)

    def job(self, request: "EpochRequest", numbers: "_Numbers", positions: int, losses: int) -> Any:
        job, is_ordered = structure(DeviceJob).from_buffer_copy(self.template), request.shuffle is not False
        if is_ordered and self._order is None:
            self._order = Buffer(self.device, self.training.rows, np.int32)
        self._sums.cleared()
        for each in self.traversers:
            order = self._order.address if self._order and is_ordered and each is self.training else 0
            setattr(job, each.name, each.record(numbers.add(each.settings), self._tallies[each.name], order=order))
        job.rule, job.rates = numbers.add(rule_numbers(request.rule)), numbers.add(request.rates)
        job.rate_step, job.epochs = len(request.rates) > 1, request.epochs
        assign(job.stopping, request.stopping)
        job.first_step, job.noise_key, job.shuffle_key = request.first_step, request.noise_key, request.shuffle_key
        job.shuffle_grid = shuffle_grid(self.training.rows) if request.shuffle is True else (0, 0)
        job.positions, job.losses = positions, losses
        return job

    @functools.cached_property
    def launches(self) -> "_EpochLaunches":
        return _EpochLaunches(self)


class EpochRequest(NamedTuple):
    fit: DeviceFit
    epochs: int
    rule: Rule
    rates: np.ndarray  # one for each step, or one for all
    shuffle: bool | np.ndarray  # whether to draw each epoch's order; or the orders
    first_step: int
    noise_key: int
    shuffle_key: int
    stopping: Any
    receive: Callable[[Any, np.ndarray], None]  # the job and the losses so far. It may get the same ones twice
    report: Callable[[float], None]


class _Numbers:
    """The rates and the settings of many jobs, gathered for one copy."""

    def __init__(self, device: Device, dtype: np.dtype, requests: Sequence[EpochRequest]) -> None:
        sizes = (
            len(each.rates) + len(rule_numbers(each.rule)) + sum(len(way.settings) for way in each.fit.traversers)
            for each in requests
        )
        self._buffer, self._used = Buffer(device, sum(sizes), dtype), 0
        self._host = np.empty(self._buffer.size)

    def add(self, numbers: Any) -> int:
        start, self._used = self._used, self._used + len(numbers)
        self._host[start : self._used] = numbers
        return self._buffer.at(start)

    def upload(self) -> None:
        with np.errstate(over="ignore"):  # and then the run diverges
            self._buffer.write(self._host.astype(self._buffer.dtype))


class _Jobs:
    """Requests of one dtype, on the device."""

    def __init__(self, requests: Sequence[EpochRequest], records: Buffer | None = None) -> None:
        device, self.requests = requests[0].fit.device, requests
        self.records = records or Buffer(device, len(requests) * JOB_BYTES, np.uint8)
        self._numbers, self._most = _Numbers(device, requests[0].fit.dtype, requests), max(x.epochs for x in requests)
        self._losses = Buffer(device, len(requests) * self._most * 2, np.float64).cleared()
        self._positions = [
            Buffer.of(device, np.array([] if isinstance(each.shuffle, bool) else each.shuffle, np.int32))
            for each in requests
        ]
        self.jobs = (structure(DeviceJob) * len(requests))()
        for index, (each, positions) in enumerate(zip(requests, self._positions, strict=True)):
            self.jobs[index] = each.fit.job(
                each, self._numbers, positions.address, self._losses.at(2 * index * self._most)
            )
        self._numbers.upload()
        self.records.write(job_bytes(self.jobs))

    def fetch(self) -> None:
        assign(self.jobs, self.records.read())
        losses = self._losses.read().reshape(len(self.requests), self._most, 2)
        for each, job, own in zip(self.requests, self.jobs, losses, strict=True):
            each.receive(job, own[: each.epochs])

    def report(self) -> None:
        for each, job in zip(self.requests, self.jobs, strict=True):
            each.report((job.epoch + job.batch / job.training.batches) / job.epochs)

    @property
    def goes_on(self) -> bool:
        return any(job.epoch < job.epochs and job.stopping.verdict == Verdict.RUNNING for job in self.jobs)


class _Replayed:
    """Launches that are recorded when they are asked for again. By then cuBLAS has loaded what it needs."""

    def __init__(self, device: Device, launches: Callable[[], None]) -> None:
        self._device, self._launches, self._calls = device, launches, 0

    def __call__(self) -> None:
        if self._calls == 1:
            self._launches = self._device.recorded(self._launches)
        self._calls += 1
        self._launches()


class _EpochLaunches:
    """An epoch with a launch for each stage: a graph of some steps, again and again, and a graph of the rest."""

    def __init__(self, fit: DeviceFit) -> None:
        device, (training, *others), kernels = fit.device, fit.traversers, epoch_kernels(fit.dtype, fit.threads)
        job, precision, blocks = fit.template, fit.precision, fit.blocks
        self.record = Buffer(device, JOB_BYTES, np.uint8)
        address, self.step_seconds = self.record.address, fit.step_seconds
        self._steps = steps = max(1, min(fit.tuning.graph_steps, int(fit.tuning.slice_seconds / self.step_seconds)))
        self._replays, self._rest = replays, rest = divmod(training.batches - 1, steps)
        device.load([*kernels, *(kernel for each in fit.traversers for kernel in each.kernels.values())])

        def middle() -> None:
            for number in range(steps):
                training.launch(job, address, number, training.batch_rows, precision)
            device.launch(Launch(kernels.advance, 1, address, steps))

        def end() -> None:
            for number in range(rest + 1):
                training.launch(job, address, number, training.rows_of(replays * steps + number), precision)
            for each in others:
                each.launch_all(job, address)
            for kernel, count in ((kernels.collect, blocks), (kernels.decide, 1), (kernels.save, blocks)):
                device.launch(Launch(kernel, count, address))

        self._middle, self._end = _Replayed(device, middle), _Replayed(device, end)
        self._begin = functools.partial(device.launch, Launch(kernels.begin, blocks, address))
        self.save = functools.partial(device.launch, Launch(kernels.save, blocks, address))

    def epoch(self) -> Iterator[float]:
        """Launches it piece by piece, and yields the time that each should take."""
        self._begin()
        for _ in range(self._replays):
            self._middle()
            yield self._steps * self.step_seconds
        self._end()
        yield (self._rest + 1) * self.step_seconds


def advance(requests: Sequence[EpochRequest]) -> None:
    """Runs each request, all on one device, until it ends or has a verdict. However this ends, each `receive`s that."""
    by_kernel = defaultdict[Kernel | None, list[EpochRequest]](list)
    for request in requests:
        by_kernel[request.fit.kernel].append(request)
    if in_blocks := {kernel: alike for kernel, alike in by_kernel.items() if kernel}:
        _advance_in_blocks(requests[0].fit.device, in_blocks)
    for request in by_kernel[None]:
        _advance_in_stages(request)


def _advance_in_blocks(device: Device, by_kernel: dict[Kernel, list[EpochRequest]]) -> None:
    with device:
        device.load(by_kernel)
        groups = {kernel: _Jobs(alike) for kernel, alike in by_kernel.items()}

    def next_slice(kernel: Kernel, jobs: _Jobs) -> Launch:
        steps = min(each.fit.tuning.slice_seconds / each.fit.step_seconds for each in jobs.requests)
        return Launch(kernel, len(jobs.requests), jobs.records.address, max(1, int(steps)))

    while active := {kernel: jobs for kernel, jobs in groups.items() if jobs.goes_on}:
        with device:
            try:
                device.launch_together([next_slice(*pair) for pair in active.items()])
                _fetch(active)
            except BaseException:
                _fetch(active)
                raise
        for jobs in active.values():
            jobs.report()


def _fetch(groups: dict[Kernel, _Jobs]) -> None:
    for jobs in groups.values():
        jobs.fetch()


def _advance_in_stages(request: EpochRequest) -> None:
    device, batches = request.fit.device, request.fit.training.batches
    with device:
        launches = request.fit.launches
        jobs = _Jobs([request], launches.record)
    (job,), pieces = jobs.jobs, (seconds for _ in range(request.epochs) for seconds in launches.epoch())
    while jobs.goes_on:
        # Epochs after a verdict would be wasted, so a slice ends about where the patience can.
        stopping, budget = job.stopping, request.fit.tuning.slice_seconds
        if stopping.patience:
            budget = min(budget, (max(1, stopping.patience - stopping.stale) * batches - 0.5) * launches.step_seconds)
        with device:
            try:
                for seconds in pieces:
                    if (budget := budget - seconds) <= 0:
                        break
                jobs.fetch()
            except BaseException:
                launches.save()  # in case this came between an epoch's verdict and its copy
                jobs.fetch()
                raise
        jobs.report()
