"""What the host tells the kernels. Addresses and counts are int64, and an address of 0 means that there is none."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from ..formulas.stopping import SLOTS, Stopping
from ..graph.steps import Rule
from ..memory import record_dtype
from ..staging import Pointer, Value, constant
from .block import Block


class Traversal(NamedTuple):
    """One graph's way through some rows. The last batch takes all that remain."""

    features: int
    targets: int  # or int32 labels
    weights: int
    order: int  # int32: the row at each position; or ~row, for that row with no weight
    rows: int
    batches: int
    batch_rows: int
    scratch: int
    capacity: int  # the rows that each tensor in the scratch has room for
    settings: int  # those of the graph that are data
    tallies: int  # float64: a share of the loss for each thread of each block
    outputs: int


class DeviceJob(NamedTuple):
    """Some epochs of one fit. Inference uses only `state`, `totals` and `measuring`."""

    state: int
    batch: int  # the next of the epoch
    epoch: int  # the next of this job
    first_step: int
    noise_key: int
    rule: int  # `RuleNumbers`
    rates: int
    rate_step: int  # 1 if each step has its own rate, or 0
    gradients: int  # laid out as the parameters, for those that are not applied at once
    squares: int  # float64: shares of the gradient's squared norm
    training: Traversal
    calibration: Traversal
    measuring: Traversal
    epochs: int
    shuffle_key: int  # of the job's first epoch
    shuffle_grid: tuple[int, int]  # zeros, unless the order of rows is drawn here
    positions: int  # int32: each epoch's order, if it is given
    entries: int  # int32: what lies at each position
    state_size: int
    slots: int
    slot_size: int
    blocks: int  # that have tallies
    totals: int  # float64: each block's `Totals`
    losses: int  # float64: each epoch's own loss, and the one measured after it
    finite: int  # whether the last epoch left the state so
    slot: int  # to which the last epoch's state is copied
    saved: tuple[(int,) * SLOTS]  # type: ignore[valid-type]  # after how many of these epochs each slot was written
    stopping: Stopping


class Totals(NamedTuple):
    training: Any
    measuring: Any
    poison: Any  # NaN if some of the state is not finite


class RuleNumbers(NamedTuple):
    """In the network's dtype, followed by the formula's settings."""

    log_beta1: Any
    log_beta2: Any
    weight_decay: Any
    ridge: Any
    clip_norm: Any


def rule_numbers(rule: Rule) -> list[float]:
    log_betas = [math.log(beta) if beta else -math.inf for beta in rule.betas]
    return [*log_betas, rule.weight_decay, rule.ridge, rule.clip_norm, *rule.settings]


def assign(record: Any, source: Any) -> None:
    """Overwrites a ctypes record on the host with the bytes of another, or of an array."""
    ctypes.memmove(ctypes.byref(record), bytes(source), ctypes.sizeof(record))


class Fields:
    """A record in global memory. Reading a field emits a load, and setting one a store."""

    _start: Pointer
    _layout: Any

    def __init__(self, start: Pointer, layout: np.dtype) -> None:
        vars(self).update(_start=start, _layout=layout)

    @staticmethod
    def at(block: Block, address: Value, record: Any) -> Any:
        return Fields(block.memory(address, np.uint8), record_dtype(record))

    def __getattr__(self, name: str) -> Any:
        dtype, offset = self._layout.fields[name]
        if dtype.names:
            return Fields(self._start + offset, dtype)
        field = Pointer((self._start + offset).llvm, dtype.base)
        return field if dtype.shape else field.load(0, 1, dtype.itemsize)

    def __setattr__(self, name: str, value: Any) -> None:
        dtype, offset = self._layout.fields[name]
        value = value.astype(dtype) if isinstance(value, Value) else constant(value, dtype)
        Pointer((self._start + offset).llvm, dtype)[0] = value


def read(pointer: Pointer, index: Any) -> Any:
    """One element. Indexing a `Pointer` promises no alignment, so a GPU would load it byte by byte."""
    return pointer.load(index, 1, pointer.dtype.itemsize)
