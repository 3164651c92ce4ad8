PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
# Idle OpenMP threads sleep, so that one worker's do not spin on the core that the other worker needs.
PYTEST := OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: test lint sweep demo setup

test: lint
	$(PYTEST) -m "not slow"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

sweep: setup
	$(PYTEST) -m slow

demo: setup
	$(BIN)/ingot demo

setup: .venv/installed

.venv/installed: pyproject.toml $(wildcard requirements/*.txt)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Ingot needs Python 3.11 or later: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) -r requirements/torch.txt
	$(PIP) -r requirements/development.txt
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.version.cuda)' || $(PIP) -r requirements/nvrtc.txt
	$(PIP) --no-deps --no-build-isolation --editable .
	touch $@
