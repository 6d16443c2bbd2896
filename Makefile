PYTHON ?= python3
BIN := .venv/bin

.PHONY: env test lint demo

env: .venv/installed

.venv/installed: pyproject.toml constraints.txt setup.py $(wildcard ops/*.* ops/*/*)
	$(PYTHON) -m venv .venv
	DS_BUILD_OPS=0 $(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

test: env
	$(BIN)/python -m pytest

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: env
	$(BIN)/python examples/demo.py runs/demo
