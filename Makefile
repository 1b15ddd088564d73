# `make test` and `make demo` set up all they need in .venv.

PYTHON ?= python3
# The version that the tests are run with. With a GPU, pip picks the newest that mlc supports.
TORCH ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),,torch==2.13.0)
# For example: make demo ARGS='--target triton'
ARGS ?=

BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: test lint demo setup

test: lint
	$(BIN)/pytest -n auto $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python mlc
	$(BIN)/lint-imports

demo: $(INSTALLED)
	$(BIN)/python -m examples.minilm $(ARGS)

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(if $(TORCH),$(BIN)/pip install --quiet $(TORCH))
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@
