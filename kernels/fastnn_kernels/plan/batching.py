"""How a batch is cut up. Sizes alone decide, so sums keep their order on any number of threads.

A batch is taken a chunk at a time, which bounds the scratch. A chunk is a run of shards, and each
member of a team takes whole shards.
"""

from typing import NamedTuple

from .layout import Layout, row_stride
from .stages import Affine, Form

SCRATCH_BYTES = 32 << 20
INFERENCE_BYTES = 128 << 10  # a chunk's signals stay in the second-level cache
MAX_CHUNK_ROWS = 1024
MAX_SHARDS = 16
MIN_SHARD_ROWS = 64
# A few shards would hold back a team of many cores, once each is this much work (multiply-adds forward).
MAX_SHARD_WORK = 1 << 20
MAX_SHARD_ROWS = 128


class Batching(NamedTuple):
    chunks: int  # in the largest batch
    shards: int  # in a chunk
    shard_rows: int
    # Whether each shard sums a gradient of its own. If not, the batch is one chunk, and the members
    # of a team read all of its rows for their own weights.
    sharded_gradient: bool = False

    @property
    def chunk_rows(self) -> int:
        return self.shards * self.shard_rows


def for_training(layout: Layout, form: Form, batch_rows: int) -> Batching:
    fitting_rows = max(2, min(MAX_CHUNK_ROWS, SCRATCH_BYTES // (2 * _row_bytes(layout, form))))
    gradient_bytes = max(1, layout.size * layout.dtype.itemsize)
    most = min(MAX_SHARDS, max(2, SCRATCH_BYTES // gradient_bytes), batch_rows // MIN_SHARD_ROWS, fitting_rows)
    shards = 1 << max(0, most.bit_length() - 1)

    # A team must exchange either its gradients or its rows' signals. Choose the smaller.
    affine = [stage for stage in layout.stages if isinstance(stage, Affine)]
    gradients = shards * sum(stage.inputs * stage.width for stage in affine)
    signals = batch_rows * sum(stage.inputs + stage.width for stage in affine)
    too_few = shards == 1 or (shards < MAX_SHARDS and gradients * batch_rows > MAX_SHARD_WORK * shards**2)
    if batch_rows <= fitting_rows and (form.sparse or too_few or gradients > signals):
        pair = min(2, batch_rows)  # tiles have even heights
        return Batching(1, -(-batch_rows // pair), pair)

    chunks = -(-batch_rows // min(fitting_rows, shards * MAX_SHARD_ROWS))
    return Batching(chunks, shards, -(-batch_rows // (chunks * shards)), sharded_gradient=True)


def inference_rows(layout: Layout, form: Form) -> int:
    """The rows of a chunk that only goes forward."""
    row_bytes = _row_bytes(layout, form)
    # Weights that do not fit the cache need many rows to pay for each reading of them.
    budget = max(INFERENCE_BYTES, min(SCRATCH_BYTES, layout.size * layout.dtype.itemsize))
    return max(1, min(384, max(48, budget // row_bytes // 12 * 12), SCRATCH_BYTES // row_bytes))


def _row_bytes(layout: Layout, form: Form) -> int:
    widths = [0 if form.sparse else layout.inputs, *(stage.width for stage in layout.stages)]
    return sum(row_stride(width, layout.dtype) for width in widths) * layout.dtype.itemsize
