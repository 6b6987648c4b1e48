"""The code for devices with memory of their own, run on CPU devices that are declared remote."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardkeep as sk
from shardkeep import _engine
from shardkeep._devices import placement
from shardkeep._load import reader, wanted
from tests.support.accelerators import forget_placements, record_copies
from tests.support.oracle import abstract, assert_bits, noise, sharded

LIMIT = 16 << 20


@pytest.fixture(autouse=True)
def remote_devices(monkeypatch):
    for module in (placement, wanted):
        monkeypatch.setattr(module, "is_host", lambda device: False)
    forget_placements()
    yield
    forget_placements()


VALUES = {
    "one shard": noise((3000, 6001), jnp.float8_e5m2),
    "eight shards": noise((4096, 2400), jnp.bfloat16),
    "long row": noise((2, 3_000_000), np.uint32),
    "scalar": noise((), np.int32),
    "empty": noise((0, 8)),
    **{f"small {i}": noise((512, 512), seed=i) for i in range(12)},
}


def on_devices():
    specs = {"eight shards": ["x"], "long row": [None, "x"]}
    return {k: jax.device_put(v, sharded(specs.get(k, ()))) for k, v in VALUES.items()}


def test_a_background_save_starts_all_copies_before_it_waits_for_one(path, monkeypatch):
    events, tree = record_copies(monkeypatch), on_devices()
    pending = sk.save_async(path, tree)
    sizes = [size for size in events if size]
    assert sizes == sorted(sizes, key=lambda size: size < 0)
    assert sum(size for size in sizes if size > 0) == pending.result().nbytes
    for name, got in sk.load(path).items():
        assert_bits(got, VALUES[name])


@pytest.mark.parametrize("save", [sk.save, lambda *a, **k: sk.save_async(*a, **k).result()])
def test_a_limited_save_copies_large_shards_in_pieces(path, monkeypatch, save):
    events = record_copies(monkeypatch)
    save(path, on_devices(), memory_limit=LIMIT)
    assert 0 < np.cumsum(events).max() <= LIMIT // 4
    for name, got in sk.load(path).items():
        assert_bits(got, VALUES[name])


def test_a_load_stages_a_bounded_wave_at_a_time_and_reads_each_tile_once(path, monkeypatch):
    report = sk.save(path, on_devices())
    waves, monitors, fill, reads = [], set(), reader.Reader.fill, _engine.Reads

    def record(reader, parts, buffers):
        waves.append(sum(buffer.nbytes for buffer in buffers))
        fill(reader, parts, buffers)

    monkeypatch.setattr(reader.Reader, "fill", record)
    monkeypatch.setattr(_engine, "Reads", lambda monitor: monitors.add(monitor) or reads(monitor))
    targets = {
        "one shard": sharded(["x"], (4, 2)),
        "eight shards": sharded([None, "x"]),
        "long row": None,
    }
    like = {k: abstract(v, targets.get(k, sharded())) for k, v in VALUES.items()}
    for name, got in sk.load(path, like, memory_limit=LIMIT).items():
        assert_bits(got, VALUES[name])
        if like[name].sharding is None:
            assert (got.devices(), got.committed) == ({jax.devices()[0]}, False)
        else:
            assert (got.sharding, got.committed) == (like[name].sharding, True)
    assert max(waves) <= LIMIT // 4
    assert monitors.pop().progress() == (report.nbytes, report.nbytes)
