"""The noise and the order of rows that every device must draw."""

import numpy as np


def _mix(x: np.ndarray) -> np.ndarray:
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = (x ^ (x >> shift)) * np.uint32(multiplier)
    return x


def _hash(key: np.ndarray, *coordinates: np.ndarray | int) -> np.ndarray:
    for coordinate in coordinates:
        key = _mix(key + np.atleast_1d(coordinate).astype(np.uint32) * np.uint32(0x9E3779B9))
    return key


def noise(key: int, step: int, layer: int, shape: tuple[int, ...]) -> np.ndarray:
    rows, units = np.indices(shape, sparse=True)
    return (_hash(np.array([key], np.uint32), step, layer, rows, units) >> 8) / 2**24


def permutation(count: int, key: int) -> np.ndarray:
    """Three Feistel rounds on a grid of at least `count` cells, repeated until each cell is a row."""
    bits = max(3, count.bit_length() // 2)
    height = max(8, -(-count // 2**bits))
    cells, moving = np.arange(count), np.ones(count, bool)
    while moving.any():
        high, low = np.divmod(cells[moving], 2**bits)
        round_key = np.array([key], np.uint32)
        for turn in (1, 2, 3):
            round_key = _mix(round_key + turn)
            low = low ^ (_hash(round_key, high) >> (32 - bits))
            high = (high + (_hash(~round_key, low).astype(np.int64) * height >> 32)) % height
        cells[moving] = high * 2**bits + low
        moving = cells >= count
    return cells
