"""From a kernel to a GPU's machine code, by NVVM and the linker. Neither needs a GPU.

The result is kept on disk, under a hash of the emitted code and of all that compiles it.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from cuda.bindings import nvjitlink, nvvm
from llvmlite import ir

from .. import cache_files
from ..staging import Value, builder, emitting
from .block import ALIGNMENT, SHARED_SPACE, GpuBlock, Kernel, generic, special_register

DATA_LAYOUT = (
    "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64-"
    "v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
)
NEWEST_PTX = 90  # for later GPUs NVVM wants another dialect of IR, and the linker compiles this PTX for them
OPTIONS = ["-prec-div=0", "-prec-sqrt=0"]  # float32 division and square root to 2 ulp, with no slow path


def emitted(kernel: Kernel) -> str:
    """As NVVM IR."""
    module, word = ir.Module(), ir.IntType(32)
    module.triple, module.data_layout = "nvptx64-nvidia-cuda", DATA_LAYOUT
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(64), word]), kernel.name)
    shared = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), 0), "shared", SHARED_SPACE)
    shared.linkage, shared.align = "external", ALIGNMENT
    with emitting(function):
        index, count = map(special_register, ("ctaid", "nctaid"))
        block = GpuBlock(kernel.threads, index, count, generic(shared, np.uint8))
        kernel.emit(block, Value(function.args[0], np.int64), Value(function.args[1], np.int32))
        builder().ret_void()
    for name, value in (("kernel", 1), ("maxntidx", kernel.threads), ("minctasm", 1)):
        module.add_named_metadata("nvvm.annotations", [function, name, word(value)])
    module.add_named_metadata("nvvmir.version", [word(number) for number in nvvm.ir_version()])
    return str(module)


def ptx_of(source: str, capability: int) -> bytes:
    options = [f"-arch=compute_{min(capability, NEWEST_PTX)}", *OPTIONS]
    program, code = nvvm.create_program(), source.encode()
    try:
        nvvm.add_module_to_program(program, code, len(code), "kernel")
        nvvm.compile_program(program, len(options), options)
        nvvm.get_compiled_result(program, ptx := bytearray(nvvm.get_compiled_result_size(program)))
    except nvvm.nvvmError as error:
        nvvm.get_program_log(program, log := bytearray(nvvm.get_program_log_size(program)))
        raise RuntimeError(f"NVVM refused a kernel: {log.decode(errors='replace')}") from error
    finally:
        nvvm.destroy_program(program)
    return bytes(ptx)


def assembled(ptx: bytes, capability: int) -> tuple[bytes, str]:
    """The machine code, and the assembler's account of the registers and memory that it uses."""
    options = [f"-arch=sm_{capability}", "-verbose", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel.ptx")
        nvjitlink.complete(linker)
        nvjitlink.get_linked_cubin(linker, cubin := bytearray(nvjitlink.get_linked_cubin_size(linker)))
        nvjitlink.get_info_log(linker, log := bytearray(nvjitlink.get_info_log_size(linker)))
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin), log.decode()


def compiled(kernels: Iterable[Kernel], capability: int) -> list[bytes]:
    """Side by side, since the compilers release the GIL. Each starts as soon as it is emitted."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [job.result() for job in [pool.submit(_cubin, emitted(kernel), capability) for kernel in kernels]]


def _cubin(source: str, capability: int) -> bytes:
    key = repr((source, capability, OPTIONS, nvvm.version(), nvjitlink.version()))
    (folder,) = cache_files.folders()
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.cubin"
    if (cubin := cache_files.read(path)) is None:
        cubin, _ = assembled(ptx_of(source, capability), capability)
        with contextlib.suppress(OSError):  # if nowhere is writable, each process compiles
            cache_files.write(path, cubin)
    return cubin
