"""Loads onto devices with memory of their own, on a simulated accelerator."""

import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardkeep as sk
from shardkeep import _engine, _jax_private
from shardkeep._devices import pools
from shardkeep._load import stream
from shardkeep._load.reader import Reader
from tests.support import releases
from tests.support.accelerators import compilations, device_bytes, posing, simulated
from tests.support.oracle import abstract, assert_bits, flip, largest_pack, noise, sharded
from tests.support.releases import Format, Layout

MIB = 1 << 20
VALUES = {
    "two shards": noise((3000, 4002), jnp.float8_e5m2),
    "eight shards": noise((4096, 1200), jnp.bfloat16),
    "long row": noise((2, 1_000_000), np.uint32),
    "packed": noise((64, 64), jnp.int4),
    "scalar": noise((), np.int32),
    "empty": noise((0, 8)),
    **{f"small {i}": noise((256, 512), seed=i) for i in range(12)},
}
NBYTES = sum(value.nbytes for value in VALUES.values())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("loads") / "ckpt"
    sk.save(path, VALUES)
    return path


def like():
    targets = {
        "two shards": sharded(["x"], (2, 4)),
        "eight shards": sharded([None, "x"]),
        "long row": None,
        "packed": releases.offloaded(sharded(["x"])),
    }
    return {k: abstract(v, targets.get(k, sharded())) for k, v in VALUES.items()}


def assert_loaded(tree):
    for name, target in like().items():
        got = tree[name]
        assert_bits(got, VALUES[name])
        if target.sharding is None:
            assert (got.devices(), got.committed) == ({jax.devices()[0]}, False)
        else:
            assert (got.sharding, got.committed) == (target.sharding, True)


@pytest.mark.parametrize("limit", [None, 8 * MIB])
def test_shards_that_fit_the_limit_are_put_whole_and_nothing_is_compiled(saved, limit):
    with simulated() as link, compilations() as compiled, jax.transfer_guard("disallow"):
        got = sk.load(saved, like(), memory_limit=limit)
    assert compiled == []
    assert set(link.events) == {"put"}
    assert link.highest["leaving"] <= (limit or NBYTES)
    assert link.levels["leaving"] == 0
    assert_loaded(got)


def test_larger_shards_are_built_on_their_own_devices_within_one_window(saved):
    with simulated() as link, jax.transfer_guard("disallow"):
        before = device_bytes()
        got = sk.load(saved, like(), memory_limit=5 * MIB)
    assert {"zeros", "paste"} < set(link.events)
    assert link.highest["leaving"] <= 2.5 * MIB
    for device, nbytes in (device_bytes() - before).items():
        assert link.peak[device] <= nbytes + 2.5 * MIB
    assert_loaded(got)


@pytest.mark.parametrize(
    "rows", [64, 768, 2048], ids=["small", "above a piece", "above the window"]
)
def test_a_replicated_load_stages_only_a_window_in_pinned_memory(path, monkeypatch, rows):
    monkeypatch.setattr(pools, "_LARGEST_POOL", 16 * MIB)
    values = [noise((rows, 768), seed=seed) for seed in range(2048 // rows)]
    sk.save(path, values)
    with simulated() as link:
        got = sk.load(path, sharding=sharded())
    assert 0 < link.staging.size <= 16 * MIB < link.to_device.total() / 2
    for array, value in zip(got, values, strict=True):
        assert_bits(array, value)


@pytest.fixture
def allocated(monkeypatch):
    """The size of each buffer that the engine makes. Loads have a window of 4 MiB."""
    sizes = []
    allocate = _engine.allocate
    monkeypatch.setattr(_engine, "allocate", lambda asked: sizes.extend(asked) or allocate(asked))
    monkeypatch.setattr(stream, "_LARGEST_WINDOW", 4 * MIB)
    return sizes


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize("spec", [["x"], []])
def test_waves_use_the_same_host_memory_again(path, allocated, platform, spec):
    values = [noise((64 * (1 + seed % 4), 1024), seed=seed) for seed in range(24)]
    values.append(noise((4096, 512)) if spec else noise((256, 512)))
    sk.save(path, values)
    with simulated(platform):
        got = sk.load(path, sharding=sharded(spec))
    assert sum(allocated) <= 8 * MIB < sum(value.nbytes for value in values) / 1.9
    for array, value in zip(got, values, strict=True):
        assert_bits(array, value)


@pytest.mark.parametrize("case", ["adopted by the CPU", "offloaded", "padded"])
def test_buffers_that_become_results_or_must_be_zeros_are_new(path, allocated, case):
    values = [noise((256, 1024), seed=seed) for seed in range(16)]
    sk.save(path, values)
    wanted = list(values)
    like = [abstract(value, sharded(["x"])) for value in values]
    if case == "offloaded":
        releases.need_pinned_memory()
        like[::2] = [abstract(values[0], sharded(["x"]).with_memory_kind("pinned_host"))] * 8
    if case == "padded":
        sk.save(path, [*values[:-1], values[-1][:100, :1000]], overwrite=True)
        wanted[-1] = np.pad(values[-1][:100, :1000], [(0, 156), (0, 24)])
    with posing("gpu") if case == "adopted by the CPU" else simulated():
        got = sk.load(path, like, resize=True)
    for array, value in zip(got, wanted, strict=True):
        assert_bits(array, value)


def test_the_simulator_notices_a_buffer_that_is_changed_during_its_transfer():
    buffer = np.zeros(8, np.int32)
    with simulated() as link:
        shards = link.put([buffer], jax.devices()[:1])
        buffer[0] = 1
        with pytest.raises(AssertionError, match="during its transfer"):
            link.wait(shards)


def test_shards_that_share_stored_tiles_are_read_together(saved, monkeypatch):
    monitors, reads = set(), _engine.Reads
    monkeypatch.setattr(_engine, "Reads", lambda monitor: monitors.add(monitor) or reads(monitor))
    with simulated():
        assert_loaded(sk.load(saved, like(), memory_limit=24 * MIB))
    assert monitors.pop().progress() == (NBYTES, NBYTES)


def test_later_waves_are_read_while_the_first_is_and_after_it_has_been_put(saved, monkeypatch):
    monkeypatch.setattr(stream, "_WAVE_BYTES", 2 * MIB)
    read, order, second_is_read = Reader._read, iter(range(100)), threading.Event()
    first_is_put = threading.Event()

    def interleave(reader, requests, nbytes):
        is_first = requests[0].memory.dtype == jnp.float8_e5m2 and requests[0].start[0] == 0
        if is_first:
            assert second_is_read.wait(60)
        elif next(order) > 0:
            assert first_is_put.wait(60)
        read(reader, requests, nbytes)
        second_is_read.set()

    monkeypatch.setattr(Reader, "_read", interleave)
    with simulated() as link:
        put = link.put
        link.put = lambda *arguments: (put(*arguments), first_is_put.set())[0]
        assert_loaded(sk.load(saved, like()))


@pytest.mark.parametrize("limit", [None, 2 * MIB, MIB // 4])
def test_each_device_lays_out_its_own_shard(path, limit):
    value, layout = np.arange(MIB, dtype=np.int32).reshape(1024, 1024), Layout((1, 0))
    sk.save(path, value)
    with simulated() as link:
        got = sk.load(path, sharding=Format(layout, sharded(["x"], (4,))), memory_limit=limit)
    assert link.events.count("lay out") == 4
    assert releases.major_to_minor(got) == (1, 0)
    assert_bits(got, value)


def test_pieces_are_cut_and_pasted_under_a_current_mesh(path):
    value, rows = noise((2048, 1024), jnp.bfloat16), sharded(["x"], (2,))
    array = jax.device_put(value, rows)
    with simulated() as link, releases.set_mesh(sharded().mesh):
        sk.save(path, array, memory_limit=4 * MIB)
        got = sk.load(path, array, memory_limit=MIB)
    assert {"cut", "paste"} < set(link.events)
    assert_bits(got, value)


def test_a_function_can_load_its_constants_while_it_is_traced(path):
    sk.save(path, np.arange(8, dtype=np.int32))
    with posing(None):
        assert jax.jit(lambda x: x + sk.load(path, sharding=sharded(["x"])).sum())(1) == 29


@pytest.mark.parametrize("damaged", [False, True])
def test_a_resume_peaks_at_the_state_on_every_device(tmp_path, damaged):
    values = {f"w{i}": noise((512, 512), seed=i) for i in range(16)}
    target = {name: abstract(value, sharded(["x"])) for name, value in values.items()}
    with sk.Checkpointer(tmp_path, keep=None) as run:
        run.save(1, values), run.save(2, values)
    if damaged:
        pack = largest_pack(tmp_path / "2")
        flip(pack, pack.stat().st_size - 1)
    gc.collect(), gc.disable()
    try:
        with (
            simulated(device_cap=2 * MIB) as link,
            sk.Checkpointer(tmp_path, keep=None) as run,
            pytest.warns(RuntimeWarning) if damaged else jax.transfer_guard("disallow"),
        ):
            got, step = run.restore_or(target, init=pytest.fail, memory_limit=4 * MIB)
    finally:
        gc.enable()
    assert step == (1 if damaged else 2)
    assert list(link.peak.values()) == [2 * MIB] * 8
    assert (link.to_device.total() > 16 * MIB) == damaged, "the damage was found too early"
    assert_bits(got["w15"], values["w15"])


def test_a_load_that_does_not_fit_frees_the_devices_while_its_error_lives(saved):
    before = device_bytes()
    with simulated(device_cap=17 * MIB), pytest.raises(jax.errors.JaxRuntimeError) as caught:
        sk.load(saved, like(), memory_limit=16 * MIB)
    assert "RESOURCE_EXHAUSTED" in str(caught.value)
    assert max((device_bytes() - before).values(), default=0) <= 2 * MIB


@pytest.mark.parametrize("platform", [None, "gpu", "tpu"])
def test_the_public_ways_serve_a_jax_that_lacks_the_private_ones(path, platform, monkeypatch):
    shuffled = np.array(jax.devices())[[3, 1, 4, 0, 5, 2, 7, 6]]
    mesh = jax.sharding.Mesh(shuffled.reshape(2, 4), ("x", "y"))
    value = noise((64, 256), jnp.bfloat16)
    specs = [
        jax.sharding.PartitionSpec("y", "x"),
        jax.sharding.PartitionSpec(None, "y"),
        jax.sharding.PartitionSpec(),
    ]
    tree = [jax.device_put(value, jax.NamedSharding(mesh, spec)) for spec in specs]
    shards = _jax_private.fresh_shards(tree[0])
    if jax.__version_info__ < (0, 10, 2) and shards is None:
        shards = [shard.data for shard in tree[0].addressable_shards]
    assert len(_jax_private.dlpack_capsules(shards)) == 8
    one = sharded(shape=(1,))
    assert _jax_private.put_shards([value], jax.devices()[:1], value.shape, value.dtype, one).size
    for has_private_ways in (True, False):
        if not has_private_ways:
            monkeypatch.delattr(type(tree[0]), "_rewrap_with_aval_and_sharding", raising=False)
            monkeypatch.delattr(_jax_private._extension(), "buffer_to_dlpack_managed_tensor")
            monkeypatch.setattr(_jax_private, "_abstract_value", lambda: None)
        with posing(platform):
            sk.save(path, tree, overwrite=True)
            for got, want in zip(sk.load(path, tree), tree, strict=True):
                assert_bits(got, value)
                assert (got.sharding, got.aval, got.committed) == (want.sharding, want.aval, True)
