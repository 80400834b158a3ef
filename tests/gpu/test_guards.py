"""The simulated tests can fail: taking a guard or a barrier out of a kernel is caught."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastnn_kernels

pytest.importorskip("numba_cuda")

CONFORMANCE = Path(__file__).parents[1] / "test_conformance.py"


@pytest.mark.parametrize(
    ("module", "guard", "without"),
    [
        ("product", "if column < region.right:", "if True:"),
        ("product", "barrier()  # every slice is written", "pass"),
        ("interpreter", "min(share.bottom, op.depth if on_weights else tick.rows)", "min(share.bottom, 16)"),
    ],
)
def test_a_missing_guard_fails_conformance(module, guard, without, tmp_path):
    package = tmp_path / "fastnn_kernels"
    shutil.copytree(Path(fastnn_kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    source = package / "cuda" / f"{module}.py"
    assert guard in source.read_text("utf-8")
    source.write_text(source.read_text("utf-8").replace(guard, without), "utf-8")
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-qx",
            "--cuda",
            "-p",
            "no:cacheprovider",
            CONFORMANCE,
            "-k",
            "test_layers and penalties",
        ],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_ENABLE_CUDASIM": "1"},
        capture_output=True,
        text=True,
    )
    assert "1 failed" in done.stdout
