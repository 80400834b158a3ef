PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench peers

demo: .venv/.dev
	$(BIN)/python examples/digits.py

test: lint
	$(BIN)/pytest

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
