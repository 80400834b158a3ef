"""The kernels, compiled for other processors than this one."""

import platform
import re
from pathlib import Path

import pytest

from cases import python
from fastnn_kernels.cpu import tuning

# But for the calls from `@njit`, which would compile the same kernels again.
KERNEL_TESTS = ["-k", "not njit"]
KERNEL_TESTS += [Path(__file__).with_name(f"test_{name}.py") for name in ("arrays", "elementary", "conformance")]
REPORT = "from fastnn_kernels.cpu import tuning; print(tuning.INSTRUCTION_SET)"
x86_only = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")


@pytest.mark.skipif(tuning.INSTRUCTION_SET != "avx512", reason="the other tests already use AVX2, or it is absent")
def test_avx2():
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    assert python(REPORT, **target).strip() == "avx2"
    python("", "-m", "pytest", "-qx", *KERNEL_TESTS, **target)


@x86_only
def test_generic():
    assert python(REPORT, NUMBA_CPU_NAME="generic").strip() == "generic"
    python("", "-m", "pytest", "-qx", *KERNEL_TESTS, NUMBA_CPU_NAME="generic")


@pytest.mark.skipif(tuning.INSTRUCTION_SET == "avx512", reason="the other tests already use these shapes")
def test_avx512_shapes():
    python("", "-m", "pytest", "-qx", "--avx512-shapes", *KERNEL_TESTS)


ASSEMBLE = """
    import sys
    from llvmlite import binding
    from numba.core.codegen import JITCodeLibrary, JITCPUCodegen

    triple, cpu, features = sys.argv[1:]
    JITCPUCodegen.magic_tuple = lambda self: (triple, cpu, features)

    def assemble_instead(library):
        if library.name != "run":
            return finalize(library)
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        machine = binding.Target.from_triple(triple).create_target_machine(cpu, features)
        module = binding.parse_assembly(library.get_llvm_str())
        module.triple, module.data_layout = triple, str(machine.target_data)
        print(machine.emit_assembly(module))
        sys.exit()

    finalize, JITCodeLibrary._finalize_final_module = JITCodeLibrary._finalize_final_module, assemble_instead
    import numpy
    from fastnn_kernels.cpu.interpreter import compiled_for
    compiled_for(numpy.dtype("float32"))
"""


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "fused", "unfused", "spill"),
    [
        ("aarch64-linux-gnu", "neoverse-n1", "+neon", r"fmla\s+v\d+\.4s", r"fmul\s", r"\s[qd]\d+,.*\[sp"),
        ("x86_64-linux-gnu", "znver4", "+avx512f", r"vfmadd.*zmm", r"vmulps\s", r"\(%r[sb]p\).*zmm|zmm.*\(%rsp\)"),
    ],
    ids=["neon", "avx512"],
)
def test_the_tiles_fuse_and_keep_their_sums_in_registers(triple, cpu, features, fused, unfused, spill, tmp_path):
    assembly = python(ASSEMBLE, triple, cpu, features, NUMBA_CACHE_DIR=str(tmp_path))
    tiles = re.search(r"^\w*by_floats\w*:.*?\.Lfunc_end", assembly, re.DOTALL | re.MULTILINE)[0]
    loops = [block for block in re.split(r"^\.LBB\w+:", tiles, flags=re.MULTILINE) if re.search(fused, block)]
    counts = {len(re.findall(fused, loop)) for loop in loops}
    assert counts == {height * width for height, widths in tuning.TUNINGS["neon"].tiles.items() for width in widths}
    assert "x29, sp" not in tiles  # or a spill could go through the frame pointer
    assert not [loop for loop in loops if re.search(f"{unfused}|{spill}", loop)]
