"""Everything that needs a GPU, with the packages already installed and no network. It goes on after a failure.

Usage: python bench/gpu_check.py [a folder of wheels to use in place of the installed packages]
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
SANITIZED = ["--cuda", "tests/test_conformance.py", "-k", "test_layers and float32 and 15 and (residual or narrow)"]


def steps():
    """Each with its limit in seconds. They add up to less than eight minutes."""
    workers = ["-n", str(min(16, os.cpu_count())), "-p", "no:benchmark"] if find_spec("xdist") else []
    yield "backend", 45, [*PYTEST, "--cuda", "tests/gpu/test_backend.py", *workers]
    yield "conformance", 110, [*PYTEST, "--cuda", "tests/test_conformance.py", *workers]
    for tool in ("memcheck", "racecheck"):
        sanitizer = shutil.which("compute-sanitizer")
        yield tool, 25, sanitizer and [sanitizer, "--tool", tool, "--error-exitcode", "1", *PYTEST, *SANITIZED]
    yield "benchmark", 140, [*PYTEST, "bench/test_gpu.py", "--benchmark-quiet", "-W", "default"]
    yield "threads", 60, [sys.executable, "bench/scaling.py"]
    yield "tuning", 65, [sys.executable, "bench/gpu_tuning.py"]


def run(command, seconds):
    """The outcome, and what was printed."""
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "TIMED OUT", process.communicate()[0]
    return "FAILED" if process.returncode else "ok", output


def main(wheels=None):
    with tempfile.TemporaryDirectory() as site:
        if found := sorted(Path(wheels).glob("*.whl")) if wheels else []:
            subprocess.run(
                [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", site, *found],
                check=True,
            )
        os.environ |= {"PYTHONPATH": os.pathsep.join(map(str, (site, ROOT, ROOT / "kernels"))), "PYTHONUNBUFFERED": "1"}
        rows, figures = [], ""
        for name, seconds, command in steps():
            began = time.monotonic()
            outcome, output = run(command, seconds) if command else ("absent", "")
            if outcome.isupper():
                print(f"--- {name}\n{output}", flush=True)
            counts = [line for line in output.splitlines() if " passed" in line or " failed" in line]
            rows.append((name, outcome, f"{time.monotonic() - began:.0f} s", counts[-1] if counts else ""))
            figures += output if name in ("threads", "tuning") else "".join(output.partition("Medians.")[1:])
    print(figures, *("{:12} {:10} {:>6}  {}".format(*row) for row in rows), sep="\n")
    return any(outcome.isupper() for _, outcome, *_ in rows)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
