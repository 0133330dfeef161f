PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PARALLEL ?= --numprocesses 2 --dist loadfile

.PHONY: run test test-slow test-differential test-backends test-pytorch test-gpu test-oldest test-engines ci-env lint format stubs constraints bench-env

run: $(VENV)/.core
	$(BIN)/psctl run $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -m 'not slow and not engines and not differential' --ignore=tests/pytorch $(PARALLEL) $(ARGS)

test-slow: $(VENV)/.dev $(VENV)/.backends
	$(BIN)/pytest -m slow --ignore=tests/pytorch $(PARALLEL) $(ARGS)

# These run tests/differential on each of BACKENDS, or tests/pytorch.
BACKENDS ?= tensorflow jax torch
ON_BACKENDS = for backend in $(BACKENDS); do \
  KERAS_BACKEND=$$backend $(BIN)/pytest tests/differential $(PARALLEL:loadfile=load) $(1) $(ARGS) || exit; done

test-differential: $(VENV)/.dev $(VENV)/.differential test-pytorch
	$(call ON_BACKENDS)

test-backends: $(VENV)/.dev $(VENV)/.backends
	$(call ON_BACKENDS,-m 'not differential')

test-pytorch: $(VENV)/.dev $(VENV)/.lightning $(VENV)/.transformers
	$(BIN)/pytest tests/pytorch $(PARALLEL:loadfile=load) $(ARGS)

# For a machine that has PyTorch or JAX with CUDA. It adds what the tests need beside them, and no TensorFlow.
test-gpu:
	@if ! nvidia-smi --list-gpus >/dev/null 2>&1; then echo "skipped: nvidia-smi finds no GPU"; else \
	  $(MAKE) --no-print-directory build/gpu/.ready && build/gpu/bin/python -m tests.on_gpu; fi

build/gpu/.ready: setup.cfg
	$(PYTHON) -m venv --system-site-packages build/gpu
	build/gpu/bin/python -m tests.on_gpu --install
	@touch $@

test-oldest: $(VENV)/.dev build/oldest/.ready
	PYTHONPATH=$(abspath build/oldest) $(MAKE) test-backends

build/oldest/.ready: setup.cfg
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/oldest "keras==$$(sed -n 's/.*keras>=\([0-9.]*\).*/\1/p' setup.cfg)"
	@touch $@

# Needs root. The namespace has only loopback, and everything in it ends with the tests.
test-engines: $(VENV)/.dev $(VENV)/.engines build/clients/.ready
	unshare --net --pid --fork --mount-proc --kill-child sh -c \
	  'ip link set lo up && ip address add 127.0.0.2/8 dev lo && \
	   PATH="$(abspath $(BIN)):$$PATH:/usr/sbin" $(BIN)/pytest -m engines tests/engines "$$@"; exit $$?' - $(ARGS)

# Other projects' clients, whose pins do not fit beside TensorFlow's.
build/clients/.ready:
	$(PYTHON) -m venv build/clients
	build/clients/bin/pip install --quiet --no-compile 'tritonclient[http]==2.75.0' kserve==0.21.0
	@touch $@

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

# One run of pip is quicker than one for each extra.
ci-env: | $(BIN)/pip
	$(PIP) --editable '.[dev,backends,lightning,transformers,engines]'
	@for part in core dev backends lightning transformers engines; do touch $(VENV)/.$$part; done

# Pins what the newest releases resolve to, from an empty environment.
constraints:
	rm -rf build/pins && $(PYTHON) -m venv build/pins
	build/pins/bin/pip install --quiet --editable '.[dev,differential,engines,bench]'
	build/pins/bin/pip freeze --exclude-editable > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 14) else "the pinned packages need Python 3.11 to 3.13; try make PYTHON=python3.13")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: setup.cfg constraints.txt | $(BIN)/pip
	@echo "Installing psserver and TensorFlow into $(VENV); the first time takes a few minutes."
	$(PIP) --editable .
	@touch $@

EXTRAS := dev backends differential lightning transformers engines bench
$(EXTRAS:%=$(VENV)/.%): $(VENV)/.%: $(VENV)/.core
	$(PIP) --editable '.[$*]'
	@touch $@
