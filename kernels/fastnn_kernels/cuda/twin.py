"""A GPU's twin: the same emitted code on the CPU, at the same block sizes, where a phase is a loop over the threads.

It is built to show faults. Memory starts as NaN, and lies between guard bands. Threads and blocks can run
in either order, so a missing barrier changes the result. Quads move by aligned instructions, which fault as a GPU's do.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import DTypeLike

from ..memory import address as address_of
from ..memory import aligned_zeros
from ..staging import Pointer, Value, builder, emitting
from .block import Block, Kernel, loop
from .device import BlasMatrix, Device, Gemm, Launch
from .records import read
from .tuning import Limits

H100 = Limits(processors=132, shared_bytes=227 << 10)
POISON, GUARD_BYTES = 0xFF, 4096  # NaN, and −1
BAND = bytes([POISON]) * GUARD_BYTES
DROPPED_BITS = {"tf32": 13, "bfloat16": 16}
# The kernel's two arguments; then the blocks, whether to run backwards, and shared memory with its size.
ARGUMENTS: list[Any] = [np.dtype(kind) for kind in (np.int64, np.int32, np.int32, np.int32, np.int64, np.int64)]


class TwinBlock(Block):
    backwards: Any

    def phase(self) -> Iterator[Any]:
        for turn in loop(self.threads):
            self.thread = np.where(self.backwards, self.threads - 1 - turn, turn)
            yield self.thread

    def memory(self, address: Value, dtype: DTypeLike) -> Pointer:
        return Pointer.at(address, dtype)

    def add(self, tally: Pointer, value: Value) -> None:
        tally[0] = read(tally, 0) + value

    def early(self, count: int, load: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return load


def _emitted(kernel: Kernel) -> str:
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [ir.IntType(8 * dtype.itemsize) for dtype in ARGUMENTS])
    function = ir.Function(module, signature, "kernel")
    with emitting(function):
        address, number, blocks, backwards, shared, shared_bytes = map(Value, function.args, ARGUMENTS)
        for turn in loop(blocks):
            memory = Pointer.at(shared, np.uint8)
            cgutils.memset(builder(), memory.llvm, shared_bytes.llvm, POISON)
            block = TwinBlock(kernel.threads, np.where(backwards != 0, blocks - 1 - turn, turn), blocks, memory)
            block.backwards = backwards != 0
            kernel.emit(block, address, number)
        builder().ret_void()
    return str(module)


@functools.lru_cache(512)
def _compiled(source: str) -> tuple[Any, Any]:
    """Without optimisation, since tests compile a thousand kernels and run each for a moment."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly(source)
    module.verify()  # which also finds a value that one phase leaves in a register for another
    features = llvm.get_host_cpu_features().flatten()  # so that products fuse their multiply and add, as on a GPU
    machine = llvm.Target.from_default_triple().create_target_machine(features=features, opt=0)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(None, *map(np.ctypeslib.as_ctypes_type, ARGUMENTS))
    return prototype(engine.get_function_address("kernel")), engine


class Twin(Device):
    backwards = False
    _allocations: ClassVar[dict[int, tuple[int, np.ndarray]]] = {}  # by address: the device, and bytes with bands

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal, H100)
        self._recording: list[Callable[[], None]] | None = None
        self._released: list[int] = []

    @staticmethod
    def count() -> int:
        return 2

    @staticmethod
    def owner_of(address: int) -> int:
        for start, (ordinal, memory) in Twin._allocations.copy().items():
            if 0 <= address - start < memory.size - 2 * GUARD_BYTES:
                return ordinal
        raise ValueError("an array says that it is on a GPU, but none holds its address")

    def build(self, kernels: Sequence[Kernel]) -> list[Any]:
        assert self._recording is None
        assert all(kernel.shared_bytes <= self.limits.shared_bytes for kernel in kernels)
        return [_compiled(_emitted(kernel)) for kernel in kernels]

    def launch(self, launch: Launch) -> None:
        (function, _), size = self.loaded[launch.kernel], launch.kernel.shared_bytes

        def run() -> None:
            shared = _guarded(size)
            function(*launch[2:], launch.blocks, self.backwards, address_of(shared) + GUARD_BYTES, size)
            _check_bands(shared)

        self._enqueue(run)

    def gemm(self, product: Gemm) -> None:
        def view(matrix: BlasMatrix, rows: int, columns: int) -> np.ndarray:
            shape = (columns, rows) if matrix.transposed else (rows, columns)
            memory = _bytes_at(matrix.address, shape[0] * matrix.stride * product.dtype.itemsize)
            stored = memory.view(product.dtype).reshape(-1, matrix.stride)[:, : shape[1]]
            return stored.T if matrix.transposed else stored

        def run() -> None:
            _, precision, rows, columns, depth, left, right, result = product
            factors = _rounded(view(left, rows, depth), precision), _rounded(view(right, depth, columns), precision)
            with np.errstate(all="ignore"):
                view(result, rows, columns)[...] = np.matmul(*factors)

        self._enqueue(run)

    def _enqueue(self, work: Callable[[], None]) -> None:
        work() if self._recording is None else self._recording.append(work)

    def recorded(self, launches: Callable[[], None]) -> Callable[[], None]:
        """As in a real graph, each launch keeps the arguments that it was recorded with."""
        graph = self._recording = list[Callable[[], None]]()
        try:
            launches()
        finally:
            self._recording = None

        def replay() -> None:
            for work in graph:
                work()

        return replay

    def allocate(self, size: int, owner: object, *, exported: bool) -> int:
        memory = _guarded(size)
        self._allocations[address := address_of(memory) + GUARD_BYTES] = self.ordinal, memory
        weakref.finalize(owner, self._release, address, memory)
        return address

    def _release(self, address: int, memory: np.ndarray) -> None:
        memory[GUARD_BYTES:-GUARD_BYTES] = POISON
        self._released.append(address)

    def write(self, address: int, data: np.ndarray) -> None:
        ctypes.memmove(address, address_of(data), data.nbytes)

    def read(self, address: int, data: np.ndarray) -> None:
        self.synchronize()
        ctypes.memmove(address_of(data), address, data.nbytes)

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def clear(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)

    def synchronize(self) -> None:
        assert self._recording is None
        released, self._released = self._released, []
        try:
            for _, memory in self._allocations.copy().values():
                _check_bands(memory)
        finally:
            for address in released:
                del self._allocations[address]

    def free_share(self) -> float:
        return 1.0


def _guarded(size: int) -> np.ndarray:
    memory = aligned_zeros(size + 2 * GUARD_BYTES, np.uint8)
    memory.fill(POISON)
    return memory


def _check_bands(memory: np.ndarray) -> None:
    if not memory[:GUARD_BYTES].tobytes() == memory[-GUARD_BYTES:].tobytes() == BAND:
        memory[:GUARD_BYTES] = memory[-GUARD_BYTES:] = POISON  # so that it is reported once
        raise RuntimeError("a kernel wrote outside a buffer")


def _bytes_at(address: int, size: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def _rounded(matrix: np.ndarray, precision: str | None) -> np.ndarray:
    """To the nearest number of the tensor cores' format."""
    if precision is None:
        return matrix
    bits = DROPPED_BITS[precision]
    return ((matrix.view(np.uint32) + (1 << bits - 1)) >> bits << bits).view(np.float32)
