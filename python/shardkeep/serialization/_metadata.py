"""The `.zarray` or `zarr.json` of an array: a spec's `metadata`, with all that it leaves out."""

import functools
import json
import math
from collections.abc import Mapping
from typing import Any

from shardkeep import _engine
from shardkeep._errors import MismatchError
from shardkeep._records import ZarrDocument
from shardkeep._tree import dtypes

# JAX cuts a zarr v3 shard that is larger.
_LARGEST_CHUNK = 1.1 * (2 << 30)
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_BLOSC = {"cname": "lz4", "clevel": 5, "blocksize": 0}
# TensorStore's defaults, by version and codec. A stored document has to spell them out.
_DEFAULTS: dict[tuple[int, str], dict[str, Any]] = {
    (2, "zstd"): {"level": 1},
    (2, "zlib"): {"level": 1},
    (2, "gzip"): {"level": 1},
    (2, "blosc"): _BLOSC | {"shuffle": -1},
    (3, "bytes"): {"endian": "little"},
    (3, "zstd"): {"level": 3, "checksum": False},
    (3, "gzip"): {"level": 6},
    (3, "blosc"): _BLOSC | {"shuffle": "shuffle"},
}


def as_jax_would(array: Any, version: int) -> dict[str, Any]:
    """What JAX puts in a spec that has no `metadata`: a chunk for each shard."""
    sharding = getattr(array, "sharding", None)
    shard = array.shape if sharding is None else sharding.shard_shape(array.shape)
    chunks = list(_default_chunks(version, shard, array.dtype.itemsize))
    if version == 2:
        return {"compressor": {"id": "zstd"}, "shape": array.shape, "chunks": chunks}
    grid = {"name": "regular", "configuration": {"chunk_shape": chunks}}
    return {"codecs": [], "shape": array.shape, "data_type": array.dtype.name, "chunk_grid": grid}


def settles_storage(given: Mapping[str, Any], version: int) -> bool:
    """Whether `given` leaves neither the chunks nor their codecs to a default."""
    return given.keys() >= ({"chunks", "compressor"} if version == 2 else {"chunk_grid", "codecs"})


def complete(
    version: int,
    given: Mapping[str, Any],
    shape: tuple[int, ...],
    shard: tuple[int, ...],
    dtype: dtypes.DType,
) -> ZarrDocument:
    """The document for an array with shards of shape `shard`. `given` overrides the defaults."""
    return _complete(version, json.dumps(dict(given), default=_numpy_to_json), shape, shard, dtype)


@functools.lru_cache(maxsize=1024)
def _complete(
    version: int, given: str, shape: tuple[int, ...], shard: tuple[int, ...], dtype: dtypes.DType
) -> ZarrDocument:
    chunks = _default_chunks(version, shard, dtype.itemsize)
    # Zarr spells NaN and the infinities as strings.
    wanted = json.loads(given, parse_constant=str)
    try:
        if version == 3:
            dtype = dtypes.from_name(wanted.get("data_type", dtype.name))
        plain = _engine.zarr_document(version, shape, chunks, dtype.name, version == 2)
        document = json.loads(plain) | wanted
        if version == 3:
            # TensorStore refuses an array with a codec that the spec's own list lacks.
            codecs = wanted.get("codecs", ["crc32c"])
            document["codecs"] = _codecs(codecs, len(shape), dtype.itemsize)
        elif (compressor := document["compressor"]) is not None:
            document["compressor"] = _DEFAULTS.get((2, compressor["id"]), {}) | compressor
    except (AttributeError, KeyError, TypeError):
        raise MismatchError(f"the spec's metadata is malformed: {given}") from None
    text = json.dumps(document, separators=(",", ":"), sort_keys=True)
    return _engine.parse_zarr_document(version, text)


def _numpy_to_json(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise MismatchError(f"a spec's metadata is JSON, which a {type(value).__name__} is not")
    return value.tolist()


def _codecs(given: list[Any], rank: int, item_size: int) -> list[dict[str, Any]]:
    codecs = []
    for entry in given:
        codec: Any = {"name": entry} if isinstance(entry, str) else entry
        name = codec["name"]
        options = _DEFAULTS.get((3, name), {}) | codec.get("configuration", {})
        if name == "transpose" and options["order"] in ("C", "F"):
            options["order"] = sorted(range(rank), reverse=options["order"] == "F")
        elif name == "blosc":
            options.setdefault("typesize", item_size)
        elif name == "sharding_indexed":
            options["codecs"] = _codecs(options.get("codecs", []), rank, item_size)
            options["index_codecs"] = _codecs(options.get("index_codecs", ["crc32c"]), rank + 1, 8)
        codecs.append({"name": name, "configuration": options} if options else {"name": name})
    names = [codec["name"] for codec in codecs]
    if "bytes" not in names and "sharding_indexed" not in names:
        codecs.insert(names.count("transpose"), _BYTES)
    return codecs


def _default_chunks(version: int, shard: tuple[int, ...], item_size: int) -> tuple[int, ...]:
    chunks = [max(1, n) for n in shard]
    while version == 3 and 0 not in shard and math.prod(chunks) * item_size > _LARGEST_CHUNK:
        cuts = [(d, axis) for axis, n in enumerate(chunks) if (d := _least_divisor(n))]
        if not cuts:
            break
        divisor, axis = min(cuts)
        chunks[axis] //= divisor
    return tuple(chunks)


def _least_divisor(n: int) -> int | None:
    return next((d for d in range(2, math.isqrt(n) + 1) if n % d == 0), None)
