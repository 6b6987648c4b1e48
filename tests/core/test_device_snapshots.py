"""`snapshot="device"`, on a simulated accelerator."""

import contextlib
import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardkeep as sk
import shardkeep.orbax as ocp
from shardkeep import _threads
from shardkeep._save.device_copies import DeviceCopies
from shardkeep.orbax import v1
from tests.support.accelerators import compilations, device_bytes, posing, simulated
from tests.support.oracle import assert_bits, noise, sharded
from tests.support.releases import enable_x64, has_pinned_memory

pytestmark = pytest.mark.skipif(
    not has_pinned_memory(), reason="CPU devices cannot pin in this JAX"
)

MIB = 1 << 20
# On two devices, each has eight shards of 1 MiB.
VALUES = {f"w{seed}": noise((512, 1024), seed=seed) for seed in range(8)}
HALVES = sharded(["x"], (2,))


def on_devices():
    # Earlier garbage would free memory on the devices at any time.
    gc.collect()
    return jax.device_put(VALUES, HALVES, may_alias=False)


def assert_saved(path, values=VALUES):
    loaded = sk.load(path)
    for name, value in values.items():
        assert_bits(loaded[name], value)


@pytest.fixture
def transfers(monkeypatch):
    """No clone leaves its device until this event is set."""
    is_open = threading.Event()
    finish = DeviceCopies.finish_cloned
    monkeypatch.setattr(DeviceCopies, "finish_cloned", lambda own: (is_open.wait(60), finish(own)))
    yield is_open
    is_open.set()


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize("limit", [None, 8 * MIB])
def test_the_call_returns_before_any_transfer_and_all_may_be_donated(
    path, transfers, platform, limit
):
    values = VALUES | {
        "replicated": noise((3000, 3001), jnp.float8_e5m2),
        "packed": noise((512, 512), jnp.int4),
        "scalar": noise((), np.int32),
        "empty": noise((0, 8)),
    }
    before = device_bytes()
    tree = {name: jax.device_put(value, sharded(shape=(2,))) for name, value in values.items()}
    values["offloaded"] = noise((64, 64))
    tree["offloaded"] = jax.device_put(values["offloaded"], HALVES.with_memory_kind("pinned_host"))
    values["host"] = noise((64,))
    host = values["host"].copy()
    with simulated(platform) as link, jax.transfer_guard("disallow"):
        pending = sk.save_async(path, tree | {"host": host}, snapshot="device", memory_limit=limit)
        link.donate(tree)
        host[:] = 0
        assert not link.to_host
        # Of replicated data, each device clones only the part that it will send.
        assert sum(link.peak.values()) <= 1.05 * sum(value.nbytes for value in values.values())
        transfers.set()
        pending.result()
        assert not device_bytes() - before
    assert link.highest["copies"] <= (limit or 1 << 40) / 2
    assert_saved(path, values)


def test_a_real_step_may_donate_the_state_and_nothing_is_compiled(path, transfers):
    step = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)
    with posing("gpu"), enable_x64(True):
        values = VALUES | {"wide": np.arange(8192, dtype=np.int64) << 33}
        tree = step(step(jax.device_put(values, HALVES, may_alias=False)))
        with compilations() as compiled:
            pending = sk.save_async(path, tree, snapshot="device")
        jax.block_until_ready(step(tree))
        assert all(array.is_deleted() for array in tree.values())
        transfers.set()
        pending.result()
    assert compiled == []
    assert_saved(path, values)


def test_a_snapshot_leaves_the_next_step_its_memory_in_every_save(tmp_path, transfers):
    tree = on_devices()
    with simulated(device_cap=12 * MIB) as link:
        link.step(7 * MIB)
        for number in range(3):
            transfers.clear()
            link.to_host.clear()
            pending = sk.save_async(tmp_path / str(number), tree, snapshot="device")
            # Of the 5 MiB that each device has never needed, one is the margin.
            assert list(link.to_host.values()) == [4 * MIB] * 2
            link.step(7 * MIB)
            transfers.set()
            pending.result()
            assert_saved(tmp_path / str(number))


def test_overlapping_snapshots_share_the_spare_memory(tmp_path, transfers):
    tree = on_devices()
    with simulated(device_cap=16 * MIB) as link:
        link.step(4 * MIB)
        pending = [sk.save_async(tmp_path / name, tree, snapshot="device") for name in "ab"]
        link.step(4 * MIB)
        assert list(link.to_host.values()) == [5 * MIB] * 2
        link.donate(tree)
        transfers.set()
        for name, future in zip("ab", pending, strict=True):
            future.result()
            assert_saved(tmp_path / name)


@pytest.mark.parametrize("fails_late", [False, True])
def test_a_clone_that_fails_goes_to_the_host_before_the_call_returns(path, transfers, fails_late):
    tree = on_devices()
    with simulated(device_cap=3 * MIB, has_stats=False, fails_late=fails_late) as link:
        pending = sk.save_async(path, tree, snapshot="device")
        link.donate(tree)
        assert link.to_host.total() == (10 if fails_late else 16) * MIB
        transfers.set()
        pending.result()
    assert_saved(path)


@pytest.mark.parametrize("cause", ["transfer", "storage"])
def test_a_failure_in_the_background_fails_the_save_and_frees_the_devices(
    path, transfers, storage, monkeypatch, cause
):
    def lose(shard):
        raise RuntimeError("the link is down")

    if cause == "storage":
        storage.set()
        sk.save(path, 1)
        # A save that failed before its arrays were cloned would need no thread for them.
        storage.clear()
    tree = on_devices()
    before = device_bytes()
    earlier = set(threading.enumerate())
    with simulated() as link:
        pending = sk.save_async(path, tree, snapshot="device")
        if cause == "transfer":
            monkeypatch.setattr(link, "elements", lose)
        started = set(threading.enumerate()) - earlier
        (thread,) = [each for each in started if each.name == "shardkeep-copy"]
        storage.set()
        transfers.set()
        error = pending.exception()
        thread.join()
    assert isinstance(error, RuntimeError if cause == "transfer" else sk.AlreadyExistsError)
    assert not device_bytes() - before
    with pytest.raises(sk.NotFoundError) if cause == "transfer" else contextlib.nullcontext():
        assert sk.load(path) == 1


def test_the_caller_makes_the_transfers_if_no_thread_can(path, monkeypatch):
    start = _threads.try_start
    monkeypatch.setattr(
        _threads, "try_start", lambda work, name: name != "shardkeep-copy" and start(work, name)
    )
    with simulated():
        sk.save_async(path, on_devices(), snapshot="device").result()
    assert_saved(path)


def test_one_snapshot_feeds_a_checkpointers_two_saves(tmp_path, transfers):
    tree = on_devices()
    options = {"local": tmp_path / "local", "local_every": 1, "replicas": 0, "snapshot": "device"}
    with simulated() as link, sk.Checkpointer(tmp_path / "run", every=1, **options) as run:
        run.maybe_save(1, tree)
        link.donate(tree)
        assert (link.events.count("clone"), link.to_host.total()) == (16, 0)
        transfers.set()
    assert_saved(tmp_path / "run/1")
    (local_root,) = (tmp_path / "local").rglob("root.shardkeep")
    assert_saved(local_root.parent)


def save_by_checkpointer(path, tree):
    handler = ocp.PyTreeCheckpointHandler(copy_device_arrays_for_async_transfer=True)
    checkpointer = ocp.AsyncCheckpointer(handler)
    checkpointer.save(path, tree)
    return checkpointer.close, path


def save_by_manager(path, tree):
    handler = ocp.PyTreeCheckpointHandler(copy_device_arrays_for_async_transfer=True)
    manager = ocp.CheckpointManager(path, item_handlers={"state": handler})
    manager.save(1, args=ocp.args.Composite(state=ocp.args.PyTreeSave(tree)))
    return manager.close, path / "1/state"


def save_by_v1(path, tree):
    context = v1.Context()
    context.memory.copy_device_arrays_for_async_transfer = True
    with context:
        return v1.save_checkpointables_async(path, {"state": tree}).result, path / "state"


@pytest.mark.parametrize("save", [save_by_checkpointer, save_by_manager, save_by_v1])
def test_the_option_of_orbax_means_the_same(path, transfers, save):
    tree = on_devices()
    with simulated() as link:
        wait, saved = save(path, tree)
        link.donate(tree)
        assert not link.to_host
        transfers.set()
        wait()
    assert_saved(saved)


def test_arrays_on_the_cpu_need_no_clone_and_other_values_are_refused(path):
    tree = on_devices()
    with posing(None):
        sk.save_async(path, tree, snapshot="device").result()
    assert_saved(path)
    for call in (
        lambda **own: sk.save_async(path, tree, **own),
        lambda **own: sk.Checkpointer(path, **own),
    ):
        with pytest.raises(sk.MismatchError, match="snapshot must be one of 'host', 'device'"):
            call(snapshot="gpu")
