PYTHON ?= python3
BIN := .venv/bin
# Tests and benchmarks start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-cuda test-arm test-floors gpu-check lint bench peers

demo: .venv/.dev
	$(BIN)/python examples/digits.py

test: lint
	$(BIN)/pytest -n 2 -p no:benchmark --dist worksteal
	$(MAKE) test-cuda

# Needs no GPU: the kernels run in their twin on the CPU, and are compiled for GPUs without being run.
test-cuda: .venv/.dev
ifeq ($(shell uname -s),Linux)
	FASTNN_CUDA_TWIN=1 $(BIN)/pytest -n 2 -p no:benchmark --dist worksteal --cuda tests/test_conformance.py tests/gpu \
		tests/test_functions.py
else
	@echo "Leaving out the CUDA checks: the dev extra installs CUDA's compiler only on Linux."
endif

# Under emulation, which shows results but neither speed nor memory ordering. docs/installing.md says what it needs.
test-arm: .venv/.dev
	tests/emulate_arm.sh -q $(or $(ARGS),tests/test_conformance.py tests/test_elementary.py tests/test_arrays.py tests/test_sparse.py)

# With the oldest version of each dependency that pyproject.toml allows, but for CUDA's, and mpi4py 4.0, which has no wheel.
test-floors:
	$(PYTHON) -m venv .floors
	grep -oE '"[a-z0-9-]+>=[0-9.]+' pyproject.toml | grep -vE 'cuda|nvidia|hatchling|mpi4py' | sed 's/"//; s/>=/==/' > .floors/pins
	printf 'pyarrow<18\npyparsing<3.3\npytest<9\n' >> .floors/pins  # the last that work beside those
	.floors/bin/pip install --quiet --constraint .floors/pins --editable ".[dev]"
	.floors/bin/pytest -n 2 -p no:benchmark $(ARGS)

# For a machine with a GPU and perhaps no network, so it uses $(PYTHON) as it is.
gpu-check:
	$(PYTHON) bench/gpu_check.py $(WHEELS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# These two variables can hold OpenBLAS to slow kernels, which would flatter us.
bench: .venv/.dev
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/pytest bench --benchmark-quiet -W default $(ARGS)

peers: .venv/.dev
	$(BIN)/pip install --quiet --editable ".[peers]"

.venv/.dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@
