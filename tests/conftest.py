import gc
import os

import hypothesis
import pytest

# Each sends a network of any size down one of the methods. The sizes of blocks stay as they are shipped.
CUDA_METHODS = {
    "block": {"lone_work": 1 << 60, "search_work": 1 << 60, "fit_size": 1000},
    "stages": {"lone_work": 0, "search_work": 0},
    "cublas": {"lone_work": 0, "search_work": 0, "wide_weights": 1},
}

gc.set_threshold(50_000)  # at the default, collecting takes a quarter of the time that kernels take to compile
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="test device='cuda', on a GPU or with FASTNN_CUDA_TWIN=1")
    parser.addoption(
        "--avx512-shapes",
        action="store_true",
        help="use AVX-512's vectors and tiles on any processor; LLVM splits them over smaller registers",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--cuda"):
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs only with --cuda")
    os.environ["FASTNN_TESTED_DEVICE"] = "cuda" if config.getoption("--cuda") else "cpu"
    if config.getoption("--avx512-shapes"):
        from numba.core.codegen import JITCPUCodegen

        real = JITCPUCodegen.magic_tuple
        JITCPUCodegen.magic_tuple = lambda self: (*real(self)[:2], real(self)[2] + ",+avx512f")
        from fastnn_kernels.cpu import tuning

        assert tuning.INSTRUCTION_SET == "avx512"


@pytest.fixture(params=["cpu", "numpy"])
def device(request):
    return request.param


@pytest.fixture
def whole_teams(monkeypatch):
    """Makes a fit use exactly the threads that it is given, in slices of three ticks. Lists the teams that ran."""
    from fastnn_kernels.cpu.pacing import Pacer

    sizes = []

    def next_slice(self, threads, remaining):
        sizes.append(threads)
        return threads, 3

    monkeypatch.setattr(Pacer, "wants_slices", lambda self, ticks: True)
    monkeypatch.setattr(Pacer, "next_slice", next_slice)
    return sizes


@pytest.fixture
def tune(monkeypatch):
    """Changes CUDA's tuning for the networks that are built after it."""
    from fastnn._backends.cuda import engine

    return lambda **changes: monkeypatch.setattr(engine, "TUNING", engine.TUNING._replace(**changes))


@pytest.fixture(params=CUDA_METHODS)
def cuda_method(request, tune):
    tune(**CUDA_METHODS[request.param])
    return request.param
