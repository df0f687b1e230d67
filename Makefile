# Each target makes the environment that it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark gpu
.PRECIOUS: .venv/.with-%

demo: .venv/.with-demo
	$(BIN)/python -m captum_gpex.demo

test: .venv/.with-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/.with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.with-benchmark
	$(BIN)/pytest benchmarks

gpu: .venv/.with-benchmark
	$(BIN)/python -m benchmarks.gpu

.venv/.with-%: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
