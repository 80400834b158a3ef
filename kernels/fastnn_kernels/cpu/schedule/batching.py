"""How a batch is cut up. Sizes alone decide, so sums keep their order on any number of threads.

A batch is taken a chunk at a time, which bounds the scratch. A chunk is a run of shards, and each
member of a team takes whole shards.
"""

import functools
import math
from typing import NamedTuple

from ...graph.layout import row_stride
from ...graph.tensors import Graph

SCRATCH_BYTES = 32 << 20
INFERENCE_BYTES = 128 << 10  # a chunk's signals stay in the second-level cache
MAX_CHUNK_ROWS = 1024
MAX_FORWARD_ROWS = 384  # of a chunk that only goes forward
MAX_SHARDS = 16
MIN_SHARD_ROWS = 64
# A few shards would hold back a team of many cores, once each is this much work (multiply-adds forward).
MAX_SHARD_WORK = 1 << 20
MAX_SHARD_ROWS = 128
MEASURING_SHARD_ROWS = 12  # two of the highest tiles
PIECE_BYTES = 384 << 10  # of signals and their deltas, which should stay in the second-level cache


class Form(NamedTuple):
    """What a program must know of the data, and of how it is to be multiplied."""

    labels: bool = False  # targets are class numbers
    sparse: bool = False  # features are sparse rows
    bfloat16: bool = False  # large layers round the factors of their products, in training
    clips: bool = False  # the update needs the norm of the whole gradient
    bare_sgd: bool = False  # a weight without a gradient or a penalty stays as it is


class Batching(NamedTuple):
    chunks: int  # in the largest batch
    shards: int  # in a chunk
    shard_rows: int
    # How many copies of the gradient are summed in memory: one for each shard, or one of which each
    # member has its own rows. With none, the batch is one chunk, and blocks are applied as they are made.
    gradients: int = 0
    piece_rows: int = 0  # that a member takes through a whole sweep at a time; 0 for all of its own
    # Whether other processes have the batch's other rows. Each sum over the batch then ends a sweep, so
    # that the caller can complete it, and the update has a sweep to itself.
    exchanged: bool = False

    @property
    def chunk_rows(self) -> int:
        return self.shards * self.shard_rows


def for_training(graph: Graph, form: Form, batch_rows: int) -> Batching:
    row_bytes = 2 * _row_bytes(graph, form)
    fitting_rows = _fitting_rows(row_bytes)
    gradient_bytes = max(1, _parameter_bytes(graph))
    most = min(MAX_SHARDS, max(2, SCRATCH_BYTES // gradient_bytes), batch_rows // MIN_SHARD_ROWS, fitting_rows)
    shards, chunks = 1 << max(0, most.bit_length() - 1), -(-batch_rows // fitting_rows)
    chunk_rows = -(-batch_rows // chunks)

    # A team must exchange either its gradients or its rows' signals. Choose the smaller.
    matrices = [parameter.shape for parameter in graph.parameters if len(parameter.shape) == 2]
    gradients, signals = shards * sum(map(math.prod, matrices)), chunk_rows * sum(map(sum, matrices))
    too_few = shards == 1 or (shards < MAX_SHARDS and gradients * chunk_rows > MAX_SHARD_WORK * shards**2)
    if form.sparse or graph.looked_up or form.bfloat16 or too_few or gradients > signals:
        return _in_pairs(chunks, chunk_rows)._replace(gradients=int(chunks > 1 or form.clips))

    chunks = -(-batch_rows // min(fitting_rows, shards * MAX_SHARD_ROWS))
    cut = Batching(chunks, shards, -(-batch_rows // (chunks * shards)), gradients=shards)
    if graph.spans_batch:
        return cut
    return cut._replace(piece_rows=max(1, PIECE_BYTES // (row_bytes * cut.shard_rows)) * cut.shard_rows)


def for_exchange(graph: Graph, form: Form, batch_rows: int) -> Batching:
    """For one process's share of a batch, whose gradient is summed in one place."""
    row_bytes = 2 * _row_bytes(graph, form)
    most_rows = _fitting_rows(row_bytes)
    if _parameter_bytes(graph) <= PIECE_BYTES and not graph.spans_batch:
        most_rows = min(most_rows, max(MAX_SHARD_ROWS, PIECE_BYTES // row_bytes))
    chunks = -(-batch_rows // most_rows)
    return _in_pairs(chunks, -(-batch_rows // chunks))._replace(gradients=1, exchanged=True)


@functools.lru_cache
def for_measuring(graph: Graph, form: Form, rows: int) -> Batching:
    """For a team that takes all the rows forward as one batch. Sizes are rounded up, so that folds share a program."""
    chunks = -(-rows // min(MAX_FORWARD_ROWS, _fitting_rows(_row_bytes(graph, form))))
    shards = -(-rows // (chunks * MEASURING_SHARD_ROWS))
    piece_rows = 0 if graph.spans_batch or graph.looked_up else inference_rows(graph, form)
    return Batching(chunks, shards, min(rows, MEASURING_SHARD_ROWS), piece_rows=piece_rows)


def inference_rows(graph: Graph, form: Form) -> int:
    """The rows of a chunk that only goes forward."""
    row_bytes = _row_bytes(graph, form)
    # Weights that do not fit the cache need many rows to pay for each reading of them.
    budget = max(INFERENCE_BYTES, min(SCRATCH_BYTES, _parameter_bytes(graph)))
    return max(1, min(MAX_FORWARD_ROWS, max(48, budget // row_bytes // 12 * 12), SCRATCH_BYTES // row_bytes))


def _in_pairs(chunks: int, chunk_rows: int) -> Batching:
    pair = min(2, chunk_rows)  # tiles have even heights
    return Batching(chunks, -(-chunk_rows // pair), pair)


def _fitting_rows(row_bytes: int) -> int:
    return max(2, min(MAX_CHUNK_ROWS, SCRATCH_BYTES // row_bytes))


def _parameter_bytes(graph: Graph) -> int:
    return graph.layout.size * graph.dtype.itemsize


def _row_bytes(graph: Graph, form: Form) -> int:
    widths = [tensor.width for tensor in graph.operations if not (form.sparse and tensor == graph.features)]
    return sum(row_stride(width, graph.dtype) for width in widths) * graph.dtype.itemsize
