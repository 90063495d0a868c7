PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

.PHONY: demo test test-slow test-all lint

demo: .venv/.installed-demo
	$(BIN)/ruqlm train --out runs/demo --force
	$(BIN)/ruqlm generate runs/demo "كان يا ما كان"

test: .venv/.installed-test
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow"

test-slow: .venv/.installed-test-all
	bash .ci/install-tools
	$(PYTEST) -m slow

test-all: test test-slow

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".$(if $(filter demo,$*),,[$*])"
	touch $@
