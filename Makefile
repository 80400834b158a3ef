PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-cuda gpu-check lint bench peers

demo: .venv/.dev
	$(BIN)/python examples/digits.py

test: lint
	$(BIN)/pytest -n 2 -p no:benchmark
	$(MAKE) test-cuda

# Needs no GPU: the kernels run in their twin on the CPU, and are compiled for GPUs without being run.
test-cuda: .venv/.dev
ifeq ($(shell uname -s),Linux)
	FASTNN_CUDA_TWIN=1 $(BIN)/pytest -n 2 -p no:benchmark --dist worksteal --cuda tests/test_conformance.py tests/gpu \
		tests/test_functions.py
else
	@echo "Leaving out the CUDA checks: the dev extra installs CUDA's compiler only on Linux."
endif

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
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
