"""What the kernels are told. Addresses are of device memory, and 0 means that there is none."""

from typing import Any, NamedTuple

import numpy as np

from ..cpu.schedule.instructions import NONE, Instruction, Operand, RuleRecord
from ..memory import record_dtype

TILE = 4  # a thread's part of a product is TILE × TILE
ONE = TILE  # `Scratch.one`


class Geometry(NamedTuple):
    """A block as 2**column_bits columns, then 2**row_bits rows, then 2**slice_bits slices of a product's depth."""

    column_bits: int = 0
    row_bits: int = 0
    slice_bits: int = 0


class BlockInstruction(NamedTuple):
    op: Instruction
    geometry: Geometry = Geometry()
    mirror: Operand = NONE  # in the state: the weights' transpose, which an update keeps current


class Task(NamedTuple):
    """One block's share of a phase: some instructions, on a region of their results."""

    first: int
    stop: int
    top: int
    bottom: int
    left: int
    right: int


class DeviceJob(NamedTuple):
    rows: int
    batches: int
    batch_rows: int
    chunks: int
    chunk_rows: int
    sweeps: int
    instructions: int
    bounds: int  # int32: where each sweep begins, where the last ends, and where the closing operations end
    state: int  # parameters, mirrors, moments
    state_size: int
    scratch: int
    tallies: int
    tally_count: int
    order: int  # int32: the row at each position, which `begin` fills
    features: int  # C-ordered, converted and scaled, as are targets
    targets: int = 0
    labels: int = 0  # int32
    row_weights: int = 0
    subset: int = 0  # int32
    outputs: int = 0
    saved: int = 0  # where `begin` copies the state of a job that trains
    shuffle: tuple[int, int, int] = (0, 0, 0)  # key, and the grid's height and width in bits; height 0 for none
    optimizer: RuleRecord = RuleRecord()
    rates: int = 0
    rate_step: int = 0
    first_step: int = 0
    noise_key: int = 0
    first_tick: int = 0
    stop_tick: int = 0


class Block(NamedTuple):
    """What a thread works with."""

    thread: Any
    threads: Any
    partials: Any  # shared: TILE² numbers for each thread
    state: Any
    scratch: Any
    zero: Any  # of the network's dtype, which a Python 0.0 would promote


def layout_of(record: type, real: np.dtype) -> np.dtype:
    """Offsets are int32, since a GPU has no 64-bit integer unit. Only a job holds addresses."""
    return record_dtype(record, real, np.dtype(np.int64 if record is DeviceJob else np.int32))
