PYTHON ?= python3
VENV ?= .venv

export VIRTUAL_ENV := $(abspath $(VENV))
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
BIN := $(VIRTUAL_ENV)/bin

.PHONY: build demo smollm test lint format bench

# Builds the engine, optimised, and installs the package into $(VENV) in place.
build: $(VENV)/.installed
	$(BIN)/maturin develop --quiet

$(VENV)/.installed: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@

demo: build
	$(BIN)/python examples/train.py

smollm: build
	$(BIN)/python examples/smollm.py

test: lint build
	cargo test --locked --quiet --workspace --exclude shardkeep-python
	cargo run --locked --quiet --example reshard
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile

lint: $(VENV)/.installed
	cargo fmt --check
	cargo clippy --locked --quiet --workspace --all-targets -- --deny warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: $(VENV)/.installed
	cargo fmt
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

# The figures of docs/performance.md, and the README's chart. Run it on a quiet machine.
bench: export PYTHONPATH := tests
bench: build
	$(BIN)/python -m shardkeep.bench benchmarks/train.yaml --chart docs/benchmark.svg
	for suite in many tmpfs processes serializer loop tiers; do \
	  $(BIN)/python -m shardkeep.bench benchmarks/$$suite.yaml || exit; \
	done
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/tier_clients.py
	cargo bench --quiet --bench scale
