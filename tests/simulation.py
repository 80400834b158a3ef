"""Makes Numba's CUDA simulator strict, and fast enough for whole fits."""

import threading

import numpy as np


def install():
    from numba import cuda
    from numba.cuda.simulator import kernel

    allocate = cuda.device_array

    def poisoned(*arguments):
        array = allocate(*arguments)
        array._ary.fill(0xFF)  # NaN, and −1
        return array

    cuda.device_array = poisoned
    kernel.BlockManager.run = _run_block


def _run_block(manager, block_index, *arguments):
    """In place of a scheduler that polls. Each thread runs alone from one barrier to the next, the last
    thread first, so a missing barrier shows every time. Shared memory starts as NaN."""
    from numba.cuda.simulator import kernel

    kernel._get_kernel_context().shared._dynshared.fill(-1)
    count = manager._block_dim[0]
    turns, barriers, errors = [threading.Semaphore(0) for _ in range(count)], [0] * count, []

    def run(index):
        def hand_on():
            turns[index - 1].release()

        def syncthreads():
            barriers[index] += 1
            hand_on()
            turns[index].acquire()
            if errors:
                raise threading.BrokenBarrierError

        threading.current_thread().syncthreads = syncthreads
        turns[index].acquire()
        try:
            with np.errstate(all="ignore"):
                manager._f(*arguments)
            assert len(set(barriers)) == 1, "the threads of a block met different barriers"
        except BaseException as error:
            errors.append(error)
            for turn in turns:
                turn.release()
        hand_on()

    threads = [kernel.BlockThread(lambda i=i: run(i), manager, block_index, (i, 0, 0), False) for i in range(count)]
    for thread in threads:
        thread.start()
    turns[-1].release()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
