"""Zarr arrays and OCDBT databases that TensorStore wrote."""

import json
import random
import warnings

import jax
import ml_dtypes
import numpy as np
import pytest
import tensorstore as ts
from jax.experimental.array_serialization import serialization

import shardkeep as sk
from tests.support.oracle import abstract, assert_bits, assert_same, flip, noise, sharded, weights

pytestmark = pytest.mark.engine


DTYPES = ["bool", "uint8", "int16", "int64", "float16", "float32", "float64", "complex128"]


def create(kvstore, array, driver="zarr", **metadata):
    kvstore = kvstore if isinstance(kvstore, dict) else {"driver": "file", "path": str(kvstore)}
    spec = {"driver": driver, "kvstore": kvstore, "metadata": metadata}
    context = ts.Context({"file_io_sync": False})
    opened = ts.open(spec, create=True, shape=array.shape, dtype=array.dtype, context=context)
    return opened.result()


def grid(chunks):
    return {"name": "regular", "configuration": {"chunk_shape": list(chunks)}}


def codec(name, **configuration):
    return {"name": name, "configuration": configuration}


def random_v2(rng, array, chunks):
    blosc = {
        "id": "blosc",
        "cname": rng.choice(["lz4", "blosclz", "zstd", "zlib"]),
        "shuffle": rng.choice([0, 1, 2]),
    }
    return {
        "driver": "zarr",
        "dtype": array.dtype.newbyteorder(rng.choice("<>")).str,
        "chunks": chunks,
        "order": rng.choice("CF" if array.ndim > 1 else "C"),
        "compressor": rng.choice([None, {"id": "zstd"}, {"id": "gzip"}, {"id": "zlib"}, blosc]),
        "dimension_separator": rng.choice("./"),
    }


def random_v3(rng, array, chunks):
    order = [codec("transpose", order=rng.sample(range(array.ndim), array.ndim))]
    zstd = codec("zstd", level=1, checksum=rng.random() < 0.5)
    codecs = [
        *rng.choice([[], order]),
        codec("bytes", endian=rng.choice(["little", "little", "big"])),
        *rng.choice(
            [
                [],
                [zstd],
                [codec("gzip", level=1)],
                [codec("blosc", cname=rng.choice(["lz4", "zstd"]), clevel=1)],
            ]
        ),
        *rng.choice([[], [codec("crc32c")]]),
    ]
    if rng.random() < 0.5:
        where = rng.choice(["start", "end"])
        codecs = [
            codec("sharding_indexed", chunk_shape=chunks, codecs=codecs, index_location=where)
        ]
        chunks = [n * rng.choice([1, 2, 3]) for n in chunks]
    keys = codec(rng.choice(["default", "v2"]), separator=rng.choice("./"))
    return {
        "driver": "zarr3",
        "chunk_grid": grid(chunks),
        "codecs": codecs,
        "chunk_key_encoding": keys,
    }


@pytest.mark.filterwarnings("ignore:.*(checksums|fill value)")
@pytest.mark.parametrize("options", [random_v2, random_v3])
def test_random_arrays_and_codecs(tmp_path, options):
    for seed in range(60):
        rng = random.Random(seed)
        shape = [rng.choice([1, 5, 12]) for _ in range(rng.randrange(4))]
        array = noise(shape, rng.choice(DTYPES), seed)
        metadata = options(rng, array, [rng.choice([4, 5, 16]) for _ in shape])
        create(tmp_path / str(seed), array, **metadata).write(array).result()
        assert_bits(sk.load(tmp_path / str(seed)), array)
        larger = np.pad(array, [(0, 3)] * array.ndim) if shape else array
        assert_bits(sk.load(tmp_path / str(seed), larger, resize=True), larger)
        sk.verify(tmp_path / str(seed))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("compressor", [None, {"id": "zstd"}])
def test_a_chunk_larger_than_the_memory_limit(path, compressor, order):
    array = weights((1000, 1536))
    options = {"chunks": [1024, 1536], "compressor": compressor, "order": order}
    create(path, array, **options).write(array).result()
    assert_bits(sk.load(path, abstract(array, sharded([None, "x"])), memory_limit=1 << 20), array)
    assert_bits(sk.load(path, dtype="float16"), array.astype(np.float16))
    chunk = path / "0.0"
    chunk.write_bytes(chunk.read_bytes()[:-1])
    with pytest.raises(sk.CorruptError, match=r"0\.0"):
        sk.load(path, memory_limit=1 << 20)


def test_what_jaxs_serializer_wrote(tmp_path):
    tree = {"a": {"w": weights((16, 8), ml_dtypes.bfloat16)}, "b": np.array(3, np.int32)}
    arrays = [jax.device_put(tree["a"]["w"], sharded(["x"])), jax.device_put(tree["b"], sharded())]
    specs = [serialization.get_tensorstore_spec(str(tmp_path / name)) for name in ("a/w", "b")]
    serialization.run_serialization(arrays, specs)
    assert_same(sk.load(tmp_path / "a" / "w"), tree["a"]["w"])
    assert_same(sk.load(tmp_path), tree)
    assert sk.describe(tmp_path).format == "zarr"
    for file in [*tmp_path.glob("a/w/zarr.json"), *tmp_path.glob("a/w/.zarray")]:
        file.unlink()
    with pytest.raises(sk.CorruptError, match=r"a/w/\.zarray is missing"):
        sk.load(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        ("float32", "NaN"),
        ("float32", "0x7fc00001"),
        ("uint64", 2**64 - 1),
        ("complex64", [1.5, "-Infinity"]),
    ],
)
def test_a_chunk_that_may_have_been_left_out_is_the_fill_value_with_a_warning(path, dtype, fill):
    options = {"chunk_grid": grid([4]), "data_type": dtype, "fill_value": fill}
    stored = create(path, np.ones(6, dtype), "zarr3", **options)
    stored[:4].write(np.ones(4, dtype)).result()
    with pytest.warns(RuntimeWarning, match="missing chunks c/1"):
        assert_bits(sk.load(path), stored.read().result())


def test_a_chunk_that_cannot_have_been_left_out_is_an_error(path):
    create(path, np.zeros(6), chunks=[4]).write(np.zeros(6)).result()
    assert_bits(sk.load(path), np.zeros(6))
    (path / "1").unlink()
    with pytest.raises(sk.CorruptError, match="1 is missing"):
        sk.load(path)


@pytest.mark.parametrize(
    "check", [codec("crc32c"), codec("gzip", level=1), codec("zstd", checksum=True)]
)
def test_checksums_are_checked_where_there_are_any(path, check):
    array = noise((64,))
    create(path, array, "zarr3", codecs=[codec("bytes"), check]).write(array).result()
    with warnings.catch_warnings(action="error"):
        sk.verify(path)
    flip(path / "c" / "0", 100)
    with pytest.raises(sk.CorruptError, match="c/0"):
        sk.load(path)


@pytest.mark.parametrize(
    "config",
    [
        {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 0},
        {"max_decoded_node_bytes": 400, "compression": None, "version_tree_arity_log2": 1},
        {"max_decoded_node_bytes": 300, "manifest_kind": "numbered"},
    ],
)
def test_a_deep_database_of_many_versions(path, config):
    database = {"driver": "ocdbt", "base": f"file://{path}/", "config": config}
    tree = {name: noise((20, 20), seed=len(name)) for name in ("a", "a.b", "b/nested")}
    for name, array in tree.items():
        stored = create(database | {"path": name}, array, chunks=[2, 3], compressor=None)
        stored.write(np.ones_like(array)).result()
        stored.write(array).result()
    if "manifest_kind" not in config:
        manifest = ts.ocdbt.dump(ts.KvStore.open(database["base"]).result()).result()
        assert manifest["versions"][-1]["root_height"] >= 2
    assert_same(sk.load(path), tree)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"compressor": {"id": "lzma"}}, sk.UnsupportedError, "lzma"),
        ({"filters": [{"id": "delta"}]}, sk.UnsupportedError, "filters"),
        ({"dtype": "<U8"}, sk.UnsupportedError, "<U8"),
        ({"chunks": [0]}, sk.CorruptError, "chunk shape"),
        ({"shape": [2**62]}, sk.CorruptError, "impossible size"),
        ({"shape": [2**40]}, sk.UnsupportedError, "more than 16777216 chunks"),
        ({"chunks": [5]}, sk.CorruptError, "0 has"),
        ({"chunks": [3]}, sk.CorruptError, "[01] has"),
    ],
)
def test_metadata_that_cannot_be_followed_is_refused(path, change, error, message):
    create(path, np.ones(4), compressor={"id": "zstd"}).write(np.ones(4)).result()
    (path / "1").write_bytes((path / "0").read_bytes())
    (path / ".zarray").write_text(json.dumps(json.loads((path / ".zarray").read_text()) | change))
    with pytest.raises(error, match=message):
        sk.load(path)
