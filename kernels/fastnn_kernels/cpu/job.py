"""What compiled code is told about one run of a program. An address of 0 means that there is none."""

from typing import Any, NamedTuple

import numpy as np

from ..plan.ops import Optimizer
from ..staging import Pointer

# The element types that rows are gathered from without a copy. A table's `element` is a position here.
ELEMENTS = tuple(map(np.dtype, ("f4", "f8", "f2", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")))
TALLY_STRIDE = 8  # a cache line each, since neighbouring tallies may belong to different threads
FLAG_BYTES = 128  # two lines, which some processors fetch as a pair


class Table(NamedTuple):
    """A user's two-dimensional array, and the float64 rows that scale it to (x − offset) × factor."""

    address: int = 0
    row_bytes: int = 0
    column_bytes: int = 0
    element: int = 0
    offset: int = 0
    factor: int = 0
    swapped: int = 0  # its bytes are in the other order


class SparseRows(NamedTuple):
    values: int = 0  # of the network's dtype
    inputs: int = 0  # int32
    starts: int = 0  # int64


class Job(NamedTuple):
    rows: int
    batches: int  # the last one takes all the rows that remain
    batch_rows: int
    chunks: int
    shards: int
    shard_rows: int
    piece_rows: int
    loop: int  # the compiled `interpreter.run`, for compiled callers
    ops: int
    op_count: int
    bounds: int  # int64
    sweeps: int
    parameters: int
    scratch: int  # zero at first, so that its padding stays zero
    tallies: int  # float64: rows × their loss, summed
    features: Table = Table()
    sparse: SparseRows = SparseRows()  # in place of features
    targets: Table = Table()
    outputs: Table = Table()  # contiguous rows of the network's dtype; or of float64, if the scaling is to be undone
    labels: int = 0  # int32
    row_weights: int = 0  # of the network's dtype
    order: int = 0  # int64: the row at each position
    optimizer: Optimizer = Optimizer()
    rates: int = 0  # float64, one for each batch
    rate_step: int = 0  # 0 if one rate serves all
    first_step: int = 0
    noise_key: int = 0
    # Where other processes share the job's one batch: how many of its rows they have, and how many of those come first.
    other_rows: int = 0
    earlier_rows: int = 0
    flags: int = 0  # a stop flag, then one for each member of the team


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
