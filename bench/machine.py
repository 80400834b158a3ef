"""What this machine can do at best: fused multiply-adds, and a barrier between its cores."""

import time

import numpy as np
from numba import njit

from fastnn_kernels.cpu import threads, tuning
from fastnn_kernels.cpu.job import FLAG_BYTES
from fastnn_kernels.cpu.matrix import first_element
from fastnn_kernels.cpu.team import barrier
from fastnn_kernels.memory import address, aligned_zeros
from fastnn_kernels.staging import Variable, kernel, span

CHAINS = 12 if tuning.INSTRUCTION_SET in ("avx2", "generic") else 24
LANES = tuning.lanes_of(np.dtype(np.float32))


@kernel()
def _multiply_add(values, turns):
    sums, factor = [Variable(values.load(chain, LANES)) for chain in range(CHAINS)], values.load(0, LANES)
    for _ in span(turns):
        for total in sums:
            total.value = factor.plus_product(total.value, factor)
    values[0] = sum(total.value for total in sums)


@njit(nogil=True)
def _spin(values, turns):
    _multiply_add(first_element(values), turns)


@njit(nogil=True)
def _meet(flags, member, size, turns):
    for turn in range(1, turns + 1):
        barrier(flags, member, size, turn)


def _seconds(size, work):
    began = time.perf_counter()
    threads.run_team(size, work, lambda: None)
    return time.perf_counter() - began


def peak_flops(size, turns=20_000_000):
    seconds = min(_seconds(size, lambda _: _spin(np.zeros(64, np.float32), turns)) for _ in range(4))
    return size * turns * CHAINS * LANES * 2 / seconds


def barrier_seconds(size, turns=20_000):
    flags = aligned_zeros((size + 1) * FLAG_BYTES, np.uint8)
    _meet(address(flags), 0, 1, 0)
    return _seconds(size, lambda member: _meet(address(flags), member, size, turns)) / turns
