"""Saving and loading in jobs of several processes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardkeep as sk
from shardkeep import _engine
from tests.support import releases
from tests.support.accelerators import posing
from tests.support.jobs import Job, coordinator_keys, spread
from tests.support.oracle import assert_bits, assert_same, flip, noise, scatter

pytestmark = pytest.mark.posed


VALUES = {
    "rows": noise((2048, 1024), jnp.bfloat16),
    "columns": noise((48, 64), np.int32),
    "half replicated": noise((1024, 4096), seed=1),
    "replicated": noise((4096, 2048), seed=2),
    "flags": noise((16, 3), bool),
    "scalar": noise((), np.int32),
    "empty": noise((0, 16)),
}
SAVED = {"rows": (["x"],), "columns": ([None, "x"],), "half replicated": (["y"], (-1, 2))}
OTHER = {"rows": ([None, "x"],), "replicated": (["x", "y"], (2, -1)), "flags": (["x"], (2, -1))}


def state(specs):
    return {name: spread(value, *specs.get(name, ())) for name, value in VALUES.items()}


def assert_values(tree):
    for name, value in VALUES.items():
        assert_bits(tree[name], value)


def save(rank, path):
    tree = state(SAVED) | {"host": np.arange(5), "local": jnp.arange(3), "step": 7}
    # The order of a dict is no part of what processes must agree on.
    report = sk.save(path, dict(reversed(tree.items())) if rank % 2 else tree, compression="none")
    assert (path / "root.shardkeep").exists()
    return report


def load(rank, path):
    for specs, broadcast in itertools.product((SAVED, OTHER), (False, True)):
        like = state(specs) | {"host": np.zeros(5, int), "local": jnp.zeros(3, int), "step": 0}
        got = sk.load(path, like, broadcast=broadcast)
        assert_values(got)
        assert all(got[name].sharding == like[name].sharding for name in VALUES)
        assert_same([got["host"], got["local"], got["step"]], [np.arange(5), jnp.arange(3), 7])


@pytest.mark.parametrize(("processes", "devices"), [(2, 1), (8, 1)])
def test_a_checkpoint_from_n_processes_loads_on_m_and_on_one(job, tmp_path, processes, devices):
    with Job(processes, devices) as other:
        other.run(save, tmp_path / "theirs")
        job.run(save, tmp_path / "ours")
        other.run(load, tmp_path / "ours")
    job.run(load, tmp_path / "theirs")
    assert_values(sk.load(tmp_path / "theirs"))


def test_every_byte_is_written_once_and_the_work_is_even(job, path):
    reports = job.run(save, path)
    written = [report.written_bytes for report in reports]
    assert sum(written) == reports[3].stored_bytes == sum(f.stat().st_size for f in path.iterdir())
    assert reports[0].nbytes < sum(written) < 1.002 * reports[0].nbytes
    assert max(written) - min(written) <= 1 << 20


def test_on_the_same_mesh_a_process_needs_only_its_own_files(job, path):
    job.run(lambda rank, path: sk.save(path, spread(VALUES["rows"], ["x"])), path)
    for file in path.glob("*-p2*"):
        file.unlink()

    def load(rank, path):
        try:
            sk.load(path, spread(VALUES["rows"], ["x"]))
        except sk.CorruptError:
            return "corrupt"
        except sk.PeerError as error:
            return error.rank

    assert job.run(load, path) == [2, 2, "corrupt", 2]


@pytest.mark.parametrize("platform", [None, "gpu"])
def test_broadcast_reads_replicated_data_once_for_the_job(job, path, platform):
    nbytes = job.run(save, path)[0].nbytes

    def load(rank, path, broadcast, platform):
        monitors, reads = set(), _engine.Reads
        with pytest.MonkeyPatch.context() as patch, posing(platform):
            patch.setattr(_engine, "Reads", lambda monitor: monitors.add(monitor) or reads(monitor))
            like = state(SAVED) | {"host": np.zeros(5, int), "local": jnp.zeros(3, int), "step": 0}
            assert_values(sk.load(path, like, broadcast=broadcast, memory_limit=32 << 20))
        return monitors.pop().progress()[0]

    read = job.run(load, path, True, platform)
    assert sum(read) == nbytes
    assert max(read) < 1.2 * nbytes / 4
    assert sum(job.run(load, path, False, platform)) > 3 * nbytes


def test_each_process_gets_its_own_value_back(job, path):
    def round_trip(rank, path):
        own = {"at": 10 * rank, "order": np.arange(rank), f"only {rank}": jnp.full(2, rank)}
        tree = {
            "z": sk.PerProcess(rank),
            "w": spread(VALUES["rows"], ["x"]),
            "data": sk.PerProcess(own),
        }
        sk.save(path, tree)
        blank = {key: value * 0 for key, value in own.items()}
        got = sk.load(path, tree | {"z": sk.PerProcess(-1), "data": sk.PerProcess(blank)})
        assert_same([got["z"].value, got["data"].value], [rank, own])

    job.run(round_trip, path)
    plain = sk.load(path)
    assert plain["z"] == [0, 1, 2, 3]
    assert_same(
        plain["data"][2], {"at": 20, "order": np.arange(2), "only 2": np.full(2, 2, np.int32)}
    )
    with pytest.raises(sk.MismatchError, match="z: saved by 4 processes, and loaded by 1"):
        sk.load(path, {"z": sk.PerProcess(0)}, select="z/*")


def test_an_array_on_some_of_the_processes_is_saved_and_loaded(job, path):
    def round_trip(rank, path):
        mesh = jax.sharding.Mesh(np.array(jax.devices()[2:6]), ("x",))
        sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
        value = VALUES["columns"]
        with releases.arrays_without_local_shards():
            array = jax.make_array_from_callback(
                value.shape, sharding, value.__getitem__, value.dtype
            )
            sk.save(path, array)
            assert_bits(sk.load(path, array), value)

    job.run(round_trip, path)
    assert_bits(sk.load(path), VALUES["columns"])


def test_one_process_can_load_host_arrays_alone(job, path):
    job.run(save, path)
    job.run(lambda rank, path: rank != 1 or assert_values(sk.load(path)), path)


def test_background_saves_overlap_with_collectives_and_leave_no_keys(job, tmp_path):
    def train(rank, folder):
        step = jax.jit(lambda w: w + w.sum() % 7, donate_argnums=0)
        w, pending, sums = spread(np.arange(4096, dtype=np.int32), ["x"]), [], []
        for n in range(12):
            pending.append(sk.save_async(folder / str(n), w))
            sums.append(int(w.sum()))
            w = step(w)
        for future in pending:
            future.result()
        assert coordinator_keys() == []
        return sums

    sums = job.run(train, tmp_path)[0]
    assert [sk.load(tmp_path / str(n)).sum() for n in range(12)] == sums


def test_each_process_repairs_its_own_packs_within_ten_saves(job, tmp_path):
    def save(rank, folder, steps):
        tree = sk.PerProcess([noise((1000,), seed=10 * rank + i) for i in range(10)])
        for step in steps:
            sk.save(folder / str(step), tree, base=folder / str(step - 1) if step else None)

    job.run(save, tmp_path, [0])
    for rank, byte in ((1, 0), (2, 39_999)):
        flip(next(tmp_path.glob(f"0/*-p{rank}-*.pack")), byte)
    job.run(save, tmp_path, range(1, 11))
    sk.verify(tmp_path / "10")


def changed(rank, step):
    own = noise((50_000,), seed=rank)
    return [scatter(array, 0.01 * step) for array in (VALUES["rows"], own)]


def test_each_process_patches_its_own_tiles(job, tmp_path):
    def save_twice(rank, folder):
        for step in (0, 1):
            rows, own = changed(rank, step)
            tree = {"rows": spread(rows, ["x"]), "own": sk.PerProcess(own)}
            report = sk.save(folder / str(step), tree, base=folder / "0" if step else None)
        return report.written_bytes

    written = job.run(save_twice, tmp_path)
    assert sum(written) < 0.03 * VALUES["rows"].nbytes
    own = [changed(rank, 1)[1] for rank in range(len(written))]
    assert_same(sk.load(tmp_path / "1"), {"rows": changed(0, 1)[0], "own": own})


def test_incremental_saves_share_each_processs_packs(job, tmp_path):
    def save_twice(rank, folder):
        tree = state(SAVED) | {"own": sk.PerProcess(noise((500_000,), seed=rank))}
        sk.save(folder / "a", tree)
        return sk.save(folder / "b", tree, base=folder / "a").written_bytes

    assert max(job.run(save_twice, tmp_path)) < 10_000
    assert_values(sk.load(tmp_path / "b"))
