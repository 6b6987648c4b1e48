"""Views and rules in jobs of real processes. Device ids vary with JAX, so none is written here."""

import contextlib
import io
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import multihost_utils

import shardkeep as sk
from shardkeep import _engine
from shardkeep.inspect import (
    pretty_memory_stats,
    print_array_stats,
    sharding_info,
    sharding_vis,
    simple_array_info,
    tree_info,
)
from shardkeep.sharding import FSDPShardingRule, MeshConfig, MeshShardingHelper, create_mesh
from tests.support import scripts
from tests.support.oracle import assert_bits, weights
from tests.support.paths import ROOT

pytestmark = pytest.mark.processes


def on_gpus(*spec):
    """In a job: a sharding with one device in each process."""
    devices = [jax.local_devices(rank)[0] for rank in range(jax.process_count())]
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ["gpus"]), P(*spec))


@contextlib.contextmanager
def prints(expected):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        yield
    lines = [line.rstrip() for line in out.getvalue().splitlines()]
    assert lines == textwrap.dedent(expected).strip("\n").splitlines()


def test_device_put(job):
    def scenario(rank):
        for array in jax.live_arrays():
            array.delete()
        array = jax.device_put(jnp.zeros((32, 32, 32), jnp.complex64), on_gpus(None, "gpus"))
        names = [f"CPU {device.id}".center(7) for device in array.sharding.mesh.devices]
        edge, blank = ["─" * len(name) for name in names], [" " * len(name) for name in names]
        inside = [f"│{'│'.join(row)}│" for row in [*[blank] * 4, names, *[blank] * 4]]
        with prints("""
            ╭─────────────── simple_array ────────────────╮
            │ shape: (32, 32, 32)                         │
            │ dtype: complex64                            │
            │ size: 256.0 KiB                             │
            │ !is_fully_addressable                       │
            │ NamedSharding: P(None, 'gpus')              │
            │ axis 1 is sharded: CPU 0 contains 0:8 (1/4) │
            │                    Total size: 32           │
            ╰─────────────────────────────────────────────╯"""):
            sharding_info(array, "simple_array")
        rule = f"{'─' * 13} showing dims [0, 1] from original shape (32, 32, 32) {'─' * 13}"
        with prints("\n".join([rule, f"┌{'┬'.join(edge)}┐", *inside, f"└{'┴'.join(edge)}┘"])):
            sharding_vis(array)
        with prints("""
                                        allocated jax arrays
            ┏━━━━━━━━━━┳━━━━━━━━━━━━━━┳━━━━━━━━━━━┳━━━━━━━━━━━━━━━━━━━━━┳━━━━━━━━━━━━━━┓
            ┃ size     ┃ shape        ┃ dtype     ┃       sharded       ┃ label        ┃
            ┡━━━━━━━━━━╇━━━━━━━━━━━━━━╇━━━━━━━━━━━╇━━━━━━━━━━━━━━━━━━━━━╇━━━━━━━━━━━━━━┩
            │ 64.0 KiB │ (32, 32, 32) │ complex64 │ ✔ (256.0 KiB total) │ simple_array │
            ├──────────┼──────────────┼───────────┼─────────────────────┼──────────────┤
            │ 64.0 KiB │              │           │                     │              │
            └──────────┴──────────────┴───────────┴─────────────────────┴──────────────┘"""):
            print_array_stats()

    job.run(scenario)


def test_closure_error_and_local_shards(job):
    def scenario(rank):
        array = jax.device_put(np.ones((32, 32, 32), np.complex64), on_gpus(None, "gpus"))
        try:
            product = jax.jit(lambda: array * 5)()
        except RuntimeError as error:
            assert "Closing over jax.Array that spans non-addressable" in str(error)
        else:  # Later versions of JAX allow the closure.
            assert jax.__version_info__ >= (0, 11) and (product.addressable_data(0) == 5).all()
        with pytest.raises(RuntimeError, match=r"Fetching value for `jax\.Array` that spans"):
            np.asarray(array)
        with prints("""
            ╭─ local_subset_np ──╮
            │ shape: (32, 8, 32) │
            │ dtype: complex64   │
            │ size: 64.0 KiB     │
            │ numpy array        │
            ╰────────────────────╯"""):
            sharding_info(np.asarray(array.addressable_data(0)), "local_subset_np")

    job.run(scenario)


def test_numpy_to_sharded_and_all_gather(job):
    def scenario(rank):
        whole = weights((128, 128))
        mine = jax.device_put(whole[:, 32 * rank : 32 * (rank + 1)], jax.local_devices()[0])
        array = jax.make_array_from_single_device_arrays(whole.shape, on_gpus(None, "gpus"), [mine])
        with prints("""
            ╭───────────── distributed_array ──────────────╮
            │ shape: (128, 128)                            │
            │ dtype: float32                               │
            │ size: 64.0 KiB                               │
            │ !is_fully_addressable                        │
            │ NamedSharding: P(None, 'gpus')               │
            │ axis 1 is sharded: CPU 0 contains 0:32 (1/4) │
            │                    Total size: 128           │
            ╰──────────────────────────────────────────────╯
            ╭───── arr_np ──────╮
            │ shape: (128, 128) │
            │ dtype: float32    │
            │ size: 64.0 KiB    │
            │ numpy array       │
            ╰───────────────────╯"""):
            sharding_info(array, "distributed_array")
            sharding_info(
                gathered := multihost_utils.process_allgather(array, tiled=True), "arr_np"
            )
        assert_bits(gathered, whole)

    job.run(scenario)


def test_host_local_to_global_and_broadcast(job):
    def scenario(rank):
        mine = np.arange(25 * rank, 25 * (rank + 1), dtype=np.int32)
        array = multihost_utils.host_local_array_to_global_array(mine, on_gpus().mesh, P("gpus"))
        first = multihost_utils.broadcast_one_to_all(mine)
        assert first.tolist() == list(range(25))
        with prints("""
            ╭──────────────── global_array ────────────────╮
            │ shape: (100,)                                │
            │ dtype: int32                                 │
            │ size: 400.0 B                                │
            │ !is_fully_addressable                        │
            │ NamedSharding: P('gpus',)                    │
            │ axis 0 is sharded: CPU 0 contains 0:25 (1/4) │
            │                    Total size: 100           │
            ╰──────────────────────────────────────────────╯
            ╭───────────────╮
            │ shape: (25,)  │
            │ dtype: int32  │
            │ size: 100.0 B │
            │ numpy array   │
            ╰───────────────╯"""):
            sharding_info(array, "global_array")
            sharding_info(first)

    job.run(scenario)


def test_shard_map(job):
    def scenario(rank):
        @jax.shard_map(mesh=on_gpus().mesh, in_specs=P(None, "gpus"), out_specs=P(None))
        def total(x):
            simple_array_info(x, "x (in shard_map)")
            return jax.lax.psum(x, "gpus")

        array = jax.device_put(np.ones((128, 128), np.float32), on_gpus(None, "gpus"))
        for function in (total, jax.jit(total)):
            with prints("""
                ╭─ x (in shard_map) ─╮
                │ shape: (128, 32)   │
                │ dtype: float32     │
                │ size: 16.0 KiB     │
                │ called in jit      │
                ╰────────────────────╯
                ╭───────── out ─────────╮
                │ shape: (128, 32)      │
                │ dtype: float32        │
                │ size: 16.0 KiB        │
                │ !is_fully_addressable │
                │ NamedSharding: P()    │
                ╰───────────────────────╯"""):
                sharding_info(out := function(array), "out")
            assert (np.asarray(out) == 4).all()

    job.run(scenario)


def test_one_process_can_look_while_the_others_do_nothing(job):
    def scenario(rank):
        array = jax.device_put(np.ones(8, np.float32), on_gpus("gpus"))
        with contextlib.redirect_stdout(io.StringIO()) as out:
            total = jax.jit(lambda x: sharding_info(x) or x.sum())(array)
            if rank == 2:
                sharding_info(total), sharding_vis(array), print_array_stats()
                pretty_memory_stats(jax.devices()[0])
                held = tree_info([array, total]).device_bytes
                assert held == {device.id: 12 for device in array.sharding.device_set}
        return out.getvalue()

    outputs = job.run(scenario)
    assert all("called in jit" in out and "contains 0:2 (1/4)" in out for out in outputs)
    assert "value: 8.0" in outputs[2] and "it is process 0's" in outputs[2]


def test_batches_are_joined_and_leaves_are_gathered_across_processes(job):
    def scenario(rank):
        helper, whole = MeshShardingHelper([-1, 2], ["data", "model"]), weights((3, 16))
        mine = whole[:, 4 * rank : 4 * (rank + 1)]
        for axes in [None, "data", "model", ("model", "data")]:
            for local in (mine, jnp.asarray(mine)):
                batch = helper.local_data_to_global_array(local, -1, axes)
                assert batch.sharding.spec == P(None, axes or ("data", "model"))
                assert_bits(batch, whole)
        assert helper.local_data_to_global_array(whole, 0, "data").shape == (12, 16)

        shard, gather = helper.make_shard_and_gather_fns(whole, P(None, "data"))
        for local in (whole, jnp.asarray(whole)):
            assert_bits(shard(local).addressable_data(0), mine)
            assert_bits(gather(shard(local)), whole)

        config = MeshConfig(["model", "data"], {"model": 2}, {"data": -1}, process_is_granule=True)
        ranks = [[device.process_index for device in row] for row in create_mesh(config).devices]
        assert ranks == [[0, 1, 2, 3]] * 2

    job.run(scenario)


def test_a_load_by_a_rule_gives_each_process_only_its_own_part(job, path):
    def scenario(rank, path):
        mesh, asked, allocate = MeshShardingHelper([-1], ["fsdp"]).mesh, [], _engine.allocate
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_engine, "allocate", lambda sizes: asked.extend(sizes) or allocate(sizes))
            got = sk.load(path, sharding=FSDPShardingRule(min_fsdp_size=100), mesh=mesh)
        assert_bits(got["w"], weights((100, 512)))
        assert got["w"].sharding.spec == P(None, "fsdp") and got["b"].is_fully_replicated
        assert sum(asked) == got["w"].nbytes // 4 + got["b"].nbytes
        sk.load(path / "nothing" if rank == 1 else path, sharding=FSDPShardingRule(), mesh=mesh)

    sk.save(path, {"w": weights((100, 512)), "b": weights((16,))})
    outcomes = job.attempt(scenario, path)
    assert list(map(type, outcomes)) == [sk.PeerError, sk.NotFoundError, sk.PeerError, sk.PeerError]


def test_the_fft_on_eight_processes_gathers_nothing():
    example = ROOT / "examples/fft.py"
    fft = subprocess.run(
        [sys.executable, example], capture_output=True, text=True, env=scripts.ENVIRONMENT
    )
    assert fft.returncode == 0, fft.stderr
    for line in [
        "╭──────────────── output_array ────────────────╮",
        "│ shape: (128, 128, 65)                        │",
        "│ size: 8.1 MiB                                │",
        "│ axis 1 is sharded: CPU 0 contains 0:16 (1/8) │",
        "jnp.fft.rfftn uses all-gather",
        "the sharded FFT uses all-to-all\n",
        "All 8 processes agree with NumPy.",
    ]:
        assert line in fft.stdout
