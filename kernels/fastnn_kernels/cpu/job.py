"""What compiled code is told about one run of a program. An address of 0 means that there is none."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype

from ..memory import address, record_dtype
from ..staging import Pointer, Value, kernel
from .schedule.instructions import RuleRecord

# The element types that rows are gathered from without a copy. A table's `element` is a position here.
ELEMENTS = tuple(map(np.dtype, ("f4", "f8", "f2", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")))
TALLY_STRIDE = 8  # a cache line each, since neighbouring tallies may belong to different threads
FLAG_BYTES = 128  # two lines, which some processors fetch as a pair


class UserArray(NamedTuple):
    """A user's two-dimensional array, and the float64 rows that scale it to (x − offset) × factor."""

    address: int
    row_bytes: int
    column_bytes: int
    element: int
    swapped: int  # its bytes are in the other order
    offset: int
    factor: int

    @staticmethod
    def of(array: np.ndarray, scaling: tuple[np.ndarray, ...] | None = None) -> "UserArray":
        (row_bytes, column_bytes), (offset, factor) = array.strides, map(address, scaling or (None, None))
        return UserArray(address(array), row_bytes, column_bytes, *_element(array.dtype), offset, factor)


@functools.cache
def _element(dtype: np.dtype) -> tuple[int, bool]:
    return ELEMENTS.index(np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")), not dtype.isnative


class SparseRows(NamedTuple):
    values: int  # of the network's dtype
    inputs: int  # int32
    starts: int  # int64


class Job(NamedTuple):
    rows: int
    batches: int  # the last one takes all the rows that remain
    batch_rows: int
    chunks: int
    shards: int
    shard_rows: int
    piece_rows: int
    interpreter: int  # the compiled `interpreter.run`, for compiled callers
    ops: int
    op_count: int
    bounds: int  # int64
    sweeps: int
    parameters: int
    scratch: int  # zero at first, so that its padding stays zero
    tallies: int  # float64: rows × their loss, summed
    tally_count: int
    flags: int  # a stop flag, then one for each member of the team
    features: UserArray
    sparse: SparseRows  # in place of features
    targets: UserArray
    outputs: UserArray  # contiguous rows of the network's dtype; or of float64, if the scaling is to be undone
    labels: int  # int32
    row_weights: int  # of the network's dtype
    order: int  # int64: the row at each position; or ~row, to read that row and give it no weight
    rates: int  # float64, one for each batch
    rate_step: int  # 0 if one rate serves all
    first_step: int
    noise_key: int
    # Where other processes share the job's one batch: how many of its rows they have, and how many of those come first.
    other_rows: int
    earlier_rows: int
    optimizer: RuleRecord  # last, so that the rest lies alike in either dtype


def reader(record: type) -> Any:
    """A compiled function from an address to the record there."""

    def read(place: Value) -> Pointer:
        return Pointer.at(place, np.uint8)

    read.__name__ = f"read_{record.__name__}"
    return kernel(from_dtype(record_dtype(record)))(read)


job_at = reader(Job)


class Team(NamedTuple):
    member: int
    size: int
    spare: Pointer  # this member's own room for packed panels, then for a block of gradient


class Chunk(NamedTuple):
    """The rows that a sweep is working on."""

    step: Any  # how many updates came before this batch
    batch_rows: Any
    offset: Any  # of the chunk in its batch
    rows: Any
    # The rest are of the piece that this member has in hand.
    position: Any  # of its first row, in the job's order
    first: Any  # its first row in the chunk
    stop: Any  # where it would end in a full chunk
    mine: Any  # how many rows it has
    place: Any  # its first row in the scratch
