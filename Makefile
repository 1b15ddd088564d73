# `make test` and `make demo` set up all they need in .venv.

PYTHON ?= python3
# The newest by default. For example: make test PYTHON=python3.12 TORCH=torch==2.11.0
TORCH ?=
# For example: make demo ARGS='--target triton'
ARGS ?=

BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: test lint demo setup browser

test: lint browser
	$(BIN)/pytest -n auto $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python mlc
	$(BIN)/lint-imports

demo: $(INSTALLED)
	$(BIN)/python -m examples.minilm $(ARGS)

setup: $(INSTALLED)

# For the tests of `mlc explain`: the system's Chromium, else Debian's (as root), else Playwright's.
browser: $(INSTALLED)
	@command -v chromium >/dev/null \
	|| { [ "$$(id -u)" = 0 ] && apt-get update -qq \
	     && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium; } \
	|| $(BIN)/playwright install chromium \
	|| echo "No Chromium could be installed, so the tests that need one will skip."

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e '.[dev]' $(TORCH)
	touch $@
