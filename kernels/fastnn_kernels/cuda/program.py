"""A network's program as the GPU runs it: in one block, or as phases of launches and cuBLAS products."""

import functools
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from ..cpu.schedule import schedules
from ..cpu.schedule.batching import Batching, Form
from ..cpu.schedule.instructions import NONE, Finish, Instruction, Opcode, Operand, Split
from ..cpu.schedule.lowering import Scratch
from ..graph import steps
from ..graph.steps import Objective
from ..graph.tensors import Graph, Tensor
from . import geometry
from .records import TILE, BlockInstruction, Task, layout_of
from .runtime import Buffer, Limits, most_threads
from .state import StateLayout, is_wide, stride_of

BLOCK_CHUNK_ROWS = 256
BLOCK_INFERENCE_ROWS = 64
PHASE_CHUNK_ROWS = 8192
SCRATCH_ELEMENTS = 1 << 26
MAX_ELEMENTS = 2**31 - 1  # offsets are int32


class Purpose(NamedTuple):
    graph: Graph
    form: Form
    objective: Objective | None
    batch_rows: int | None = None  # the largest batch; None for inference
    output: Tensor | None = None


class Launch(NamedTuple):
    first_task: int
    blocks: int


class DeviceProgram:
    """It holds no network's numbers, so networks of one shape share it."""

    def __init__(self, purpose: Purpose, in_one_block: bool, limits: Limits) -> None:
        layout = purpose.graph.layout
        self.in_one_block, self.dtype = in_one_block, layout.dtype
        self.threads = (
            limits.block_threads if in_one_block else min(limits.phase_threads, most_threads("phase", self.dtype))
        )
        self._state, self._blocks = StateLayout(layout), 1 if in_one_block else limits.processors
        self._scratch = Scratch(stride_of)  # nothing in it is read before it is written, so it is not cleared
        lowered, cut = self._lower(purpose)
        self.chunks, self.chunk_rows, self.sweeps = cut.chunks, cut.chunk_rows, len(lowered.bounds) - 1
        self._block_rows = self.chunk_rows if in_one_block else -(-self.chunk_rows // (TILE * self._blocks)) * TILE

        self._instructions: list[BlockInstruction] = []
        self._tasks: list[Task] = []
        ends = [*lowered.bounds, len(lowered.ops)]
        # For each sweep, and then for the closing operations. An Instruction among the launches is for cuBLAS.
        self.parts: list[list[Launch | Instruction]] = []
        bounds = [0]
        for first, stop in pairwise(ends):
            self.parts.append([step for ops in _phases(lowered.ops[first:stop]) for step in self._phase(ops)])
            bounds.append(len(self._instructions))

        self.scratch_size = self._scratch.size
        if max(self.scratch_size, self._state.size + 2 * layout.size) > MAX_ELEMENTS:
            raise ValueError('this network is too large for device="cuda", whose limit is 2**31 numbers of state')
        self.uses_cublas = any(isinstance(step, Instruction) for part in self.parts for step in part)
        self.most_blocks = max([1, *(step.blocks for part in self.parts for step in part if isinstance(step, Launch))])
        self.tick_work = 3 * self.chunk_rows * layout.size
        self.instructions = Buffer.of(np.array(self._instructions, layout_of(BlockInstruction, self.dtype)))
        self.tasks = Buffer.of(np.array(self._tasks, layout_of(Task, self.dtype)))
        self.bounds = Buffer.of(np.array(bounds, np.int32))

    def _lower(self, purpose: Purpose) -> tuple[schedules.Schedule, Batching]:
        graph, form, objective, batch_rows, output = purpose
        row_size = 2 * sum(stride_of(tensor.width) for tensor in graph.operations)
        most = max(2, min(BLOCK_CHUNK_ROWS if self.in_one_block else PHASE_CHUNK_ROWS, SCRATCH_ELEMENTS // row_size))
        if batch_rows is None:
            cut = Batching(1, 1, min(most, BLOCK_INFERENCE_ROWS) if self.in_one_block else most)
            return schedules.forward_only(
                steps.inference(graph, output, objective, form.labels), self._scratch, cut, form
            ), cut
        chunks = -(-batch_rows // most)
        cut = Batching(chunks, 1, -(-batch_rows // chunks), int(chunks > 1))
        if objective is None:
            return schedules.forward_only(graph.pruned(), self._scratch, cut, form), cut
        return schedules.training(steps.training_step(graph, objective, form.labels), self._scratch, cut, form), cut

    def _phase(self, ops: list[Instruction]) -> Iterator[Launch | Instruction]:
        """Operations that need no barrier between them, but for those that cuBLAS does."""
        by_rows, pending = ops[0].code.split <= Split.BLOCKS, list[Instruction]()
        for op in ops:
            op = op._replace(code=Opcode.PRODUCT, transposed=True) if op.code == Opcode.DOTS else op
            if op.code not in geometry.PRODUCTS or not is_wide(op.depth, op.columns):
                pending.append(op)
                continue
            if by_rows:
                yield from self._launch(pending, by_rows)
                finish = op._replace(code=Opcode.FINISH)
                pending = [finish] if op.bias != NONE or op.finish != Finish.NOTHING else []
            elif op.code == Opcode.LEARN:
                op = op._replace(target=Operand(self._scratch.take(op.depth * op.weights.stride), op.weights.stride))
                pending.append(op._replace(code=Opcode.UPDATE, source=NONE, deltas=op.target))
            yield op
        yield from self._launch(pending, by_rows)

    def _launch(self, ops: list[Instruction], by_rows: bool) -> Iterator[Launch]:
        first, first_task = len(self._instructions), len(self._tasks)
        weights = max(1, sum(op.depth * op.columns for op in ops))
        for op in ops:
            mirror = self._state.mirrors.get(op.weights.start, NONE) if op.weights != NONE else NONE
            if op.code == Opcode.PRODUCT and op.transposed:
                op = op._replace(weights=mirror)
            blocks = max(1, self._blocks * op.depth * op.columns // weights)
            shape = geometry.geometry(op, self._block_rows, self.chunk_rows, self.threads, blocks)
            if not by_rows:
                self._tasks += geometry.tasks(len(self._instructions), op, shape, blocks)
            self._instructions.append(BlockInstruction(op, shape, mirror))
        if by_rows and ops:
            tops = range(0, self.chunk_rows, self._block_rows)
            self._tasks += (
                Task(first, len(self._instructions), top, top + self._block_rows, 0, geometry.EVERYTHING)
                for top in tops
            )
        if ops:
            yield Launch(first_task, len(self._tasks) - first_task)


def _phases(ops: list[Instruction]) -> Iterator[list[Instruction]]:
    """Split at each barrier, and wherever blocks stop working on their own rows."""
    for key, group in groupby(ops, lambda op: None if op.code == Opcode.BARRIER else op.code.split <= Split.BLOCKS):
        if key is not None:
            yield list(group)


program_for = functools.lru_cache(256)(DeviceProgram)
