PYTHON ?= python3
BIN := .venv/bin
# Tests start many interpreters, and each would compile the package again without bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: run test test-slow lint clean-install

run: .venv/installed
	$(BIN)/fusewright demo

test: .venv/installed-for-tests
	$(PYTEST) -m 'not slow'

test-slow: .venv/installed-for-tests
	$(PYTEST) -m slow

lint: .venv/installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

clean-install:
	$(PYTHON) tests/e2e/clean_install.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/installed-for-tests: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[test]'
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps nvidia-cutlass==4.2.0.0
	@touch $@ .venv/installed
