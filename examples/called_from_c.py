"""A model that a C program calls, with no Python and no library but the maths."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import fastnn

PROGRAM = """
#include <stdio.h>

void drag_predict(const float *x, float *y);

int main(void) {
  float speed_and_area[2] = {20, 0.5f}, force[1];
  drag_predict(speed_and_area, force);
  printf("%f", force[0]);
}
"""

X = np.random.default_rng(0).uniform([0, 0.1], [40, 1], (2000, 2))
model = fastnn.Sequential(
    [fastnn.Standardize(), fastnn.Dense(16, "silu"), fastnn.Dense(1), fastnn.TargetScale()], seed=0
)
fastnn.Trainer(model, "mse", fastnn.LBFGS()).fit(X, 0.6 * X[:, 0] ** 2 * X[:, 1], epochs=300)

with tempfile.TemporaryDirectory() as folder:
    model.to_c(Path(folder, "drag.c"), name="drag")
    Path(folder, "main.c").write_text(PROGRAM)
    if shutil.which("cc"):
        subprocess.run(["cc", "-std=c99", "-O2", "main.c", "drag.c", "-o", "drag", "-lm"], cwd=folder, check=True)
        force = float(subprocess.check_output([Path(folder, "drag")]))
        print(f"C says {force:.1f} N, and the formula 120 N")
        assert np.isclose(force, model([[20, 0.5]]).item(), rtol=1e-5)
    else:
        print("drag.c was written, but there is no C compiler to run it")
