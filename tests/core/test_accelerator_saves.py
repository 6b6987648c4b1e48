"""Saves from devices with memory of their own, on a simulated accelerator."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardkeep as sk
from shardkeep import _engine
from shardkeep._devices import downloads, host_memory, platforms, pools
from shardkeep._save import parts
from tests.support import internals, releases, scripts
from tests.support.accelerators import compilations, simulated
from tests.support.oracle import assert_bits, noise, sharded

MIB = 1 << 20
VALUES = {
    "replicated": noise((3000, 3001), jnp.float8_e5m2),
    "eight shards": noise((4096, 1200), jnp.bfloat16),
    "long row": noise((2, 1_000_000), np.uint32),
    "packed": noise((512, 512), jnp.int4),
    "scalar": noise((), np.int32),
    "empty": noise((0, 8)),
    **{f"small {i}": noise((256, 512), seed=i) for i in range(12)},
}
NBYTES = sum(value.nbytes for value in VALUES.values())
both_platforms = pytest.mark.parametrize("platform", ["gpu", "tpu"])


def on_devices():
    specs = {"eight shards": ["x"], "long row": [None, "x"]}
    return {k: jax.device_put(v, sharded(specs.get(k, ()))) for k, v in VALUES.items()}


def assert_saved(path, values=VALUES):
    for name, got in sk.load(path).items():
        assert_bits(got, values[name])


@both_platforms
def test_all_copies_start_at_once_and_each_is_pushed_as_it_lands(path, platform, monkeypatch):
    tree, push = on_devices(), _engine.Feed.push
    with simulated(platform) as link, jax.transfer_guard("disallow"):

        def record(save, pieces, charged):
            link.events += ["push"] if pieces else []
            return push(save, pieces, charged)

        monkeypatch.setattr(_engine.Feed, "push", record)
        pending = sk.save_async(path, tree)
        link.donate(tree)
        pending.result()
    first = link.events.index("land")
    assert set(link.events[first:]) == {"land", "push"}
    assert link.events[first + 1] == "push"
    assert link.events.count("pin") == (1 if platform == "gpu" else 0)
    assert link.to_host.total() == NBYTES
    assert_saved(path)


@pytest.mark.parametrize("names", [["replicated"], [f"small {i}" for i in range(8)]])
def test_replicated_data_leaves_through_all_devices(path, names):
    values = {name: np.tile(VALUES[name], (2, 2)) for name in names}
    tree = jax.device_put(values, sharded())
    with simulated() as link:
        nbytes = sk.save(path, tree).nbytes
    assert link.to_host.total() == nbytes
    assert len(link.to_host) == 8
    assert max(link.to_host.values()) <= 1.25 * nbytes / 8
    assert ("cut" in link.events) == (len(names) == 1)
    assert_saved(path, values)


@both_platforms
@pytest.mark.parametrize("fails_late", [False, True])
def test_cuts_take_little_device_memory_or_none_if_there_is_none(
    tmp_path, monkeypatch, platform, fails_late
):
    if platform == "gpu":
        releases.need_pinned_memory()
    monkeypatch.setattr(parts, "LARGEST_CUT", MIB)
    monkeypatch.setattr(downloads, "LARGEST_CUT", MIB)
    values = {"w": noise((4096, 1024))}
    tree = jax.device_put(values, sharded(shape=(2,)))
    for cap, most in ((None, 3 * MIB), (0, 0)):
        with simulated(platform, device_cap=cap, fails_late=fails_late) as link:
            sk.save_async(tmp_path / str(cap), tree).result()
            assert not pools.refused
        # A cut that is refused leaves no peak, and its device is not asked for another.
        assert link.events.count("cut") == (16 if cap is None else 2)
        assert max(link.peak.values(), default=0) <= most
        assert_saved(tmp_path / str(cap), values)


@both_platforms
@pytest.mark.parametrize("spec", [["x"], []])
def test_offloaded_state_can_be_donated_during_the_save(path, storage, platform, spec):
    releases.need_pinned_memory()
    values = {"moment": VALUES["eight shards"], "count": noise((8,), np.int32)}
    tree = jax.device_put(values, sharded(spec).with_memory_kind("pinned_host"))
    with simulated(platform) as link:
        pending = sk.save_async(path, tree)
        link.donate(tree)
        storage.set()
        pending.result()
    assert link.pool_bytes == 0
    assert_saved(path, values)


def test_the_simulator_refuses_to_donate_a_buffer_that_is_lent():
    releases.need_pinned_memory()
    array = jax.device_put(noise((8,)), sharded(shape=(1,)).with_memory_kind("pinned_host"))
    with simulated() as link:
        view = link.elements(array)
        with pytest.raises(jax.errors.JaxRuntimeError, match="Donation"):
            link.donate(array)
        del view
        link.donate(array)


@pytest.mark.parametrize("save", [sk.save, lambda *a, **k: sk.save_async(*a, **k).result()])
@both_platforms
def test_copies_and_pools_stay_within_half_of_the_memory_limit(path, storage, save, platform):
    tree = jax.device_put(VALUES, sharded(shape=(1,)))
    # Nothing is written until the copies have piled up to their limit.
    with simulated(platform) as link, internals.WAIT_FOR_ROOM.before(storage.set):
        save(path, tree, memory_limit=16 * MIB)
    assert 4 * MIB < link.highest["copies"] + link.pool_bytes <= 8 * MIB
    assert_saved(path)


def test_a_blocking_save_copies_large_shards_whole_and_compiles_nothing(path):
    tree = [jax.device_put(np.zeros((2, 40 * MIB), np.uint8), sharded(["x"], (2,)))] * 3
    with simulated() as link, compilations() as compiled:
        sk.save(path, tree)
    assert compiled == []
    assert link.highest["copies"] == 120 * MIB


def test_overlapping_saves_share_the_free_memory_and_say_once_that_they_wait(
    tmp_path, storage, monkeypatch
):
    tree, said = on_devices(), []

    def hear(message, *_):
        said.append(str(message))
        storage.set()

    with simulated("tpu") as link, warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = hear
        monkeypatch.setattr(host_memory, "free_bytes", lambda: 2 * NBYTES - link.levels["copies"])
        first = sk.save_async(tmp_path / "a", tree)
        assert said == []
        second = sk.save_async(tmp_path / "b", tree)
        first.result(), second.result()
    assert len(said) == 1
    assert "too little free memory" in said[0]
    assert NBYTES < link.highest["copies"] <= 1.5 * NBYTES
    assert_saved(tmp_path / "a"), assert_saved(tmp_path / "b")


def test_a_save_with_no_free_memory_goes_a_piece_at_a_time(path, monkeypatch):
    tree = jax.device_put(VALUES, sharded(shape=(1,)))
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 0)
    with simulated() as link, pytest.warns(RuntimeWarning, match="too little free memory"):
        sk.save_async(path, tree).result()
    assert link.highest["copies"] <= 4 * MIB
    assert_saved(path)


def test_a_save_that_fails_while_it_waits_for_memory_returns(path, monkeypatch):
    sk.save(path, 1)
    tree = on_devices()
    with simulated(), pytest.raises(sk.AlreadyExistsError):
        sk.save_async(path, tree, memory_limit=8 * MIB).result()


def test_device_copies_start_before_numpy_arrays_are_written(path, monkeypatch):
    tree = {"host": noise((MIB,)), "device": jax.device_put(noise((8, 8192)), sharded(["x"]))}
    with simulated() as link:
        wait = _engine.Feed.wait_below
        monkeypatch.setattr(
            _engine.Feed, "wait_below", lambda *a: (link.events.append("wait"), wait(*a))[1]
        )
        sk.save_async(path, tree, memory_limit=4 * MIB).result()
    assert link.events[:9] == ["page"] * 8 + ["wait"]


def test_devices_that_only_look_local_are_named_before_anything_is_copied(path, monkeypatch):
    tree = on_devices()
    sk.save(path, tree)
    monkeypatch.setattr(type(jax.devices()[0].client), "runtime_type", "proxy/pathways")
    with simulated("tpu") as link, warnings.catch_warnings():
        warnings.simplefilter("error")
        for call in (lambda: sk.save(path, tree, overwrite=True), lambda: sk.load(path, tree)):
            with pytest.raises(RuntimeWarning, match="Pathways"):
                call()
    assert link.events == []


@pytest.mark.processes
def test_the_environment_says_what_cpu_devices_pose_as(monkeypatch):
    script = "from shardkeep._devices import platforms; print(platforms.POSE)"
    monkeypatch.setitem(scripts.ENVIRONMENT, "SHARDKEEP_POSE_AS", "tpu")
    assert scripts.run(script)[0] == "tpu\n"
    monkeypatch.setenv("SHARDKEEP_POSE_AS", "cuda")
    with pytest.raises(sk.MismatchError, match="must be gpu or tpu"):
        platforms._pose()
