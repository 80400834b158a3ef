"""The compiled CPU engine behind the backend protocol."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fastnn_kernels.cpu import threads as teams
from fastnn_kernels.cpu.job import Optimizer
from fastnn_kernels.cpu.shuffle import permutation
from fastnn_kernels.cpu.workspace import HostMemory, Workspace, address, table
from fastnn_kernels.formulas.updates import RULES
from fastnn_kernels.plan import batching, programs
from fastnn_kernels.plan.layout import Layout
from fastnn_kernels.plan.ops import padded
from fastnn_kernels.plan.stages import Objective

from .protocol import Dataset, Pass

TASK_FLOPS = 5e7  # a task of inference: long enough to pay for a thread, short enough to balance
KEPT_TRAINING_WORKSPACES = 4


class Engine:
    def __init__(self, layout: Layout, parameters: np.ndarray) -> None:
        self._layout, self._parameters = layout, parameters
        self._training: dict[Hashable, Workspace] = {}
        self._idle: dict[Hashable, list[Workspace]] = defaultdict(list)  # for inference, on any thread
        self._inference_rows = batching.inference_rows(layout)

    def train(self, data: Dataset, plan: Pass, threads: int | None, report: Callable[[float], None]) -> float:
        rows, order = data.rows, data.subset
        if plan.shuffle_key is not None:
            order = permutation(rows, plan.shuffle_key)
            order = order if data.subset is None else data.subset[order]
        largest = max(plan.batch_rows, rows - (plan.batches - 1) * plan.batch_rows)
        workspace = self._training_workspace(plan.objective, data.labelled, largest)
        chunks = workspace.program.batching.chunks
        job = workspace.job(
            rows,
            plan.batches,
            plan.batch_rows,
            chunks,
            **_tables(data),
            order=address(order),
            optimizer=self._optimizer(plan, workspace.memory),
            rates=address(plan.rates),
            rate_step=len(plan.rates) > 1,
            first_step=plan.first_step,
            noise_key=plan.noise_key,
        )
        return (
            workspace.run_shared(job, plan.batches * workspace.program.sweeps * chunks, threads, report)
            / rows
        )

    def infer(
        self, data: Dataset, depth: int | None, objective: Objective | None, threads: int | None
    ) -> tuple[np.ndarray, float]:
        rows, chunks = data.rows, -(-data.rows // self._inference_rows)
        outputs = np.empty((rows, 0 if depth is None else self._layout.width(depth)), self._layout.dtype)
        fields = {
            **_tables(data),
            "order": address(data.subset),
            "outputs": table(outputs, *data.target_scaling or ()),
        }
        idle = self._idle[depth, objective, data.labelled]

        def borrow() -> Workspace:
            try:
                return idle.pop()
            except IndexError:
                memory = HostMemory(self._parameters)
                program = programs.inference(
                    self._layout,
                    memory,
                    self._inference_rows,
                    depth=depth,
                    objective=objective,
                    labels=data.labelled,
                )
                return Workspace(memory, program)

        # Tasks are cut by size alone and summed in order, so the loss is the same on any number of threads.
        first = borrow()
        task_chunks = max(1, int(TASK_FLOPS / first.tick_flops))
        pending, losses = list(range(0, chunks, task_chunks))[::-1], {}

        def work(member: int) -> None:
            workspace = borrow() if member else first
            job = workspace.job(rows, 1, rows, chunks, **fields)
            while (start := _take(pending)) is not None:
                losses[start] = workspace.run_alone(job, start, min(chunks, start + task_chunks))
            idle.append(workspace)

        teams.run_team(
            min(len(pending), threads or teams.available_threads()) if len(pending) > 1 else 1,
            work,
            pending.clear,
        )
        return outputs, sum(losses[start] for start in sorted(losses)) / rows

    def _training_workspace(self, objective: Objective, labels: bool, batch_rows: int) -> Workspace:
        key = (objective, labels, batch_rows)
        if key not in self._training:
            if len(self._training) == KEPT_TRAINING_WORKSPACES:
                del self._training[next(iter(self._training))]
            memory, cut = HostMemory(self._parameters), batching.for_training(self._layout, batch_rows)
            program = programs.training_step(self._layout, memory, cut, objective, labels=labels)
            self._training[key] = Workspace(memory, program)
        return self._training[key]

    def _optimizer(self, plan: Pass, memory: HostMemory) -> Optimizer:
        first_moment = address(plan.moments) // memory.dtype.itemsize - memory.parameters
        log_beta1, log_beta2 = (math.log(beta) if beta else -math.inf for beta in plan.rule.betas)
        return Optimizer(
            list(RULES).index(plan.rule.formula),
            (first_moment, first_moment + self._layout.size),
            padded(plan.rule.settings, 3),
            (log_beta1, log_beta2),
            plan.rule.weight_decay,
        )


def _tables(data: Dataset) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "features": table(data.features, *data.feature_scaling or ()),
        "row_weights": address(data.weights),
    }
    if data.labelled:
        fields["labels"] = address(data.targets)
    elif data.targets is not None:
        fields["targets"] = table(data.targets, *data.target_scaling or ())
    return fields


def _take(pending: list[int]) -> int | None:
    try:
        return pending.pop()
    except IndexError:
        return None
