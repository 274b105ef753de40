PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test bench

demo: .venv/.base
	$(BIN)/seekloader demo

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

bench: .venv/.bench
	$(BIN)/python benchmarks/bench.py

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# verl pins an older transformers, so it and the little that it needs come without dependencies.
.venv/.dev: .venv/.base requirements/dev.txt requirements/peers.txt requirements/verl.txt
	$(INSTALL) --requirement requirements/dev.txt
	$(INSTALL) --no-deps --requirement requirements/peers.txt --requirement requirements/verl.txt
	touch $@

.venv/.bench: .venv/.base requirements/bench.txt
	$(INSTALL) --requirement requirements/bench.txt
	touch $@
