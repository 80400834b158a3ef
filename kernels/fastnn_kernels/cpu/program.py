"""Programs as the interpreter reads them, and the memory that they run in."""

import ctypes
import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from ..graph import steps
from ..graph.layout import row_stride
from ..graph.steps import Objective
from ..graph.tensors import Graph, Tensor
from ..memory import address, aligned_zeros, record_dtype, structure
from . import functions, interpreter, threads
from .encoded import packed_encoding
from .job import FLAG_BYTES, TALLY_STRIDE, Job
from .pacing import Pacer
from .schedule import batching, schedules
from .schedule.batching import Batching, Form
from .schedule.instructions import Instruction, Opcode
from .schedule.lowering import Scratch

KEPT_PROGRAMS = 256
PRODUCTS = (Opcode.PRODUCT, Opcode.DOTS, Opcode.GRADIENT, Opcode.LEARN, Opcode.ENCODED_PRODUCT, Opcode.ENCODED_GRADIENT)
MEMBER_WEIGHTS = 1 << 14  # the least share of a divisible product
PASS_FLOPS = 20  # what an element of any other instruction is worth


class Program:
    """It holds no network's numbers, so all networks of one shape share it, and what its pacer has measured."""

    def __init__(self, graph: Graph, cut: Batching, form: Form, order: Any = schedules.forward_only) -> None:
        self.dtype, self.batching = graph.dtype, cut
        self.scratch = Scratch(functools.partial(row_stride, dtype=graph.dtype))
        ops, bounds, tallies, self.sums = order(graph, self.scratch, cut, form)
        self.sweeps = len(bounds) - 1
        self.most_members = max(cut.shards, *(op.depth * op.columns * op.divisible // MEMBER_WEIGHTS for op in ops))
        # The other passes of an epoch run on training's team, whatever their own size.
        needed = _shortened(ops, alone=self.most_members == 1 and order is schedules.training)
        self._encoding = next((packed_encoding(op.encoding, self.dtype) for op in ops if op.encoding), None)
        rows = [packed(op, self.dtype)._replace(encoding=address(self._encoding)) for op in needed if op]
        self._ops = np.array(rows, record_dtype(Instruction, self.dtype))
        self._bounds = np.cumsum([0, *map(bool, needed)], dtype=np.int64)[bounds]
        self.interpreter = interpreter.compiled_for(self.dtype)
        self.blank_job = structure(Job, self.dtype)(
            shards=cut.shards,
            shard_rows=cut.shard_rows,
            piece_rows=cut.piece_rows or cut.chunk_rows,
            interpreter=self.interpreter.address,
            ops=address(self._ops),
            op_count=len(self._ops),
            bounds=address(self._bounds),
            sweeps=self.sweeps,
            tally_count=tallies,
        )
        row_flops = sum(op.columns * (2 * op.depth if op.code in PRODUCTS else PASS_FLOPS) for op in ops)
        updated = sum(op.columns * op.depth for op in ops if op.code in (Opcode.LEARN, Opcode.UPDATE))
        self.tick_flops = (row_flops * cut.chunk_rows + PASS_FLOPS * updated / cut.chunks) / self.sweeps
        self.pacer = Pacer(self.tick_flops)


def packed(op: Instruction, dtype: np.dtype) -> Instruction:
    return op._replace(function=op.function and functions.compiled(op.function, dtype).address, split=op.code.split)


def _shortened(ops: list[Instruction], *, alone: bool) -> list[Instruction | None]:
    """None for each instruction that is not needed, since a small step's time goes by their number."""
    needed: list[Instruction | None] = [None if alone and op.code == Opcode.BARRIER else op for op in ops]
    for index, (op, after) in enumerate(pairwise(ops)):
        # A bias lies as one more row of its weights, unless they are transposed.
        next_row = (op.columns, op.weights.row(op.depth), op.deltas.row(op.depth * (op.code == Opcode.UPDATE)))
        is_bias = op.code == after.code in (Opcode.UPDATE, Opcode.LEARN) and op.group.decay and not after.group.decay
        if is_bias and (after.columns, after.weights, after.deltas) == next_row:
            needed[index : index + 2] = op._replace(bias=after.weights), None
    return needed


@functools.lru_cache(KEPT_PROGRAMS)
def for_training(forward: Graph, form: Form, objective: Objective, batch_rows: int, exchanged: bool = False) -> Program:
    cut = (batching.for_exchange if exchanged else batching.for_training)(forward, form, batch_rows)
    return Program(steps.training_step(forward, objective, form.labels), cut, form, schedules.training)


@functools.lru_cache(KEPT_PROGRAMS)
def for_application(forward: Graph, clips: bool) -> Program:
    return Program(steps.application(forward), Batching(1, 1, 1), Form(clips=clips), schedules.training)


@functools.lru_cache(KEPT_PROGRAMS)
def for_inference(
    forward: Graph, form: Form, output: Tensor | None, objective: Objective | None, chunk_rows: int | None = None
) -> Program:
    """For threads that each have a workspace of their own."""
    cut = Batching(1, 1, chunk_rows or batching.inference_rows(forward, form))
    return Program(steps.inference(forward, output, objective, form.labels), cut, form)


@functools.lru_cache(KEPT_PROGRAMS)
def for_measuring(forward: Graph, form: Form, objective: Objective, cut: Batching) -> Program:
    return Program(steps.measurement(forward, objective, form.labels), cut, form)


@functools.lru_cache(KEPT_PROGRAMS)
def for_calibration(forward: Graph, form: Form, cut: Batching) -> Program:
    return Program(forward.pruned(), cut, form)


@functools.lru_cache(KEPT_PROGRAMS)
def for_derivatives(forward: Graph, form: Form) -> Program | None:
    graph = steps.derivatives(forward)
    return Program(graph, Batching(1, 1, batching.inference_rows(forward, Form())), form) if graph else None


class Workspace:
    """A program with scratch of its own. It serves one caller at a time."""

    def __init__(self, program: Program, parameters: np.ndarray) -> None:
        self.program, self._parameters = program, parameters
        self.scratch = aligned_zeros(program.scratch.size, program.dtype)
        self.scratch[program.scratch.one] = 1
        self.tallies = aligned_zeros((program.blank_job.tally_count, TALLY_STRIDE), np.float64)
        self._blank = blank = type(program.blank_job).from_buffer_copy(program.blank_job)
        blank.parameters, blank.scratch, blank.tallies = map(address, (parameters, self.scratch, self.tallies))

    @functools.cached_property
    def flags(self) -> np.ndarray:
        return aligned_zeros((self.program.most_members + 1, FLAG_BYTES // 8), np.int64)

    def job(self, rows: int, batches: int, batch_rows: int, chunks: int, **fields: Any) -> Any:
        """A `Job` as compiled code takes it. The arrays whose addresses it holds must outlive it."""
        job = type(self._blank).from_buffer_copy(self._blank)
        job.__init__(rows, batches, batch_rows, chunks, **fields)
        return job

    def run_alone(self, job: Any, first: int, stop: int) -> float:
        """Runs some ticks on this thread. Returns the sum of their rows' losses."""
        self.tallies.fill(0)
        self._run(job, None, 0, 1, first, stop)
        return self._total()

    def run_shared(self, job: Any, ticks: range, most_threads: Callable[[], int], *, holding: object) -> float:
        """Likewise on a team. `holding` owns the job's arrays."""
        self.tallies.fill(0)
        job.flags = address(self.flags)
        work = functools.partial(self._run, job, holding)
        self.program.pacer.run(work, ticks, self.flags, most_threads, lambda fraction: None)
        return self._total()

    def _run(self, job: Any, holding: object, member: int, size: int, first: int, stop: int) -> bool:
        self.program.interpreter.call(ctypes.addressof(job), threads.spare(), member, size, first, stop)
        return True

    def _total(self) -> float:
        return sum(self.tallies[:, 0].tolist())
