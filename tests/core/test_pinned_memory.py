"""How much pinned memory saves make XLA take, on a simulated accelerator."""

import collections
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardkeep as sk
from shardkeep._devices import host_memory, pools
from shardkeep._devices.pools import Windows
from tests.support.accelerators import GIB, simulated
from tests.support.oracle import assert_bits, noise, sharded
from tests.support.pinned_pool import Pool
from tests.support.releases import Format, Layout, has_pinned_memory

pytestmark = pytest.mark.skipif(
    not has_pinned_memory(), reason="CPU devices cannot pin in this JAX"
)

MIB = 1 << 20
CAP = 16 * MIB
# On two devices, each has 12 MiB in shards of up to 1 MiB.
VALUES = [noise((2 * rows, 1024), seed=seed) for seed, rows in enumerate([256, 40, 88] * 8)]
NBYTES = sum(value.nbytes for value in VALUES)
HALVES = sharded(["x"], (2,))


@pytest.fixture
def small_pools(monkeypatch):
    """The windows have 4 MiB."""
    monkeypatch.setattr(pools, "_LARGEST_POOL", CAP)
    monkeypatch.setattr(pools, "_WORTHWHILE_PIECE", MIB)


def assert_saved(path, values=VALUES):
    for got, value in zip(sk.load(path), values, strict=True):
        assert_bits(got, value)


@pytest.mark.parametrize(("held", "taken"), [(17, 32), (33, 64)])
def test_the_simulated_pool_doubles_and_never_shrinks(held, taken):
    pool = Pool(64 * GIB)
    for chunk in [pool.allocate(GIB) for _ in range(held)]:
        pool.free(chunk)
    assert pool.size == taken * GIB
    assert pool.allocate(GIB) and pool.size == taken * GIB
    assert pool.allocate(33 * GIB) is None


@pytest.mark.parametrize("kind", ["pinned", "staged"])
def test_traffic_through_a_window_keeps_a_pool_within_its_cap(kind):
    windows = Windows.within()
    assert windows == (GIB, GIB)
    largest = windows.largest_pinned if kind == "pinned" else GIB - 1
    for seed in range(100):
        chance = random.Random(seed)
        sizes = [int(largest / 2 ** chance.uniform(0, chance.choice([2, 12]))) for _ in range(8)]
        pool = Pool(64 * GIB)
        held = collections.deque()
        for size in chance.choices(sizes, k=200):
            weight = size if kind == "pinned" else pools.staging_weight(size, GIB)
            while sum(taken for taken, _ in held) + weight > GIB:
                pool.free(held.popleft()[1])
            held.append((weight, pool.allocate(size)))
        assert pool.size <= 4 * GIB


@pytest.mark.parametrize(
    ("setting", "budget", "pinned", "staged"),
    [
        ("", None, GIB, GIB),
        ("many", None, GIB, GIB),
        ("900", None, GIB, GIB),
        ("12", None, GIB // 8, GIB // 2),
        ("", 37 * GIB, GIB // 2, GIB),
        ("", 64 * MIB, 0, 16 * MIB),
    ],
)
def test_windows_follow_the_limit_of_xla_and_the_budget(
    monkeypatch, setting, budget, pinned, staged
):
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", setting)
    assert Windows.within(budget, gpus=8) == (pinned, staged)


def test_a_large_state_passes_through_the_window_and_leaves_nothing_pinned(
    path, small_pools, storage
):
    column_major = Format(Layout((1, 0)), HALVES)
    values = [*VALUES, noise((6144, 1024), jnp.bfloat16), noise((512, 512), np.int32)]
    tree = jax.device_put(values, [HALVES] * (len(values) - 1) + [column_major])
    with simulated() as link:
        pending = sk.save_async(path, tree)
        assert link.levels["pinned"] == 0
        link.donate(tree)
        storage.set()
        pending.result()
    assert "page" not in link.events
    assert link.highest["pinned"] > CAP / 4, "both devices should be busy at once"
    assert [0 < pool.size <= CAP for pool in link.pools.values()] == [True, True]
    assert_saved(path, values)


def test_overlapping_saves_share_one_window_and_neither_waits(tmp_path, small_pools, storage):
    values = VALUES[:6]
    tree = jax.device_put(values, HALVES)
    with simulated() as link:
        pending = [sk.save_async(tmp_path / "0", tree)]
        assert link.levels["pinned"] == NBYTES / 4
        assert "move" not in link.events
        pending += [sk.save_async(tmp_path / str(number), tree) for number in range(1, 4)]
        assert link.highest["pinned"] <= 2 * CAP / 4
        storage.set()
        for number, future in enumerate(pending):
            future.result()
            assert_saved(tmp_path / str(number), values)
        sk.save(tmp_path / "later", tree)
        assert link.events[-1] == "land" and link.events[-13] == "pin"


def test_pools_and_copies_together_stay_within_the_free_memory(path, monkeypatch, storage):
    values = VALUES * 4
    tree = jax.device_put(values, HALVES)
    free = 1.4 * 4 * NBYTES
    with simulated() as link, warnings.catch_warnings():
        # The copies alone would fit. With the pools they do not, so the save says that it waits.
        warnings.simplefilter("always")
        warnings.showwarning = lambda *_: storage.set()
        monkeypatch.setattr(
            host_memory, "free_bytes", lambda: int(free - link.pool_bytes - link.levels["copies"])
        )
        pending = sk.save_async(path, tree)
        assert storage.is_set()
        pending.result()
    assert link.pool_bytes + link.highest["copies"] <= 0.75 * free
    assert_saved(path, values)


def test_a_pool_that_training_fills_is_left_alone(path, small_pools):
    moment = noise((4096, 1024))
    with simulated() as link:
        offloaded = link.offload(moment, HALVES)
        before = [pool.size for pool in link.pools.values()]
        tree = jax.device_put(VALUES, HALVES)
        sk.save_async(path / "both", [*tree, offloaded]).result()
        sk.save_async(path / "weights", tree).result()
    assert [pool.size for pool in link.pools.values()] == before
    assert 0 < link.staging.size <= CAP
    assert_saved(path / "both", [*VALUES, moment])


@pytest.mark.parametrize("fails_late", [False, True])
def test_a_pool_that_has_refused_is_not_asked_again(tmp_path, small_pools, caplog, fails_late):
    tree = jax.device_put(VALUES, HALVES)
    with simulated(pinned_cap=2 * MIB, fails_late=fails_late) as link:
        sk.save_async(tmp_path / "a", tree).result()
        assert any(pool.refusals for pool in link.pools.values())
        link.events.clear()
        sk.save_async(tmp_path / "b", tree).result()
    assert "pin" not in link.events
    assert 0 < link.staging.size <= CAP
    assert caplog.text.count("pageable") == 1
    assert_saved(tmp_path / "a")
    assert_saved(tmp_path / "b")
