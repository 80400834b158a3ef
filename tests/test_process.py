"""A fit leaves the process as it found it. Each test has its own, since threadpoolctl remembers who set a limit."""

import pytest

from cases import python


@pytest.mark.parametrize("first_thread", ["ends", "stays"])
def test_overlapping_fits_restore_blas(first_thread):
    source = """
        import sys, threading, numpy as np, scipy.optimize, threadpoolctl, fastnn
        from concurrent.futures import ThreadPoolExecutor
        first_began, second_began, minimize = threading.Event(), threading.Event(), scipy.optimize.minimize

        def overlapping(*arguments, **options):  # the first fit to begin is the first to end
            if first_began.is_set():
                second_began.set()
                first.result()
                if sys.argv[1] == "ends":
                    pool.shutdown()
            else:
                first_began.set()
                assert second_began.wait(60)
            return minimize(*arguments, **options)

        def blas_threads():
            return [each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"]

        fits = [fastnn.MLPRegressor(solver="lbfgs", tol=9).fit for _ in range(2)]
        scipy.optimize.minimize, before, pool = overlapping, blas_threads(), ThreadPoolExecutor(1)
        first = pool.submit(fits[0], np.eye(3), [0, 1, 2])
        assert first_began.wait(60), first.result()
        fits[1](np.eye(3), [0, 1, 2])
        assert blas_threads() == before
    """
    python(source, first_thread, OPENBLAS_NUM_THREADS="2")


def test_our_own_limit_on_blas_is_no_limit_on_the_kernels():
    source = """
        import threadpoolctl
        from fastnn_kernels.cpu.threads import available_threads, blas_on_one_thread
        before, blas = available_threads(), threadpoolctl.ThreadpoolController().select(user_api="blas")
        with blas_on_one_thread():
            assert all(library.num_threads == 1 for library in blas.lib_controllers)
            assert available_threads() == before
        with threadpoolctl.threadpool_limits(1), blas_on_one_thread():
            assert available_threads() == (1 if blas.lib_controllers else before)
    """
    python(source, OPENBLAS_NUM_THREADS="2")
