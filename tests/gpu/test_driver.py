"""The code that talks to a real GPU, against a stand-in for the driver and for cuBLAS that runs on the twin.

It shows that the real bindings take each call's arguments, and that contexts, streams and captures are used as
the driver's documentation says. It cannot show what a real driver does.
"""

import collections
import ctypes
import functools
import gc
import itertools
import types

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

import cuda.pathfinder
from cuda.bindings import driver

import fastnn
from cases import TWIN, assert_same_weights, classifier, examples
from fastnn import Dense
from fastnn._backends.cuda import engine
from fastnn_kernels.cuda import cublas, gpu
from fastnn_kernels.cuda.device import BlasMatrix, Buffer, Gemm, Launch
from fastnn_kernels.cuda.twin import Twin

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not TWIN, reason="a GPU has the real driver")]
X, y = examples(90, 5, 3, "cross_entropy")
NEED_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPush", "cuPointer")
ALLOWED_IN_A_CAPTURE = ("cuLaunchKernel", "cuStreamEndCapture")


@functools.cache
def has_driver():
    try:
        driver.cuDriverGetVersion()
    except RuntimeError:
        return False
    return True


class StandIn:
    """Each of its methods is a function of the driver, and returns what follows the status."""

    def __init__(self):
        self.twin, self.handles, self.objects = Twin(0), itertools.count(1), {}
        self.contexts, self.capture, self.calls = [], None, collections.Counter()
        self.version, self.attributes = 13000, {"MAJOR": 9, "MINOR": 0, "COUNT": 132, "OPTIN": 227 << 10}

    def __getattr__(self, name):
        real = getattr(driver, name)
        if not name.startswith("cu"):
            return real

        def call(*arguments):
            if not has_driver():  # which made-up handles must never reach
                with pytest.raises(RuntimeError):  # it converts its arguments, and only then finds no driver
                    real(*arguments)
            assert self.contexts or name.startswith(NEED_NO_CONTEXT), name
            assert self.capture is None or name in ALLOWED_IN_A_CAPTURE, name
            self.calls[name] += 1
            result = getattr(type(self), f"_{name}", lambda *_: None)(self, *arguments)
            results = () if result is None else result if isinstance(result, tuple) else (result,)
            return (driver.CUresult.CUDA_SUCCESS, *results)

        return call

    def new(self, kind, content=None):
        self.objects[handle := next(self.handles)] = content
        return kind(handle)

    def enqueue(self, work):
        work() if self.capture is None else self.capture.append(work)

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDeviceGetCount(self):
        return 1

    def _cuDeviceGet(self, ordinal):
        return driver.CUdevice(ordinal)

    def _cuDeviceGetAttribute(self, code, device):
        return self.attributes[code.name.rpartition("_")[2]]

    def _cuPointerGetAttribute(self, attribute, address):
        return Twin.owner_of(address)

    def _cuDevicePrimaryCtxRetain(self, device):
        return self.new(driver.CUcontext)

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def _cuCtxPopCurrent(self):
        return self.contexts.pop()

    def _cuStreamCreate(self, flags):
        assert flags == 1, "a blocking stream"
        return self.new(driver.CUstream)

    def _cuModuleLoadData(self, cubin):
        return self.new(driver.CUmodule, self.objects[cubin])

    def _cuModuleGetFunction(self, module, name):
        assert name.decode() == self.objects[int(module)].name
        return self.new(driver.CUfunction, self.objects[int(module)])

    def _cuLaunchKernel(self, function, blocks, _y, _z, threads, _v, _w, shared_bytes, stream, arguments, extra):
        kernel = self.objects[int(function)]
        assert (threads, shared_bytes) == (kernel.threads, kernel.shared_bytes)
        self.twin.load([kernel])
        self.enqueue(lambda: self.twin.launch(Launch(kernel, blocks, *arguments[0])))

    def _cuStreamBeginCapture(self, stream, mode):
        self.capture = []

    def _cuStreamEndCapture(self, stream):
        graph, self.capture = self.new(driver.CUgraph, self.capture), None
        return graph

    def _cuGraphInstantiate(self, graph, flags):
        return self.new(driver.CUgraphExec, self.objects[int(graph)])

    def _cuGraphLaunch(self, graph, stream):
        for work in self.objects[int(graph)]:
            work()

    def _cuMemAlloc(self, size):
        buffer = Buffer(self.twin, size, np.uint8)
        self.objects[buffer.address] = buffer
        return driver.CUdeviceptr(buffer.address)

    def _cuMemFree(self, address):
        del self.objects[address]

    def _cuMemcpyDtoDAsync(self, target, source, size, stream):
        ctypes.memmove(target, source, size)

    _cuMemcpyHtoDAsync = _cuMemcpyDtoHAsync = _cuMemcpyDtoDAsync

    def _cuMemsetD8Async(self, address, byte, size, stream):
        ctypes.memset(address, byte, size)

    def _cuMemGetInfo(self):
        return 3, 4

    def blas(self):
        """With the arguments in the order of cublas_api.h. To it a matrix is column-major."""

        def gemm(dtype, precision, flip_a, flip_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
            assert (alpha._obj.value, beta._obj.value) == (1, 0)
            factors = BlasMatrix(b.value, ldb, bool(flip_b)), BlasMatrix(a.value, lda, bool(flip_a))
            self.enqueue(
                lambda: self.twin.gemm(Gemm(np.dtype(dtype), precision, n, m, k, *factors, BlasMatrix(c.value, ldc)))
            )

        def gemm_ex(
            handle, ta, tb, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute, algo
        ):
            assert (a_type, b_type, c_type, algo) == (0, 0, 0, -1)
            gemm("f4", {75: "bfloat16", 77: "tf32"}[compute], ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)

        setup = dict.fromkeys(["cublasCreate_v2", "cublasSetStream_v2", "cublasSetWorkspace_v2"], lambda *_: 0)
        return types.SimpleNamespace(
            cublasSgemm_v2=lambda handle, *rest: gemm("f4", None, *rest),
            cublasDgemm_v2=lambda handle, *rest: gemm("f8", None, *rest),
            cublasGemmEx=gemm_ex,
            **setup,
        )


@pytest.fixture
def stand_in(monkeypatch):
    made = StandIn()

    def compiled(kernels, capability):
        cubins = [f"cubin {next(made.handles)}".encode() for _ in kernels]
        made.objects |= zip(cubins, kernels, strict=True)
        return cubins

    monkeypatch.setattr(gpu, "driver", made)
    monkeypatch.setattr(gpu, "compiled", compiled)
    monkeypatch.setattr(cuda.pathfinder, "load_nvidia_dynamic_lib", lambda name: types.SimpleNamespace(abs_path=name))
    monkeypatch.setattr(cublas, "ctypes", types.SimpleNamespace(**vars(ctypes) | {"CDLL": lambda path: made.blas()}))
    monkeypatch.setattr(cublas, "WORKSPACE_BYTES", 16)
    gpu.Gpu.count.cache_clear()
    yield made
    gpu.Gpu.count.cache_clear()
    assert not made.contexts


def on_both(work, monkeypatch):
    on_twin, device = work(), gpu.Gpu(0)
    monkeypatch.setattr(engine, "device_at", lambda ordinal: device)
    return on_twin, work()


@pytest.mark.parametrize(("dtype", "precision"), [("float32", None), ("float32", "tf32"), ("float64", None)])
def test_a_fit_gives_the_twins_bits(dtype, precision, cuda_method, stand_in, monkeypatch):
    def fit():
        trainer = classifier(Dense(7, "relu"), batch_size=1, dtype=dtype, device="cuda", precision=precision)
        trainer.fit(X, y, epochs=3, validation=0.2, patience=2)
        return [*trainer.model.get_weights(), trainer.model.predict(X, device="cuda")]

    assert_same_weights(*on_both(fit, monkeypatch))
    assert bool(stand_in.calls["cuGraphLaunch"]) == (cuda_method != "block")


def test_a_search_puts_its_shapes_on_separate_streams(stand_in, monkeypatch):
    def search():
        build = lambda units: classifier(Dense(units), device="cuda")  # noqa: E731
        result = fastnn.grid_search(build, {"units": [3, 9]}, X, y, folds=3, epochs=2, scoring="neg_log_loss")
        return [candidate.scores for candidate in result.candidates]

    np.testing.assert_array_equal(*on_both(search, monkeypatch))
    assert stand_in.calls["cuStreamCreate"] > 2


def test_small_buffers_are_reused_and_others_freed(stand_in):
    device = gpu.Gpu(0)
    for size, exported, kept in ((100, False, True), (100, True, False), (1 << 21, False, False)):
        with device:
            address = Buffer(device, size, np.uint8, exported=exported).address
            assert gpu.Gpu.owner_of(address) == 0
            gc.collect()
        assert (address in stand_in.objects) == kept
        with device:
            assert not kept or Buffer(device, size, np.uint8).address == address


def test_a_fit_gives_its_large_buffers_back_when_it_ends(stand_in, monkeypatch):
    monkeypatch.setattr(engine, "device_at", functools.cache(gpu.Gpu))
    gc.disable()
    try:
        classifier(batch_size=None, device="cuda").fit(*examples(9000, 40, 3, "cross_entropy"), epochs=1)
    finally:
        gc.enable()
    assert stand_in.calls["cuMemFree"]
    assert max(x.size for x in stand_in.objects.values() if isinstance(x, Buffer)) <= gpu.LARGEST_POOLED


def test_an_old_driver_or_gpu_gets_advice(stand_in):
    assert gpu.Gpu.count() == 1
    gpu.Gpu.count.cache_clear()
    stand_in.version, stand_in.attributes["MAJOR"] = 12080, 7
    with pytest.raises(RuntimeError, match=r'supports CUDA 12, .* pip install "\.\[cuda12\]"'):
        gpu.Gpu.count()
    with pytest.raises(RuntimeError, match=r"compute capability 7\.0, .* needs 7\.5"):
        gpu.Gpu(0)
