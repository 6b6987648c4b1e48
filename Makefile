PYTHON ?= python3
VENV ?= .venv
# Python 3.12 or later, which the newest JAX needs.
NEWEST_PYTHON ?= python3.12
NEWEST_JAX := 0.12.1

export VIRTUAL_ENV := $(abspath $(VENV))
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
BIN := $(VIRTUAL_ENV)/bin

.PHONY: build demo smollm test test-newest lint format bench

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
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile

# The tests that involve JAX, on the newest one, against a wheel in an environment of its own.
test-newest: $(VENV)/.installed $(VENV)-newest/.installed
	rm -rf dist
	$(BIN)/maturin build --quiet --locked --out dist
	$(VENV)-newest/bin/python -m pip install --quiet --no-deps --force-reinstall dist/*.whl
	$(VENV)-newest/bin/pytest --quiet --numprocesses 2 --dist loadfile -m "not jaxless"

$(VENV)-newest/.installed: requirements-dev.txt Makefile
	$(NEWEST_PYTHON) -m venv $(VENV)-newest
	sed -E 's/^(jax|jaxlib)==.*/\1==$(NEWEST_JAX)/' requirements-dev.txt > $(VENV)-newest/pins.txt
	$(VENV)-newest/bin/python -m pip install --quiet --requirement $(VENV)-newest/pins.txt
	touch $@

lint: $(VENV)/.installed
	cargo fmt --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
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
	for script in training growth object_store tier_clients command; do \
	  $(BIN)/python benchmarks/$$script.py || exit; \
	done
	cargo bench --quiet --bench scale
