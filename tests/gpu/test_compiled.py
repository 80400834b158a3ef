"""Every kernel compiles for real GPUs, within their limits. This needs no GPU, and must not run in the simulator."""

import functools
import re
import types

import numba
import numpy as np
import pytest

pytest.importorskip("numba_cuda")

from cuda.bindings import nvjitlink
from numba import cuda

from fastnn_kernels.cuda import arithmetic, launches, primitives, runtime

pytestmark = pytest.mark.skipif(primitives.SIMULATED, reason="the simulator compiles nothing")

# "i" is an address or a count, "z" has the network's dtype, and "u" the user's.
ARGUMENTS = {
    "begin": "iz",
    "collect": "iiz",
    "restore": "iiiz",
    "blocks_on_chip": "iz",
    "blocks_off_chip": "iz",
    "phase": "iiiz",
    "advance": "iiz",
    "convert": "iiiiiuiiz",
    "survey": "iiiiiuiii",
}
READ_IN_FLOAT64 = ("convert", "survey")


@pytest.fixture(autouse=True)
def _no_device(monkeypatch):
    monkeypatch.setattr(cuda.dispatcher, "get_current_device", lambda: types.SimpleNamespace(compute_capability=(8, 0)))


@functools.cache
def ptx_of(function, arguments, dtype):
    """For sm_80, which newer GPUs run too."""
    kinds = {"i": numba.int64, "z": numba.from_dtype(np.dtype(dtype)), "u": numba.uint8}
    return cuda.compile_ptx(
        function,
        tuple(kinds[kind] for kind in arguments),
        cc=(8, 0),
        launch_bounds=runtime.most_threads(function.__name__, np.dtype(dtype)),
    )[0]


def resources(ptx, architecture):
    options = [f"-arch={architecture}", "-verbose", "-no-cache"]
    linker, source = nvjitlink.create(len(options), options), ptx.encode() + b"\0"
    nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel.ptx")
    nvjitlink.complete(linker)
    log = bytearray(nvjitlink.get_info_log_size(linker))
    nvjitlink.get_info_log(linker, log)
    nvjitlink.destroy(linker)
    patterns = {"spills": r"(\d+) bytes spill", "shared": r"(\d+) bytes smem"}
    return {name: max(map(int, re.findall(pattern, log.decode()))) for name, pattern in patterns.items()}


def test_every_kernel_is_listed():
    assert set(ARGUMENTS) == {name for name, value in vars(launches).items() if isinstance(value, runtime.Kernel)}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_kernel(name, dtype):
    ptx = ptx_of(getattr(launches, name).function, ARGUMENTS[name], dtype)
    if dtype == "float32" and name not in READ_IN_FLOAT64:
        assert ".f64" not in ptx
    for architecture in ("sm_80", "sm_90"):
        used = resources(ptx, architecture)
        assert used["spills"] == 0
        assert used["shared"] <= 1024  # sm_90 reserves this. Ours is dynamic, and test_backend.py checks it


def test_a_spill_would_be_caught():
    function, kinds = launches.phase.function, (numba.int64, numba.int64, numba.int64, numba.float64)
    assert resources(cuda.compile_ptx(function, kinds, cc=(8, 0), launch_bounds=1024)[0], "sm_80")["spills"]


def test_a_promoted_constant_would_be_caught():
    def scale(address, zero):
        values = primitives.pointer(address, zero)
        values[0] = 0.9 * arithmetic.log(values[0])

    assert ".f64" in ptx_of(scale, "iz", "float32")
