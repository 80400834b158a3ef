"""Random numbers as functions of their coordinates, so that every thread and device draws the same."""

import numpy as np

from . import Bits, Real

GOLDEN = 0x9E3779B9  # 2³² over the golden ratio: spreads consecutive counters
SHUFFLE_ROUNDS = 3


def mix(bits: Bits) -> Bits:
    """A bijection in which each input bit flips half of the output (MurmurHash3's constants)."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


def derive(key: Bits, counter: Bits | int) -> Bits:
    """The key of the `counter`th thing under `key`: seed, then step, layer, row and unit."""
    return mix(key + counter * GOLDEN)


def uniform(bits: Bits, dtype: np.dtype) -> Real:
    """A number in [0, 1) with 24 bits, the same in float32 and float64."""
    return (bits >> 8).astype(np.int32).astype(dtype) * 2.0**-24


def shuffle_grid(rows: int) -> tuple[int, int]:
    """The height, and the width in bits, of a nearly square grid with a cell for each of `rows`."""
    width_bits = max(3, rows.bit_length() // 2)
    return max(8, -(-rows >> width_bits)), width_bits


def shuffled(high: Bits, low: Bits, key: Bits, height: Bits, width_bits: Bits) -> tuple[Bits, Bits]:
    """A Feistel permutation of the grid's cells. Repeat it on a cell past the last row."""
    for turn in range(SHUFFLE_ROUNDS):
        key = mix(key + (turn + 1))
        low = low ^ (derive(key, high) >> (32 - width_bits))
        high = high + ((derive(~key, low).astype(np.uint64) * height.astype(np.uint64)) >> 32).astype(np.uint32)
        high = np.where(high >= height, high - height, high)
    return high, low
