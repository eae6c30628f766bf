PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo test test-all test-floors gpu lint install

demo: install
	$(BIN)/probekit run recipes/mask_low.yaml

test: .venv/with-dev
	$(PYTEST) -m "not slow"

# What `test` leaves out: clean installs, Ray, killed runs, notebooks, and browsers (needs `chromium` and `firefox-esr`).
test-all: .venv/with-dev,ray
	$(PYTEST) -m slow

# `test` on the oldest versions that are allowed, in an environment of its own.
test-floors:
	$(PYTHON) -m venv .venv-floors
	.venv-floors/bin/python -m pip install -c floors.txt -e ".[dev]"
	$(subst $(BIN),.venv-floors/bin,$(PYTEST)) -m "not slow"

# Checks and benchmarks a GPU. After `make install` it needs no network.
gpu:
	$(BIN)/python tests/check_device.py $(DEVICE)
	$(BIN)/python tests/check_ranks.py $(DEVICE)
	$(BIN)/python tests/two_ranks_training.py
	$(BIN)/python benchmarks/gpu.py --device $(DEVICE)
	$(BIN)/python benchmarks/decoding.py --random-on $(DEVICE)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit("probekit needs Python 3.11 or newer." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/with-%: .venv/installed
	$(BIN)/python -m pip install -c constraints.txt -e ".[$*]"
	touch $@
