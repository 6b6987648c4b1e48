PYTHON ?= python3
VENV ?= .venv
# Python 3.12 or later, which the newest JAX needs.
NEWEST_PYTHON ?= python3.12
NEWEST_JAX := 0.12.1
NEWEST_FLAX := 0.12.12
TORCH := 2.14.1
# Python 3.11 or 3.12, for which the oldest NumPy has wheels.
OLDEST_PYTHON ?= $(NEWEST_PYTHON)
# The Cargo profile that the Python tests run on. `dev` builds in half the time, and checks overflows.
PROFILE ?= dev
ARM := aarch64-unknown-linux-gnu
IS_LINUX := $(filter Linux,$(shell uname))

export VIRTUAL_ENV := $(abspath $(VENV))
# Python compiles the modules that are imported, once. pip would take a minute to compile them all.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
BIN := $(VIRTUAL_ENV)/bin
SITE := $(abspath target/site)
PIP := python -m pip install --quiet --disable-pip-version-check --no-compile
# Three workers fill two cores, since tests wait for servers and timeouts. Sorted by their number of
# tests, the slowest files would come last.
PYTEST := pytest --quiet --numprocesses 3 --dist loadfile --no-loadscope-reorder
# The bindings have no Rust tests. They are selected so that all dependencies are those of the wheel.
CARGO_TEST := cargo test --locked --quiet --workspace

.PHONY: bench build check conformance demo dist docs format lint smollm test test-arm \
  test-frameworks test-models test-newest test-oldest test-posed test-stress test-torch wheel

# Builds the engine, optimised, and installs the package into $(VENV) in place.
build: $(VENV)/.installed
	$(BIN)/maturin develop --quiet

$(VENV)/.installed: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/$(PIP) --requirement requirements-dev.txt
	touch $@

$(VENV)/.%-installed: requirements-%.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/$(PIP) --requirement $<
	touch $@

# On the wheel that the tests use, which builds in half the time. Its speed is not the product's.
demo: wheel
	PYTHONPATH=$(SITE) $(BIN)/python examples/train.py

smollm: build
	$(BIN)/python examples/smollm.py

# Weight maps on SmolLM2 and GPT-2, which are downloaded from Hugging Face.
test-models: build
	$(BIN)/pytest --quiet tests/views/real_weights.py

# The quick loop: the linters, Rust's unit tests, and the Python tests that are not marked slow.
# `--lib` would build a test program even for the bindings.
check: lint wheel
	$(CARGO_TEST) --exclude shardkeep-python --lib
	PYTHONPATH=$(SITE) $(BIN)/$(PYTEST) -m "not slow"

test: lint wheel conformance
	$(CARGO_TEST)
	PYTHONPATH=$(SITE) $(BIN)/$(PYTEST) -m "not stress"

# The rest of the Python tests: kills, interrupts, bad networks, and limits on memory and requests.
test-stress: wheel
	PYTHONPATH=$(SITE) $(BIN)/$(PYTEST) -m stress

# The stores' conformance suite as a program, which the Python tests run against their buckets.
conformance:
	mkdir -p target
	$(CARGO_TEST) --test conformance --no-run --message-format=json-render-diagnostics > target/$@.json
	cp "$$(sed -n 's|.*"executable":"\([^"]*/conformance-[^"]*\)".*|\1|p' target/$@.json)" target/$@

# CPU devices take the code path of GPUs, and saves and loads run under JAX's transfer guard.
test-posed: wheel
	SHARDKEEP_POSE_AS=gpu PYTHONPATH=$(SITE) $(BIN)/$(PYTEST) -m posed

# To save time, leaves out the tests that need a bucket, or mainly test storage and formats.
test-newest: wheel $(VENV)-newest/.installed
	PYTHONPATH=$(SITE) $(VENV)-newest/bin/$(PYTEST) -m "not engine and not bucket"

# MaxText and Tunix under `shardkeep run`, and the maps into MaxText's layout, for which transformers
# is the oracle. Only they run in those environments, and pytest does not.
test-frameworks: export FRAMEWORKS_PYTHON := $(VIRTUAL_ENV)-frameworks/bin/python
test-frameworks: export TORCH_PYTHON := $(VIRTUAL_ENV)-torch/bin/python
test-frameworks: wheel $(VENV)-frameworks/.installed $(VENV)-torch/.installed
	PYTHONPATH=$(SITE) $(BIN)/$(PYTEST) -rs tests/frameworks/check_*.py

# PyTorch, transformers and peft as oracles. Only they run in that environment, and pytest does not.
test-torch: export TORCH_PYTHON := $(VIRTUAL_ENV)-torch/bin/python
test-torch: wheel $(VENV)-torch/.installed
	PYTHONPATH=$(SITE) $(BIN)/$(PYTEST) -rs tests/pytorch/check_*.py

# The core, training and multi-process tests, and those of `install()`, on the oldest JAX, NumPy and
# Orbax that the package allows.
test-oldest: wheel $(VENV)-oldest/.installed
	PYTHONPATH=$(SITE) $(VENV)-oldest/bin/$(PYTEST) -m "not engine and not bucket" \
	  tests/core tests/training tests/distributed tests/orbax_api/under

# Needs Rust's standard library for $(ARM), and Debian's gcc-aarch64-linux-gnu and qemu-user.
test-arm: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER := aarch64-linux-gnu-gcc
test-arm: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER := qemu-aarch64 -L /usr/aarch64-linux-gnu
test-arm:
	cargo test --locked --quiet --target $(ARM) --lib --test golden \
	  --package shardkeep-array --package shardkeep-format --package shardkeep

# The sdist, and a wheel that is built from it. On Linux, Zig links that wheel to an old glibc.
dist: $(VENV)/.dist-installed
	$(BIN)/maturin build --locked --release --sdist --out dist $(if $(IS_LINUX),--zig --compatibility manylinux_2_28)

# The manual as a site, in target/docs/site. A broken link or anchor fails the build, but not
# under `--quiet`.
docs: $(VENV)/.docs-installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# Tests run on an installed wheel. It is apart from `make build`'s, and serves every Python.
wheel: $(VENV)/.installed
	rm -rf target/wheel $(SITE)
	$(BIN)/maturin build --quiet --locked --profile $(PROFILE) --features shared-build --out target/wheel
	$(BIN)/$(PIP) --no-deps --target $(SITE) target/wheel/*.whl

$(VENV)-newest/.installed: requirements-dev.txt Makefile
	$(NEWEST_PYTHON) -m venv $(VENV)-newest
	sed -E 's/^(jax|jaxlib)==.*/\1==$(NEWEST_JAX)/; s/^flax==.*/flax==$(NEWEST_FLAX)/' \
	  requirements-dev.txt > $(VENV)-newest/pins.txt
	$(VENV)-newest/bin/$(PIP) --requirement $(VENV)-newest/pins.txt
	touch $@

$(VENV)-frameworks/.installed: requirements-frameworks.txt
	$(NEWEST_PYTHON) -m venv --clear $(VENV)-frameworks
	$(VENV)-frameworks/bin/$(PIP) --no-deps --requirement $<
	touch $@

# From conda-forge, since the build that pip finds brings gigabytes of CUDA.
$(VENV)-torch/.installed: requirements-torch.txt
	micromamba create --quiet --yes --prefix $(VIRTUAL_ENV)-torch --channel conda-forge \
	  python=3.13 pip pytorch-cpu=$(TORCH)
	$(VENV)-torch/bin/$(PIP) --requirement $<
	touch $@

$(VENV)-oldest/.installed: requirements-oldest.txt
	$(OLDEST_PYTHON) -m venv $(VENV)-oldest
	$(VENV)-oldest/bin/$(PIP) --requirement $<
	touch $@

lint: $(VENV)/.installed
	cargo fmt --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --locked --quiet --workspace --all-targets -- --deny warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache --no-logo

format: $(VENV)/.installed
	cargo fmt
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

# The figures of docs/performance.md, and the README's chart. Run it on a quiet machine.
bench: export PYTHONPATH := .
bench: build
	$(BIN)/python -m shardkeep.bench benchmarks/train.yaml --chart docs/benchmark.svg
	for suite in many tmpfs processes serializer loop sparse live tiers real_weights computed pytorch; do \
	  $(BIN)/python -m shardkeep.bench benchmarks/$$suite.yaml || exit; \
	done
	for suite in training idle growth mappings; do \
	  $(BIN)/python -m shardkeep.bench benchmarks/$$suite.yaml --details || exit; \
	done
	for suite in object_store live local_steps local_steps_large; do \
	  $(BIN)/python benchmarks/slow_bucket.py benchmarks/$$suite.yaml || exit; \
	done
	SHARDKEEP_POSE_AS=gpu $(BIN)/python -m shardkeep.bench benchmarks/posed.yaml
	SHARDKEEP_POSE_AS=gpu $(BIN)/python benchmarks/slow_bucket.py benchmarks/object_store.yaml --only "onto devices" --only plain
	for script in failures rounds bucket_requests tier_clients command; do \
	  $(BIN)/python benchmarks/$$script.py || exit; \
	done
	PYTHONPATH=examples $(BIN)/python benchmarks/live_training.py
	cargo bench --quiet --bench scale --bench codec
