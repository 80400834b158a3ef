"""The twin's tests can fail: taking a guard or a barrier out of a kernel is caught."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastnn
import fastnn_kernels
from cases import TWIN
from fastnn_kernels.cuda.block import Kernel
from fastnn_kernels.cuda.device import Buffer, Launch
from fastnn_kernels.cuda.twin import Twin

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not TWIN, reason="these would corrupt a real GPU's memory")]
CONFORMANCE = Path(__file__).parents[1] / "test_conformance.py"
SIGNS = ("a race", "Not equal to", "outside a buffer", "the loss reached nan", "Segmentation fault")


@pytest.mark.parametrize(
    ("module", "guard", "without", "case"),
    [
        ("columns", "when((down < tiling.down) & (across < tiling.across))", "when(down >= 0)", "stages-penalties-15"),
        ("row_operations", "with when(quad.in_batch):", "if True:", "block-penalties-15"),
        ("row_operations", "quad.in_batch & (quad.column + lane < result.width)", "quad.in_batch", "cublas-no bias-15"),
        ("rows", "masked(value, column, result.width)", "value", "stages-narrow-15"),
        (
            "sums",
            "    for _ in block.phase():\n        for index in block.share(count):",
            "        for index in block.share(count):",
            "stages-penalties-15",
        ),
        ("schedule", "QUAD * (quads(width) | 1)", "QUAD * quads(width) + 1", "block-penalties-15"),
    ],
    ids=["edge of a tile", "end of a batch", "end of a row", "padding", "barrier", "alignment"],
)
def test_a_kernel_without_it_fails_conformance(module, guard, without, case, tmp_path):
    package = tmp_path / "fastnn_kernels"
    shutil.copytree(Path(fastnn_kernels.__file__).parent, package)
    source = package / "cuda" / f"{module}.py"
    assert source.read_text("utf-8").count(guard) == 1
    source.write_text(source.read_text("utf-8").replace(guard, without), "utf-8")
    paths = os.pathsep.join(map(str, (tmp_path, Path(fastnn.__file__).parents[1])))
    command = [sys.executable, "-m", "pytest", "-q", "--cuda", "-p", "no:cacheprovider"]
    test = f"{CONFORMANCE}::test_layers[{case}-float32]"
    done = subprocess.run([*command, test], env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert any(sign in output for sign in SIGNS), output


def test_a_missing_barrier_shows_only_in_one_order():
    """So one order would not be enough."""

    def pass_on(block, address, _):
        numbers = block.memory(address, np.int32)
        for thread in block.phase():
            block.shared(np.int32)[thread] = thread
            numbers[thread] = block.shared(np.int32)[np.maximum(thread - 1, 0)]

    twin, kernel, results = Twin(0), Kernel("pass_on", pass_on, 4, 16), []
    twin.load([kernel])
    for twin.backwards in (False, True):
        numbers = Buffer(twin, 4, np.int32)
        twin.launch(Launch(kernel, 1, numbers.address))
        results.append(numbers.read().tolist())
    assert results == [[0, 0, 1, 2], [0, -1, -1, -1]]
