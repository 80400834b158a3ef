"""Sums that a block's threads share. Each has a fixed order, so a seed gives one result."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..staging import Value, Variable, constant
from .block import QUAD, Block, QuadMatrix, loop
from .records import read
from .tuning import ceiling

WARP = 32


class Sum(NamedTuple):
    """Items of `height` quads each, of which `slices` threads take a part of the depth each."""

    items: int
    height: int
    slices: int
    partial: Callable[[Any, Any], list[Any]]  # (item, slice) to its quads
    finish: Callable[[Any, Any, list[Any]], None]  # takes an item's totals, from the quad with that number on


def zero_quads(count: int, dtype: np.dtype) -> list[Variable]:
    return [Variable(constant([0] * QUAD, dtype)) for _ in range(count)]


def folded(values: Sequence[Any], combine: Callable[[Any, Any], Any] = np.add) -> Any:
    half = len(values) // 2
    return combine(folded(values[:half], combine), folded(values[half:], combine)) if half else values[0]


def compute(block: Block, sums: Sequence[Sum], dtype: np.dtype) -> None:
    """Whole sums run side by side, on different warps. Each sliced one takes two phases of its own."""
    whole, first = [each for each in sums if each.slices == 1], 0
    for _ in block.phase() if whole else ():
        for each in whole:
            for item in block.share(each.items, first):
                each.finish(item, 0, each.partial(item, 0))
            first += ceiling(each.items, WARP) * WARP
    for each in sums:
        if each.slices > 1:
            _in_slices(block, each, dtype)


def _in_slices(block: Block, each: Sum, dtype: np.dtype) -> None:
    partials, count = QuadMatrix(block.shared(dtype), QUAD), each.height * each.items
    for _ in block.phase():
        for index in block.share(each.slices * each.items):
            part, item = index // each.items, index % each.items
            own = partials.at(part * count + item, 0)
            for number, quad in enumerate(each.partial(item, part)):
                own.store(number * each.items, 0, quad)
    for _ in block.phase():
        for index in block.share(count):
            parts = partials.at(index, 0)
            total = folded([parts.load(part * count) for part in range(each.slices)])
            each.finish(index % each.items, index // each.items, [total])


def block_total(block: Block, share: Callable[[], Value], finish: Callable[[Any], None]) -> None:
    """Adds up each thread's float64 `share()`, and has one thread `finish` with it."""
    shares = block.shared(np.float64)

    def added(first: Any, stop: int, step: int) -> Any:
        total = Variable(constant(0, np.float64))
        for index in loop(stop, step, start=first):
            total.value += read(shares, index)
        return total.value

    for thread in block.phase():
        shares[thread] = share()
    for _ in block.phase():
        for lane in block.share(WARP):
            shares[lane] = added(lane, block.threads, WARP)
    for _ in block.phase():
        for _ in block.share(1):
            finish(added(0, WARP, 1))
