PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test test-slow lint format stubs constraints bench-env

run: $(VENV)/.core
	$(BIN)/psctl run $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -m 'not slow' $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

stubs: $(VENV)/.dev
	$(BIN)/python -m tests.idl.stubs > idl/__init__.pyi

bench-env: $(VENV)/.bench

# Pins what the newest releases resolve to, from an empty environment.
constraints:
	rm -rf build/pins && $(PYTHON) -m venv build/pins
	build/pins/bin/pip install --quiet --editable '.[dev,bench]'
	build/pins/bin/pip freeze --exclude-editable > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "psserver needs Python 3.11 or later; try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: setup.cfg constraints.txt | $(BIN)/pip
	@echo "Installing psserver and TensorFlow into $(VENV); the first time takes a few minutes."
	$(PIP) --editable .
	@touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.core
	$(PIP) --editable '.[$*]'
	@touch $@
