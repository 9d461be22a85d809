PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin

.PHONY: install demo test lint bench lock

install: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

demo: install
	PATH="$(CURDIR)/$(BIN):$$PATH" sh scripts/demo.sh $(PORT)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example, ARGS="--only builds --rounds 3"; see docs/speed.md.
bench: install
	$(BIN)/python -m benchmarks $(ARGS)

# Needs uv. The pins cover every supported Python.
lock:
	uv pip compile --quiet --universal --python-version 3.10 --extra dev --no-header --no-annotate \
		pyproject.toml --output-file requirements.txt
