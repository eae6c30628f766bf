PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo test test-all lint install

demo: install
	$(BIN)/probekit run recipes/mask_low.yaml

test: .venv/with-dev
	$(PYTEST) -m "not slow"

# What `test` leaves out: clean installs, Ray, killed runs, notebooks, and the browser (needs `chromium`).
test-all: .venv/with-dev,ray
	$(PYTEST) -m slow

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
