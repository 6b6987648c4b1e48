"""The built-in benchmark `sparse`: saves between which only scattered elements change."""

import dataclasses
import functools
import statistics
from typing import Any

import jax
import jax.numpy as jnp

import shardkeep as sk
from shardkeep import _arguments
from shardkeep._errors import MismatchError
from shardkeep.bench import _checkpoint, _folder
from shardkeep.bench._check import Expected
from shardkeep.bench._definition import Context, Options, benchmark
from shardkeep.bench._metrics import Metrics


@dataclasses.dataclass(frozen=True)
class SparseOptions(Options):
    changed: float = 0.01
    steps: int = 50

    def __post_init__(self) -> None:
        _arguments.positive("changed", self.changed)
        _arguments.whole("steps", self.steps, 1)
        if self.changed > 1:
            raise MismatchError(f"changed is a share of the elements, and not {self.changed}")


@benchmark(SparseOptions)
def sparse(context: Context[SparseOptions], metrics: Metrics) -> None:
    """Reinforcement learning: each step changes a share of the elements, and is saved."""
    options = context.options
    path = context.path
    state = _checkpoint.fresh_copy(context.pytree)
    sk.save(path / "0", state)
    state = jax.block_until_ready(_change(state, options.changed, 1))
    with metrics.measure("full save"):
        full = sk.save(path / "full", state)
    with metrics.measure("first save"):
        written = [sk.save(path / "1", state, base=path / "0").written_bytes]
    for step in range(2, options.steps + 1):
        _folder.remove_together(path / str(step - 2))
        state = _change(state, options.changed, step)
        written.append(sk.save(path / str(step), state, base=path / str(step - 1)).written_bytes)
    _folder.remove_together(path / str(options.steps - 1))
    with metrics.measure("last load"):
        loaded = jax.block_until_ready(sk.load(path / str(options.steps), state))
    Expected(state).check(loaded, state)
    metrics.record("full written", full.written_bytes, "bytes", combine="sum")
    metrics.record("first written", written[0], "bytes", combine="sum")
    metrics.record("mean written", statistics.fmean(written), "bytes", combine="sum")


@functools.partial(jax.jit, static_argnums=1, donate_argnums=0)
def _change(state: Any, share: float, step: int) -> Any:
    """Negates and scales a random `share` of the floats. A new sign makes the longest patches."""

    def change(array: jax.Array) -> jax.Array:
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        is_chosen = _noise(array.shape, step) <= jnp.uint32(share * (2**32 - 1))
        return jnp.where(is_chosen, array * -1.0625, array)

    return jax.tree.map(change, state)


def _noise(shape: tuple[int, ...], step: int) -> jax.Array:
    """A hash of the step and of each element's position. `jax.random` takes far longer on a CPU."""
    bits = jnp.full(shape, step, jnp.uint32)
    for axis in range(len(shape)):
        for addend in (1, jax.lax.broadcasted_iota(jnp.uint32, shape, axis), 1):
            bits = (bits + addend) * jnp.uint32(0x9E3779B1)
            bits ^= bits >> 15
    return bits
