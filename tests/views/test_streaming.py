"""A mapping reads what it needs, reads it once, and keeps within the memory limit."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorstore

import shardkeep as sk
from shardkeep import MapRule, WeightMap
from tests.support import accelerators, scripts
from tests.support.jobs import Job, spread
from tests.support.oracle import assert_bits, assert_same, noise, sharded

UNSTACK = WeightMap([MapRule("w", "w{l}", "l e f -> l f e")])


def bytes_read(action):
    """What this process asks the kernel for during `action`, and its result."""

    def count():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    before, result = count(), action()
    return count() - before, result


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    """48 MiB in tiles of which each has a part of many layers."""
    path, w = tmp_path_factory.mktemp("stacked") / "ckpt", noise((48, 512, 512))
    sk.save(path, {"w": w}, compression="none")
    return path, w


def test_a_load_reads_each_block_once_for_all_its_targets(stacked):
    path, w = stacked
    count, got = bytes_read(lambda: sk.load(path, mapping=UNSTACK, memory_limit=16 << 20))
    assert_same(got, {f"w{layer}": w[layer].T for layer in range(48)})
    assert w.nbytes <= count < 1.1 * w.nbytes


def test_blocks_between_the_wanted_rows_are_not_read(path):
    file, qkv = path.with_suffix(".safetensors"), noise((3 * 1024, 1024))
    sk.convert({"qkv": qkv}, file)
    mapping = WeightMap([MapRule("qkv", "qkv", "(three f) e -> e three f", sizes={"three": 3})])
    array = sk.open(file, mapping=mapping)["qkv"]
    count, got = bytes_read(lambda: array[:, :, :256])
    assert_bits(got, qkv.T.reshape(1024, 3, 1024)[:, :, :256])
    assert count < 1.1 * got.nbytes


def test_a_large_compressed_chunk_is_decoded_as_far_as_a_view_needs(path):
    x = noise((1024, 512))
    metadata = {"shape": x.shape, "chunks": x.shape, "dtype": "<f4", "compressor": {"id": "zstd"}}
    spec = {"driver": "zarr", "kvstore": f"file://{path}", "metadata": metadata}
    tensorstore.open(spec, create=True).result().write(x).result()
    mapping = WeightMap([MapRule("", "t", "(two f) e -> e two f", sizes={"two": 2})])
    array, expected = sk.open(path, mapping=mapping)["t"], x.T.reshape(512, 2, 512)
    for index in np.s_[..., :9], np.s_[:, 0, :200], np.s_[...]:
        assert_bits(array[index], expected[index])


@pytest.mark.parametrize("to", ["safetensors", "shardkeep", "orbax"])
def test_a_leaf_larger_than_the_limit_is_not_read_again_for_each_batch(stacked, tmp_path, to):
    path, w = stacked
    apart, together = tmp_path / "apart", tmp_path / "together"
    options = {"memory_limit": 16 << 20, "compression": "none"}
    # The leaf is read once, and so is its temporary copy. There are twelve batches.
    count, _ = bytes_read(lambda: sk.convert(path, apart, to=to, mapping=UNSTACK, **options))
    assert count < 2.2 * w.nbytes
    count, _ = bytes_read(lambda: sk.convert(apart, together, mapping=UNSTACK.inverse, **options))
    assert count < 2.2 * w.nbytes
    assert_bits(sk.open(apart)["w47"][:], w[47].T)
    assert_same(sk.load(together), {"w": w})
    assert sorted(tmp_path.iterdir()) == [apart, together]


@pytest.mark.processes
def test_an_export_keeps_within_the_limit(tmp_path):
    code = """
        from tests.support.scripts import growth
        tree = {"w": np.broadcast_to(np.arange(1024, dtype=np.float32), (32, 1024, 1024))}
        sk.save("stacked", tree)
        mapping = sk.WeightMap.from_json(sys.argv[1])
        options = {"mapping": mapping, "memory_limit": 32 << 20, "overwrite": True}
        for source in ("stacked", tree):
            print(growth(lambda: sk.convert(source, "w.safetensors", **options)))
    """
    out, _ = scripts.run(code, UNSTACK.to_json(), cwd=tmp_path)
    assert [int(mib) <= 48 for mib in out.split()] == [True, True], out
    assert_bits(sk.open(tmp_path / "w.safetensors")["w31"][:, 5], np.arange(1024, dtype=np.float32))


def test_an_accelerator_gets_and_gives_a_stacked_leaf_a_part_at_a_time(tmp_path):
    w = noise((8, 512, 512))
    layers = {f"w{layer}": w[layer].T for layer in range(8)}
    sk.save(tmp_path / "layers", layers)
    with accelerators.simulated() as link:
        onto = {"sharding": sharded((None, "x"), (2, 2)), "memory_limit": 4 << 20}
        params = sk.load(tmp_path / "layers", mapping=UNSTACK.inverse, **onto)
        sk.convert(params, tmp_path / "again", mapping=UNSTACK, memory_limit=4 << 20)
        # Each shard is on two devices, and only one of them sends it.
        assert sum(link.to_host.values()) == w.nbytes
    assert_bits(params["w"], w)
    assert_same(sk.load(tmp_path / "again"), layers)


@pytest.mark.processes
def test_each_process_reads_only_its_own_layers(tmp_path):
    def work(rank, folder):
        w = noise((8, 512, 1024))
        onto = {"mapping": UNSTACK.inverse, "sharding": spread(np.zeros(4), ("x",)).sharding}
        sk.load(folder / "layers", **onto)
        count, params = bytes_read(lambda: sk.load(folder / "layers", **onto))
        assert_bits(params["w"], w)
        with pytest.raises(sk.UnsupportedError, match="holds whole"):
            sk.convert(params, folder / "refused")
        sk.convert({"w": spread(w[:1])}, folder / f"replica{rank}", mapping=UNSTACK)
        assert_same(sk.load(folder / f"replica{rank}"), {"w0": w[0].T})
        return count / w.nbytes

    layers = {f"w{layer}": x.T for layer, x in enumerate(noise((8, 512, 1024)))}
    sk.convert(layers, tmp_path / "layers", to="safetensors")
    with Job(2) as job:
        assert job.run(work, tmp_path) == pytest.approx([0.5, 0.5], abs=0.05)


def test_a_tree_in_memory_is_converted_as_it_would_be_saved(tmp_path):
    x = noise((6, 4))
    tree = {
        "views": [x.T, x[::-1, ::2], x.astype(">f4"), np.broadcast_to(x[0], (3, 4)), x[:0]],
        "jax": (jax.device_put(x, sharded((None, "x"), (4, 2))), jax.numpy.asarray(1.5)),
        "others": {"step": 3, "text": "t" * 5000, "scalar": np.int16(7), "none": None},
    }
    sk.save(tmp_path / "saved", tree)
    sk.convert(tree, tmp_path / "converted", metadata={"from": "memory"})
    assert_same(sk.load(tmp_path / "converted"), sk.load(tmp_path / "saved"))
    assert sk.describe(tmp_path / "converted").metadata == {"from": "memory"}


def test_an_error_in_fetching_a_tree_is_raised_and_leaves_nothing(path, monkeypatch):
    def fail(*_):
        raise RuntimeError("the device is gone")

    monkeypatch.setattr("shardkeep._devices.transfer.link.elements", fail)
    with pytest.raises(RuntimeError, match="the device is gone"):
        sk.convert({"x": jax.numpy.ones(3)}, path)
    assert not path.exists()
    with pytest.raises(sk.MismatchError, match="source must be a path or a tree"):
        sk.convert(None, path)
