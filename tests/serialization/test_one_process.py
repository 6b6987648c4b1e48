"""`shardkeep.serialization` in one process, against JAX's own module and TensorStore."""

import asyncio
import inspect
import json
import os
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore as ts
from jax.experimental.array_serialization import serialization as theirs
from jax.experimental.layout import Format, Layout

import shardkeep as sk
from shardkeep import serialization as ours
from tests.support import scripts
from tests.support.accelerators import simulated
from tests.support.oracle import assert_bits, noise, sharded, weights
from tests.support.serialized import (
    EVERYWHERE,
    GRID,
    ROWS,
    read,
    stored,
    write,
)

both_ways = pytest.mark.parametrize(
    ("writer", "reader"), [(ours, theirs), (theirs, ours)], ids=["we write", "we read"]
)


def files(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


@both_ways
@pytest.mark.parametrize("ocdbt", [False, True])
@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
def test_each_reads_what_the_other_wrote(path, writer, reader, ocdbt, driver):
    names = "bool int4 int8 uint16 int32 bfloat16 float16 float32 complex64"
    names += " float8_e4m3fn float8_e8m0fnu"
    cases = [(noise((8, 8), jnp.dtype(name)), GRID, ROWS) for name in names.split()]
    cases += [
        (np.float32(2.5), EVERYWHERE, EVERYWHERE),
        (np.zeros((0, 3), np.float32), EVERYWHERE, EVERYWHERE),
        (noise((4, 8, 3)), sharded(["y"], (4, 2)), sharded([None, "x"])),
        (weights((1024, 640)), sharded(["x"], (2,)), GRID),
    ]

    def specs():
        paths = (path / str(i) for i in range(len(cases)))
        return tuple(ours.get_tensorstore_spec(p, ocdbt=ocdbt, driver=driver) for p in paths)

    manager = writer.GlobalAsyncCheckpointManager()
    manager.serialize(tuple(jax.device_put(value, first) for value, first, _ in cases), specs())
    manager.wait_until_finished()
    shardings = tuple(second for _, _, second in cases)
    arrays = reader.GlobalAsyncCheckpointManager().deserialize(shardings, specs())
    for array, (value, _, sharding) in zip(arrays, cases, strict=True):
        assert_bits(array, value)
        assert array.sharding == sharding


def test_a_folder_has_the_files_and_metadata_that_jax_gives_it(path):
    for module in (ours, theirs):
        write(module, weights((8, 4)), ours.get_tensorstore_spec(path / module.__name__))
    mine, jaxs = (path / module.__name__ for module in (ours, theirs))
    assert files(mine) == files(jaxs)
    assert json.loads((mine / ".zarray").read_text()) == json.loads((jaxs / ".zarray").read_text())


@pytest.mark.parametrize("value", [weights((512, 1024)), np.tile(weights((1, 1024)), (512, 1))])
def test_chunks_are_about_as_small_as_jaxs(path, value):
    for module in (ours, theirs):
        write(module, value, ours.get_tensorstore_spec(path / module.__name__), EVERYWHERE)
    mine, jaxs = ((path / module.__name__ / "0.0").stat().st_size for module in (ours, theirs))
    assert mine <= 1.05 * jaxs


def grid(*chunks):
    return {"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunks)}}}


def codec(name, **options):
    return {"name": name, "configuration": options}


METADATA = [
    ("zarr", {"compressor": None, "chunks": (16, 12)}),
    ("zarr", {"compressor": {"id": "zstd", "level": 7}, "chunks": [5, 7], "fill_value": 3}),
    ("zarr", {"compressor": {"id": "zlib"}, "chunks": [2, 3], "dimension_separator": "/"}),
    ("zarr", {"compressor": {"id": "gzip", "level": 9}, "chunks": [32, 5], "order": "F"}),
    ("zarr", {"compressor": {"id": "blosc"}, "chunks": np.array([8, 12]), "dtype": ">f4"}),
    ("zarr3", grid(4, 6) | {"codecs": [codec("zstd", checksum=True)], "attributes": {"é": 1}}),
    ("zarr3", grid(3, 5) | {"codecs": [codec("gzip"), codec("crc32c")], "fill_value": np.nan}),
    ("zarr3", grid(8, 8) | {"codecs": [codec("blosc", shuffle="bitshuffle", typesize=4)]}),
    ("zarr3", grid(8, 4) | {"codecs": [codec("transpose", order="F"),
                                       codec("bytes", endian="big")]}),
    ("zarr3", grid(8, 6) | {"chunk_key_encoding": codec("v2", separator=".")}),
    *(
        ("zarr3", grid(12, 8) | {"codecs": [codec("sharding_indexed", chunk_shape=[3, 2], **more)]})
        for more in ({"codecs": [codec("zstd")]}, {"index_location": "start"})
    ),
]  # fmt: skip


@both_ways
@pytest.mark.parametrize(("driver", "metadata"), METADATA)
def test_metadata_in_a_spec_is_honoured(path, writer, reader, driver, metadata):
    value, bare = noise((16, 12)), ours.get_tensorstore_spec(path, driver=driver)
    dtype = {"dtype": "<f4"} if driver == "zarr" else {"data_type": "float32"}
    spec = bare | {"metadata": dtype | metadata | {"shape": value.shape}}
    write(writer, value, spec)
    assert_bits(read(reader, bare, ROWS), value)
    # TensorStore refuses to open an array whose metadata differs from the spec's.
    assert_bits(stored(spec), value)


def test_random_chunkings_orders_and_shardings_read_back_in_tensorstore(path):
    random, arrays, specs = np.random.default_rng(0), [], []
    for i in range(30):
        chunks, order = random.integers(1, 11, 3).tolist(), random.permutation(3).tolist()
        metadata = grid(*chunks) | {"codecs": [codec("transpose", order=order)]}
        specs.append(ours.get_tensorstore_spec(path / str(i), True, driver="zarr3"))
        specs[-1]["metadata"] = metadata
        sharding = sharded(random.permutation(np.array(["x", "y", None])).tolist(), (4, 2))
        arrays.append(jax.device_put(noise((8, 4, 12), np.int16, i), sharding))
    ours.run_serialization(arrays, specs)
    for array, spec in zip(arrays, specs, strict=True):
        assert_bits(stored(spec), array)


@pytest.mark.parametrize("metadata", [{"compressor": None}, {"order": "F"}])
def test_a_chunk_larger_than_the_buffers_is_written_whole(path, metadata):
    value, spec = noise((2, 1200, 1000)), ours.get_tensorstore_spec(path)
    write(
        ours,
        value,
        spec | {"metadata": metadata | {"chunks": [2, 1201, 1000]}},
        sharded([None, "x"]),
    )
    assert_bits(stored(spec), value)


def test_every_chunk_is_written(path):
    spec = ours.get_tensorstore_spec(path) | {
        "metadata": {"fill_value": 7, "dtype": "<i4", "chunks": [2, 4]}
    }
    value = np.full((8, 4), 7, np.int32)
    value[:4] = 1
    write(ours, value, spec)
    assert files(path) == [".zarray", ".zattrs", "0.0", "1.0", "2.0", "3.0"]
    assert_bits(stored(spec), value)


def test_an_array_is_replaced_only_by_one_that_fits_its_metadata(path):
    spec, first, second = ours.get_tensorstore_spec(path), noise((8, 8)), noise((8, 8), seed=1)
    write(theirs, first, spec)
    write(ours, second, spec)
    for value, sharding in [(first[:4], GRID), (first.view(np.int32), GRID), (first, ROWS)]:
        with pytest.raises(ValueError, match="already holds"):
            write(ours, value, spec, sharding)
    assert_bits(stored(spec), second)
    write(ours, first, spec | {"metadata": {"shape": (8, 8)}}, ROWS)
    assert_bits(stored(spec), first)


@pytest.mark.parametrize("source", [np.int32, jnp.bfloat16, jnp.int4])
@pytest.mark.parametrize("target", [None, np.float32, jnp.int4])
def test_other_shapes_and_dtypes_load_as_in_jax(path, source, target):
    spec = ours.get_tensorstore_spec(path)
    write(ours, np.arange(16).reshape(8, 2).astype(source), spec, sharded(["x", "y"], (2, 2)))
    for shape, sharding in [((12, 2), GRID), ((8, 2), EVERYWHERE), ((4, 6), GRID)]:
        assert_bits(*(read(module, spec, sharding, shape, target) for module in (ours, theirs)))


def test_shardings_without_a_mesh_will_do(path):
    from jax._src.sharding_impls import GSPMDSharding

    spec, value = ours.get_tensorstore_spec(path), noise((8, 2))
    replicated = GSPMDSharding.get_replicated(jax.devices())
    write(ours, value, spec, replicated)
    for sharding in (replicated, jax.sharding.make_single_device_sharding(jax.devices()[3])):
        array = read(ours, spec, sharding)
        assert_bits(array, value)
        assert array.sharding.is_equivalent_to(sharding, 2)


def test_an_int4_array_that_was_loaded_computes(path):
    spec, value = ours.get_tensorstore_spec(path), np.arange(-8, 8).astype(jnp.int4)
    write(ours, value, spec, EVERYWHERE)
    assert_bits(read(ours, spec, dtype=jnp.int4).astype(jnp.int8) * 2, value.astype(np.int8) * 2)


def test_the_cast_driver_casts_both_ways(path):
    value, base = weights((8, 8)) * 1000, ours.get_tensorstore_spec(path) | {"dtype": "int16"}
    base["metadata"] = {"shape": [8, 8], "chunks": [4, 8]}
    spec = {"driver": "cast", "dtype": "float32", "base": base}
    write(ours, value, spec)
    assert_bits(stored(base), value.astype(np.int16))
    for spec["dtype"], dtype in [("float32", None), ("bool", np.float32), ("int16", jnp.bfloat16)]:
        assert_bits(*(read(module, spec, GRID, (12, 8), dtype) for module in (ours, theirs)))


def test_a_stored_dtype_that_cannot_hold_a_value_is_an_error(path):
    spec = ours.get_tensorstore_spec(path) | {"dtype": "float16"}
    with pytest.raises(sk.MismatchError, match="does not fit float16"):
        write(ours, np.full((4, 2), 1e6, np.float32), spec)
    assert not (path / ".zarray").exists()


@pytest.mark.parametrize(
    "value",
    [
        np.arange(1024),
        np.array(3.5),
        np.array([[1 + 2j, 3j]]),
        np.array([True]),
        np.zeros((0, 2)),
        np.broadcast_to(np.arange(3, dtype=np.uint8), (2, 3)),
        np.array([[0.5, np.inf], [-2, 0]], jnp.bfloat16),
    ],
)
def test_the_array_driver_gives_its_elements(value):
    assert_bits(read(ours, ts.array(value).spec()), jnp.asarray(value))


def test_specs_may_be_objects_urls_or_spelt_as_by_older_releases(path):
    value, key = noise((8, 8)), {"driver": "ocdbt", "path": "a"}
    spec = ours.get_tensorstore_spec(path / "a b/a/w", ocdbt=False)
    write(ours, value, ts.Spec(spec))
    opened = ts.open(spec).result()
    assert_bits(read(ours, opened.spec()), value)
    assert_bits(read(ours, opened[:3].spec(), shape=(4, 8)), np.pad(value[:3], [(0, 1), (0, 0)]))
    assert_bits(
        read(ours, {"driver": "zarr", "kvstore": f"file://{path}/a%20b", "path": "a/w"}), value
    )
    with pytest.raises(sk.UnsupportedError, match="rearrange"):
        read(ours, opened.T.spec())
    old = {"driver": "zarr", "kvstore": key | {"base": f"file://{path}"}}
    write(ours, value, old)
    assert_bits(stored(old), value)
    assert_bits(read(ours, f"file://{path}/|ocdbt:a/|zarr2:"), value)


def test_layouts_are_kept_on_the_way_in_and_out(path):
    value, spec = noise((8, 4)), ours.get_tensorstore_spec(path)
    target = Format(Layout(major_to_minor=(1, 0)), GRID)
    write(ours, value, spec, target)
    assert_bits(stored(spec), value)
    older = types.SimpleNamespace(device_local_layout=target.layout, sharding=GRID)
    for like in (target, older, jax.ShapeDtypeStruct((8, 4), np.float32, sharding=target)):
        array = read(ours, spec, like)
        assert array.format.layout.major_to_minor == (1, 0)
        assert_bits(array, value)


@pytest.mark.parametrize("path", ["/a/b/c/", "gs://bucket/a/b", "s3://bucket/a//b", "a/b"])
@pytest.mark.parametrize("ocdbt", [False, True])
def test_specs_are_jaxs(path, ocdbt):
    array = jax.device_put(np.zeros((8, 4), np.float32), GRID)
    for options in ({}, {"arr": array}, {"arr": array, "driver": "zarr3", "process_idx": 2}):
        try:
            expected = theirs.get_tensorstore_spec(path, ocdbt=ocdbt, **options)
        except ValueError:
            with pytest.raises(ValueError, match="path should be absolute"):
                ours.get_tensorstore_spec(path, ocdbt=ocdbt, **options)
        else:
            assert ours.get_tensorstore_spec(path, ocdbt=ocdbt, **options) == expected
            for spec in (path, expected, {"driver": "cast", "base": expected}):
                assert ours.is_remote_storage(spec) == ("://" in path)


@pytest.mark.parametrize("module", [ours, theirs])
def test_a_spec_cannot_have_an_array_deleted(path, module):
    spec = ours.get_tensorstore_spec(path) | {"create": True, "delete_existing": True}
    for value in (noise((8, 8)), weights((8, 8))):
        write(module, value, spec)
    with pytest.raises(ValueError, match=r"already holds|Expected .shape"):
        write(module, noise((16, 8)), spec)
    assert stored(ours.get_tensorstore_spec(path)).shape == (8, 8)


def test_a_database_may_be_at_the_top_of_a_bucket():
    spec = ours.get_tensorstore_spec("gs://bucket/array", ocdbt=True)
    base = {"driver": "gcs", "bucket": "bucket", "path": ""}
    assert spec["kvstore"] == {"driver": "ocdbt", "base": base, "path": "array"}
    assert ours.is_remote_storage(spec)
    with pytest.raises(ValueError, match="a bucket and a path"):
        ours.get_tensorstore_spec("gs://bucket", process_idx=1)


def test_a_huge_zarr3_shard_is_cut_as_jax_cuts_it():
    huge = np.broadcast_to(np.float32(0), (3 * 7919, 45, 4096))
    specs = [m.get_tensorstore_spec("/a", arr=huge, driver="zarr3") for m in (ours, theirs)]
    assert specs[0] == specs[1]


def test_metadata_is_found_at_any_depth_of_a_spec():
    assert ours._spec_has_metadata({"a": 1, "b": {"c": {"metadata": 3}}})
    assert not ours._spec_has_metadata({"a": "metadata", "b": {"c": 1}})
    assert not ours._spec_has_metadata({})


def test_arguments_have_jaxs_names_and_order():
    methods = [name for name in dir(theirs.GlobalAsyncCheckpointManager) if name[0] != "_"]
    names = ["run_serialization", "run_deserialization", "async_serialize", "async_deserialize"]
    pairs = [(ours, theirs, name) for name in [*names, "GlobalAsyncCheckpointManager"]]
    pairs += [(*(m.GlobalAsyncCheckpointManager for m in (ours, theirs)), n) for n in methods]
    pairs.append((ours, theirs, "AsyncManager"))
    bases = [m.GlobalAsyncCheckpointManagerBase for m in (ours, theirs)]
    pairs += [(*bases, name) for name in bases[1].__abstractmethods__]
    assert issubclass(ours.GlobalAsyncCheckpointManager, bases[0])
    for *owners, name in pairs:
        mine, jaxs = (list(inspect.signature(getattr(o, name)).parameters) for o in owners)
        assert mine == jaxs


def test_the_values_at_the_call_are_written_and_the_callback_may_move_them(tmp_path):
    value, manager = noise((8, 8)), ours.GlobalAsyncCheckpointManager()
    array, go = jax.device_put(value.copy(), GRID), threading.Event()

    def commit():
        assert go.wait(100)
        assert_bits(manager.deserialize_with_paths([GRID], [tmp_path / "partial/a"])[0], value)
        os.rename(tmp_path / "partial", tmp_path / "final")

    manager.serialize_with_paths([array], [str(tmp_path / "partial/a")], on_commit_callback=commit)
    jax.jit(jnp.negative, donate_argnums=0)(array).block_until_ready()
    manager.check_for_errors()
    go.set()
    assert_bits(manager.deserialize_with_paths([ROWS], [tmp_path / "final/a"])[0], value)


@pytest.mark.parametrize("ask", ["wait_until_finished", "check_for_errors"])
def test_a_failure_in_the_background_is_raised_once_and_skips_the_callback(tmp_path, ask):
    (tmp_path / "file").touch()
    manager, array, calls = ours.GlobalAsyncCheckpointManager(), jnp.ones(3), []
    manager.serialize_with_paths([array], [tmp_path / "file/a"], on_commit_callback=calls.clear)
    calls.append("not cleared")
    with pytest.raises(sk.StorageError, match="file/a"):
        while True:
            getattr(manager, ask)()
    assert calls
    manager.serialize_with_paths([array], [tmp_path / "a"], on_commit_callback=lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        manager.wait_until_finished()
    manager.wait_until_finished()


def test_bad_input_is_named(path):
    spec, array = ours.get_tensorstore_spec(path), jnp.ones(4)
    for arrays, specs, message in [
        ([array], [], "1 arrays and 0 specs"),
        ([array, array], [spec, spec], "twice"),
        ([jax.random.key(0)], [spec], "no dtype"),
        ([array], [spec | {"driver": "n5"}], "'n5'"),
        ([array], [spec | {"kvstore": "memory://"}], "'memory'"),
        ([array], [{"driver": "zarr"}], "'kvstore'"),
        ([array], [spec | {"metadata": {"shape": [5]}}], r"shape \(4,\)"),
        ([array], [spec | {"metadata": {"compressor": {"id": "bz2"}}}], "bz2"),
        ([array], [spec | {"metadata": {"compressor": 3}}], "malformed"),
        ([array], [spec | {"metadata": {"chunks": [0]}}], "metadata"),
    ]:
        with pytest.raises(sk.CheckpointError, match=message):
            ours.run_serialization(arrays, specs)
    assert not path.exists()
    for kind in (sk.NotFoundError, ValueError):
        with pytest.raises(kind, match=r"ckpt.*\.zarray"):
            read(ours, spec)
    ours.run_serialization([array], [spec])
    with pytest.raises(TypeError, match="concrete Sharding"):
        read(ours, spec, jax.P())
    for arguments in [(spec | {"dtype": "int32"},), (spec, ROWS), (spec, EVERYWHERE, (4, 1))]:
        with pytest.raises(sk.MismatchError, match="ckpt"):
            read(ours, *arguments)
    (path / "0").write_bytes((path / "0").read_bytes()[:-3])
    with pytest.raises(sk.CorruptError):
        read(ours, spec)


def test_coroutines_write_and_read_side_by_side(path):
    values = [noise((8, 8), seed=i) for i in range(20)]
    specs = [ours.get_tensorstore_spec(path / str(i), ocdbt=True) for i in range(20)]
    arrays = [jax.device_put(value, GRID) for value in values]

    async def main():
        commits, limiter = [], ours._LimitInFlightBytes(300)
        await asyncio.gather(*map(ours.async_serialize, arrays[:10], specs))
        for array, spec in zip([*arrays[10:], jnp.ones(1)], [*specs[10:], specs[0]], strict=True):
            await ours.async_serialize(array, spec, commit_future=commits)
        with pytest.raises(sk.MismatchError, match="already holds"):
            await commits.pop()
        assert [commit.result() for commit in commits] == [None] * 10
        assert_bits(
            await ours.transfer_shard_to_host(arrays[0].addressable_shards[1]), values[0][:2, 4:]
        )
        reads = (ours.async_deserialize(ROWS, spec, byte_limiter=limiter) for spec in specs)
        return await asyncio.gather(*reads)

    for array, value, spec in zip(asyncio.run(main()), values, specs, strict=True):
        assert_bits(array, value)
        assert_bits(stored(spec), value)


def test_a_read_waits_for_its_bytes_and_a_large_request_still_gets_through(path):
    spec = ours.get_tensorstore_spec(path)
    write(ours, noise((8, 8)), spec)

    async def main():
        limiter = ours._LimitInFlightBytes(100)
        await limiter.wait_for_bytes(1000)
        task = asyncio.ensure_future(ours.async_deserialize(GRID, spec, byte_limiter=limiter))
        assert not (await asyncio.wait([task], timeout=0.3))[0]
        await limiter.release_bytes(1000)
        return await task

    assert_bits(asyncio.run(main()), noise((8, 8)))


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_accelerators_copy_each_shard_once_and_load_in_bounded_waves(path, platform):
    value, spec = noise((64, 1024), jnp.bfloat16), ours.get_tensorstore_spec(path)
    with simulated(platform) as link:
        write(ours, value, spec | {"metadata": {"chunks": [2, 1024]}}, sharded(["x"], (4, 2)))
        assert link.events == (["pin"] if platform == "gpu" else ["page"] * 4) + ["land"] * 4
        assert link.to_host.total() == value.nbytes
        with jax.transfer_guard("disallow"):
            (array,) = ours.run_deserialization([GRID], [spec], [(72, 1024)], concurrent_gb=40e-6)
    assert_bits(array, np.pad(value, [(0, 8), (0, 0)]))
    assert link.highest["leaving"] <= 40_000


def test_a_copy_of_an_offloaded_shard_does_not_keep_it_from_being_donated():
    value = noise((8, 8192))
    array = jax.device_put(value, sharded(["x"]).with_memory_kind("pinned_host"))
    with simulated() as link:
        copy = asyncio.run(ours.transfer_shard_to_host(array.addressable_shards[0]))
        link.donate(array)
    assert_bits(copy, value[:1])


def test_64_bit_arrays_follow_the_callers_setting(path):
    spec, value = ours.get_tensorstore_spec(path), np.arange(8) + (1 << 40)
    with jax.enable_x64():
        write(ours, value, spec, ROWS)
        assert_bits(asyncio.run(ours.async_deserialize(ROWS, spec)), value)
    assert_bits(read(ours, spec, dtype=np.int32), read(theirs, spec))


@pytest.mark.processes
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_is_bounded_and_a_pending_write_ends_without_tensorstore(path):
    script = """
        sys.modules["tensorstore"] = None
        import asyncio, jax
        from tests.support.oracle import sharded
        from shardkeep import serialization as s
        from tests.support.scripts import growth

        array = jax.device_put(np.arange(1 << 26, dtype=np.int32).reshape(1 << 13, -1))
        array.block_until_ready()
        whole, cut = (s.get_tensorstore_spec(f"{sys.argv[1]}/{name}") for name in "ab")
        whole["metadata"] = {"chunks": array.shape, "compressor": None}
        cut["metadata"] = {"chunks": [128, 1 << 13]}
        print(growth(lambda: s.run_serialization([array, array], [whole, cut])))
        limiter, sharding = s._LimitInFlightBytes(4_200_000), sharded(["x"])
        # Some Pythons' `asyncio.run` takes the result's repr, for which JAX gathers the array.
        loop = asyncio.new_event_loop()
        for spec in (whole, cut):
            reading = s.async_deserialize(sharding, spec, byte_limiter=limiter)
            print(growth(lambda: loop.run_until_complete(reading)) - 256)
        s.GlobalAsyncCheckpointManager().serialize_with_paths([array[:4]], [f"{sys.argv[1]}/last"])
    """
    saving, *loading = map(int, scripts.run(script, path)[0].split())
    assert 0 < saving <= 128
    assert all(-16 <= growth <= 48 for growth in loading)
    assert stored(ours.get_tensorstore_spec(path / "last"))[3, -1] == (4 << 13) - 1
