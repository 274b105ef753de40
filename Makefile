PYTHON ?= python3
BIN := .venv/bin
# Compiling every file of the frameworks takes minutes. Those that are imported get cached then.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check
# Torch comes from wherever pip is set up to look. For the many other packages, uv is far quicker.
UV := $(BIN)/uv pip install --quiet --system-certs --python .venv
PINS := --constraint constraints.txt
PYTEST := -m pytest --quiet --numprocesses 2 --dist worksteal
SIDE_BY_SIDE := $(MAKE) --no-print-directory --jobs 2

# These need other people's packages, or take minutes. `make test` leaves them to `make test-rest`.
SLOW_TESTS := tests/integrations tests/peers tests/gpu tests/test_benchmarks.py \
	tests/test_docs.py tests/test_train_ddp.py tests/test_train_fsdp.py tests/test_remote_data.py \
	tests/changes/test_regrouping.py tests/changes/test_state_machine.py \
	tests/loader/test_interrupts.py tests/loader/test_soak.py \
	tests/ranks/test_differential_ranks.py tests/streams/test_stream_ending.py \
	tests/streams/test_stream_resizing.py tests/tools/audit tests/tools/cli/test_check.py \
	tests/tools/cli/test_demo.py tests/tools/cli/test_inspect_frameworks.py

# An overlay is a folder of other package versions, which PYTHONPATH puts in front of .venv's.
OVERLAYS := $(CURDIR)/.venv/overlays

# A stack is a whole environment of 6 to 7 GB. Each interpreter is a path, or a version for uv.
STACKS ?= oldest middle newest
STACK_FOLDER ?= .venv/stacks
PYTHON_oldest ?= 3.11
PYTHON_middle ?= 3.14
PYTHON_newest ?= 3.15
# Their versions of transformers lack some features.
MARKS_oldest := and not newest
MARKS_middle := $(MARKS_oldest)
STACK_TESTS ?= -m "not verl $(MARKS_$*)" --ignore tests/peers --ignore tests/test_benchmarks.py \
	--ignore tests/integrations/test_torchtitan.py

.PHONY: demo test test-all test-rest lint test-floors test-verl test-versions test-gpu bench

demo: .venv/.base
	$(BIN)/seekloader demo

test: lint
	$(BIN)/python $(PYTEST) $(addprefix --ignore ,$(SLOW_TESTS))

test-all: test
	$(MAKE) --no-print-directory test-rest

test-rest: .venv/.compiled $(OVERLAYS)/floors/.done $(OVERLAYS)/verl/.done
	$(BIN)/python $(PYTEST) -m "not verl" $(SLOW_TESTS)
	$(SIDE_BY_SIDE) test-verl test-floors

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that are left out are the slowest, and would take CI past its time.
test-floors: .venv/.peers $(OVERLAYS)/floors/.done
	PYTHONPATH=$(OVERLAYS)/floors $(BIN)/python $(PYTEST) -m "not verl and not newest" \
		-k "not example and not spawns and not RLOO" \
		tests/integrations tests/tools/cli/test_check.py tests/tools/cli/test_inspect_frameworks.py

test-verl: .venv/.peers $(OVERLAYS)/verl/.done
	PYTHONPATH=$(OVERLAYS)/verl $(BIN)/python -m pytest --quiet -m verl tests/integrations

test-gpu: .venv/.dev
	SEEKLOADER_TEST_DEVICE=cuda $(BIN)/python -m pytest --quiet tests/gpu

test-versions: $(STACKS:%=test-stack-%)

test-stack-%: .venv/.uv
	$(BIN)/uv venv --quiet --allow-existing --python $(PYTHON_$*) $(STACK_FOLDER)/$*
	$(BIN)/uv pip install --quiet --upgrade --compile-bytecode --python $(STACK_FOLDER)/$* \
		--requirement requirements/stacks/$*.txt --editable .
	$(STACK_FOLDER)/$*/bin/python $(PYTEST) $(STACK_TESTS)

bench: .venv/.bench
	$(BIN)/python benchmarks/bench.py
	$(BIN)/python benchmarks/pretraining.py

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) $(PINS) --editable .
	touch $@

.venv/.dev: .venv/.uv requirements/dev.txt
	$(UV) $(PINS) --requirement requirements/dev.txt
	touch $@

# These come without their dependencies, which would replace torch, transformers and datasets.
NO_DEPS := requirements/peers.txt requirements/verl.txt requirements/torchtitan.txt
.venv/.peers: .venv/.dev .venv/.bench $(NO_DEPS)
	$(UV) $(PINS) --no-deps $(addprefix --requirement ,$(NO_DEPS))
	touch $@

.venv/.bench: .venv/.uv requirements/bench.txt
	$(UV) $(PINS) --requirement requirements/bench.txt
	touch $@

# Both of pytest's processes would otherwise compile the same files. The tests report errors.
.venv/.compiled: .venv/.peers
	-$(BIN)/python -m pytest --quiet --collect-only > /dev/null
	touch $@

.venv/.uv: .venv/.base
	$(PIP) $(PINS) uv
	touch $@

$(OVERLAYS)/%/.done: requirements/overlays/%.txt | .venv/.uv
	rm -rf $(@D)
	$(UV) --no-deps --target $(@D) --requirement $<
	touch $@
