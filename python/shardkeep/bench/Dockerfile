# An image that runs benchmark suites. `python -m shardkeep.bench image` builds it from a checkout.
# The base image needs apt, and Python 3.11 or later with pip.
ARG BASE_IMAGE=python:3.12-slim

FROM rust:1-slim AS rust

# The wheel is built on the base image, so that it fits that image's C library.
FROM ${BASE_IMAGE} AS wheel
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
RUN apt-get update && apt-get install --yes --no-install-recommends build-essential ca-certificates
WORKDIR /source
COPY . .
RUN python3 -m pip wheel --no-deps --wheel-dir /wheels .

FROM ${BASE_IMAGE}
ARG JAX_REQUIREMENT=jax
ARG JAX_PIP_OPTIONS=""
# JAX is named again beside the contenders, so that none of them can change its version.
RUN python3 -m pip install --no-cache-dir --upgrade ${JAX_PIP_OPTIONS} "${JAX_REQUIREMENT}" \
 && python3 -m pip install --no-cache-dir \
      "jax==$(python3 -c 'from importlib.metadata import version; print(version("jax"))')" \
      orbax-checkpoint safetensors
COPY --from=wheel /wheels /wheels
RUN python3 -m pip install --no-cache-dir "$(ls /wheels/shardkeep-*.whl)[bench]"
ENV PYTHONUNBUFFERED=1
WORKDIR /bench
ENTRYPOINT ["python3", "-m", "shardkeep.bench"]
