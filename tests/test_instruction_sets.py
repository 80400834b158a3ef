"""The kernels, compiled for other processors than this one."""

import platform
from pathlib import Path

import pytest

from cases import python
from fastnn_kernels.cpu import tuning

KERNEL_TESTS = [Path(__file__).with_name(f"test_{name}.py") for name in ("arrays", "elementary", "conformance")]
REPORT = "from fastnn_kernels.cpu import tuning; print(tuning.INSTRUCTION_SET)"
x86_only = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")


@pytest.mark.skipif(tuning.INSTRUCTION_SET not in ("avx2", "avx512"), reason="needs AVX2")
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

    triple, cpu, features, wanted = sys.argv[1:]
    JITCPUCodegen.magic_tuple = lambda self: (triple, cpu, features)

    def assemble_instead(library):
        if library.name != "run":
            return finalize(library)
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        machine = binding.Target.from_triple(triple).create_target_machine(cpu, features)
        module = binding.parse_assembly(library.get_llvm_str())
        module.triple, module.data_layout = triple, str(machine.target_data)
        print(sum(all(word in line for word in wanted.split()) for line in machine.emit_assembly(module).splitlines()))
        sys.exit()

    finalize, JITCodeLibrary._finalize_final_module = JITCodeLibrary._finalize_final_module, assemble_instead
    import numpy, fastnn_kernels
    fastnn_kernels.activation("relu", numpy.float32([1]))
"""


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction"),
    [
        ("aarch64-linux-gnu", "neoverse-n1", "+neon", "fmla .4s"),
        ("x86_64-linux-gnu", "znver4", "+avx512f", "vfmadd zmm"),
    ],
)
def test_the_engine_assembles_to_whole_vectors(triple, cpu, features, instruction, tmp_path):
    assert int(python(ASSEMBLE, triple, cpu, features, instruction, NUMBA_CACHE_DIR=str(tmp_path))) > 100
