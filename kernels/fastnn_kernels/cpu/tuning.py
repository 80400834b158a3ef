"""Every number that depends on the processor."""

from typing import NamedTuple

import numpy as np
from numba.core.registry import cpu_target


class Tuning(NamedTuple):
    vector_bytes: int
    panel_vectors: int  # the width of a full tile
    # For each height of tile, its widths in vectors. Sums, one row of the right operand and one
    # broadcast must fit the registers. Low tiles are wider, to keep eight sums in flight.
    tiles: dict[int, tuple[int, ...]]
    dot_rows: int  # of a tile of dot products, which has up to four columns


_SIXTEEN_REGISTERS = {6: (2, 1), 4: (2, 1), 2: (4, 2, 1), 1: (8, 4, 2, 1)}
_THIRTY_TWO_REGISTERS = {6: (4, 3, 2, 1), 4: (4, 3, 2, 1), 2: (4, 3, 2, 1), 1: (8, 4, 3, 2, 1)}
TUNINGS = {
    "avx512": Tuning(64, 4, _THIRTY_TWO_REGISTERS, 4),
    "avx2": Tuning(32, 2, _SIXTEEN_REGISTERS, 2),
    "neon": Tuning(16, 4, _THIRTY_TWO_REGISTERS, 4),
    "generic": Tuning(16, 2, _SIXTEEN_REGISTERS, 2),
}

# A packed block of the right operand is DEPTH_BLOCK rows of BLOCK_ROW_BYTES: half of a small L2.
DEPTH_BLOCK = 256
BLOCK_ROW_BYTES = 1024
PACKED_BYTES = DEPTH_BLOCK * BLOCK_ROW_BYTES
# Packing pays when a block is spread over this much memory, and this many rows reuse it.
PACK_ABOVE_BYTES = 192 << 10
PACK_ABOVE_ROWS = 18
GRADIENT_BYTES = 12 << 10  # of gradient waiting in L1 for its update
PACKING_ROOM = PACKED_BYTES + (32 << 10)  # depth is rounded up, and panels are a line apart
SPARE_BYTES = PACKING_ROOM + GRADIENT_BYTES  # for each thread
PREFETCH_DEPTH = 8  # how far a tile looks ahead
CLAIM_BYTES = 96 << 10  # the most that is asked for at once from another core's cache
PREFETCH_ROWS = 8  # how far the gather looks ahead
GROUP_COLUMNS = 64  # the fewest of a product that a member takes
TABLE_BYTES = 128 << 10  # of an encoded table's running sums that are looked up at a time
SAMPLED_VECTORS = 8  # that say whether a block is mostly zeros
SKIP_WORD_CYCLES = 35  # to mark 64 values and to leave the loop over them, which is mispredicted
SPINS_BEFORE_YIELD = 256

# From Numba's target, never the host's: the disk cache is keyed on the same tuple.
TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))


def _instruction_set() -> str:
    features = _FEATURES.split(",")
    if "+avx512f" in features:
        return "avx512"
    return "avx2" if "+avx2" in features else "neon" if IS_ARM else "generic"


INSTRUCTION_SET = _instruction_set()
TUNING = TUNINGS[INSTRUCTION_SET]
HAS_BFLOAT16 = "+avx512bf16" in _FEATURES.split(",")


def lanes_of(dtype: np.dtype) -> int:
    return TUNING.vector_bytes // dtype.itemsize
