"""A real 3-D FFT of an array that is spread over 8 processes, computed with no all-gather."""

import functools
import multiprocessing
import os
import socket
import sys

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=1"

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib import _jax

from shardkeep.inspect import sharding_info
from shardkeep.sharding import MeshShardingHelper

PROCESSES, SHAPE = 8, (128, 128, 128)


def bind_collectives_to_loopback() -> None:
    """JAX would listen on the address of the host's name, and has no public setting for that."""
    make = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = lambda **options: make(**options | {"hostname": "127.0.0.1"})


def join_job(rank: int, address: str) -> None:
    """On this machine's loopback. On a cluster, `jax.distributed.initialize()` will do."""
    jax.distributed.initialize(
        address,
        PROCESSES,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    # JAX would bind its CPU collectives to the address of the host's name.
    make = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = lambda **options: make(**options | {"hostname": "127.0.0.1"})


def work(rank: int, address: str) -> None:
    join_job(rank, address)
    helper = MeshShardingHelper([-1], ["gpus"])
    slabs = jax.P(None, "gpus")

    @functools.partial(helper.sjit, in_shardings=slabs, out_shardings=slabs)
    @jax.shard_map(mesh=helper.mesh, in_specs=slabs, out_specs=slabs)
    def rfftn(slab: jax.Array) -> jax.Array:
        # Axes 0 and 2 are whole here. Then the processes trade pieces, to make axis 1 whole.
        slab = jnp.fft.fft(jnp.fft.rfft(slab, axis=2), axis=0)
        slab = jax.lax.all_to_all(slab, "gpus", split_axis=0, concat_axis=1, tiled=True)
        slab = jnp.fft.fft(slab, axis=1)
        return jax.lax.all_to_all(slab, "gpus", split_axis=1, concat_axis=0, tiled=True)

    def noise(seed: int) -> np.ndarray:
        shape = (SHAPE[0], SHAPE[1] // PROCESSES, SHAPE[2])
        return np.random.default_rng(seed).standard_normal(shape, np.float32)

    signal = helper.local_data_to_global_array(noise(rank), batch_axis=1)
    program = rfftn.lower(signal).compile()
    spectrum = program(signal)

    # Only to check the result does each process make the whole input.
    (mine,) = spectrum.addressable_shards
    expected = np.fft.rfftn(np.concatenate([noise(i) for i in range(PROCESSES)], axis=1))
    np.testing.assert_allclose(mine.data, expected[mine.index], atol=0.01)

    if rank == 0:
        sharding_info(signal, "input_array")
        sharding_info(spectrum, "output_array")
        plain = helper.sjit(jnp.fft.rfftn, slabs, slabs).lower(signal).compile()
        for name, compiled in [("jnp.fft.rfftn", plain), ("the sharded FFT", program)]:
            found = [op for op in ("all-gather", "all-to-all") if op in compiled.as_text()]
            print(f"{name} uses {' and '.join(found)}", flush=True)
    jax.distributed.shutdown()


if __name__ == "__main__":
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    spawn = multiprocessing.get_context("forkserver")
    spawn.set_forkserver_preload(["shardkeep.sharding"])  # JAX is imported once, not eight times.
    workers = [spawn.Process(target=work, args=(i, address), daemon=True) for i in range(PROCESSES)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        if worker.exitcode:
            sys.exit(f"{worker.name} failed")
    print(f"All {PROCESSES} processes agree with NumPy.")
