"""The numbers that choose a method and its sizes. They are estimates: `make gpu-check` times their neighbours."""

from typing import NamedTuple


class Limits(NamedTuple):
    processors: int
    shared_bytes: int  # the most that a block can have


class GpuTuning(NamedTuple):
    """Threads come in powers of two. In float64, `fit_threads`, `unroll` and `early_quads` are halved."""

    # The work of a step, up to which one block trains a network: for a lone fit, and for one of many.
    lone_work: int = 3 << 17
    search_work: int = 1 << 24
    wide_weights: int = 1 << 18  # from which a layer's products go to cuBLAS
    fit_threads: int = 512  # the most, in a block that has a fit to itself
    fit_tile_rows: int = 2  # of a thread's tile of a product there. The tile has four columns
    stage_threads: int = 256  # in each block of a launch
    row_blocks: int = 100  # the most blocks that share a batch, until each has `most_rows`
    most_rows: int = 16
    update_blocks: int = 128  # that share an update, roughly
    slices: int = 16  # the most threads that share the depth of one sum
    unroll: int = 4  # turns of a product's loop
    early_quads: int = 16  # of the next product's weights, which a thread may hold in registers
    kernel_size: int = 12  # the most phases of rows, or parameters updated, in one kernel
    fit_size: int = 54  # the most operations of a step, in a kernel for a whole fit
    graph_steps: int = 32
    slice_seconds: float = 0.05  # by estimate, between two looks from the host


def ceiling(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()
