import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--avx512-shapes",
        action="store_true",
        help="use AVX-512's vectors and tiles on any processor; LLVM splits them over smaller registers",
    )


def pytest_configure(config):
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
