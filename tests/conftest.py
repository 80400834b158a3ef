import os

import hypothesis
import pytest

import simulation

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
CUDA_MODES = ["block", "block-off-chip", "phases", "cublas"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="test device='cuda', on a GPU or with NUMBA_ENABLE_CUDASIM=1")
    parser.addoption(
        "--avx512-shapes",
        action="store_true",
        help="use AVX-512's vectors and tiles on any processor; LLVM splits them over smaller registers",
    )


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("--cuda") and metafunc.module.__name__ == "test_conformance":
        metafunc.fixturenames.append("cuda_mode")
    if "cuda_mode" in metafunc.fixturenames:
        metafunc.parametrize("cuda_mode", CUDA_MODES, indirect=True)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--cuda"):
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]
    elif SIMULATED:
        items[:] = list(_one_variant_of_each(items))


def _one_variant_of_each(items):
    """The simulator is slow, so each conformance case gets one dtype and one mode, in rotation."""
    variants = {}
    for item in items:
        parameters = getattr(item, "callspec", None) and item.callspec.params
        if item.module.__name__ != "test_conformance":
            yield item
        else:
            case = {name: value for name, value in parameters.items() if name not in ("dtype", "cuda_mode")}
            variants.setdefault((item.originalname, repr(case)), []).append(item)
    for turn, alike in enumerate(variants.values()):
        yield alike[(turn + turn // len(alike)) % len(alike)]


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs only with --cuda")
    os.environ["FASTNN_TESTED_DEVICE"] = "cuda" if config.getoption("--cuda") else "cpu"
    if config.getoption("--cuda") and SIMULATED:
        simulation.install()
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
def cuda_mode(request, monkeypatch):
    """Sends small networks down each of the paths that size would otherwise choose."""
    from fastnn._backends.cuda import engine
    from fastnn_kernels.cuda import program, running, runtime, state

    mode = request.param
    monkeypatch.setattr(engine, "LONE_BLOCK_WORK", 1 << 40 if "block" in mode else 0)
    if mode == "block-off-chip":
        monkeypatch.setattr(running, "limits", lambda: runtime.limits()._replace(shared_bytes=0))
    if mode == "cublas":
        monkeypatch.setattr(state, "WIDE_WEIGHTS", 20)
    program.program_for.cache_clear()
    yield mode
    program.program_for.cache_clear()
