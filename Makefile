PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
BASE := $(VENV)/.base
READY := $(VENV)/.ready
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check $(PIP_ARGS)

export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: venv demo check test test-bare lint faults bench

venv: $(READY)

# torch goes first and alone, so that a build that pip is set up to prefer, such as a CPU one, is the one it takes.
$(BASE): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "$$(grep '^torch==' constraints.txt)"
	$(INSTALL) --constraint constraints.txt --editable .
	touch $@

$(READY): $(BASE)
	$(INSTALL) --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(BASE)
	PATH="$(BIN):$$PATH" sh examples/demo.sh demo

check: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m 'not (server or slow or full_matrix)' $(ARGS)

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet $(ARGS)

# The tests that use MinIO, PostgreSQL or Chromium, as they run on a machine that has none of them.
test-bare: $(READY)
	$(BIN)/python -m pytest -p tests.support.without_programs --numprocesses 2 --dist worksteal --quiet $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m '' tests/faults

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)
