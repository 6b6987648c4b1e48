"""The golden checkpoints, and a second reader that is written from `docs/format.md` alone."""

import json
import math
import struct

import jax
import numpy as np
import pytest
import xxhash
import zstandard

import shardkeep as sk
from tests.support import golden
from tests.support.oracle import assert_same, noise, sharded, weights
from tests.support.paths import DATA

RUNS = sorted((DATA / "golden").glob("v*"))


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_every_golden_checkpoint_opens(run):
    sk.verify(run / "0")
    assert_same(sk.load(run / "0"), golden.plain())
    assert_same(sk.describe(run / "0").metadata, golden.METADATA)
    assert sk.Checkpointer(run).metrics(0) == golden.METRICS
    typed = sk.load(run / "0", select=["weak", "key"], sharding=sharded())
    assert typed["weak"].weak_type
    assert typed["key"] == jax.random.key(7)


def test_the_spec_describes_the_golden_checkpoint():
    assert_same(read_by_the_spec(RUNS[-1] / "0"), golden.plain())


def test_the_spec_describes_what_is_written_today(tmp_path):
    tree = {"w": weights((1208, 1501)), "many": [noise((3,), seed=i) for i in range(600)]}
    on_devices = tree | {"w": jax.device_put(tree["w"], sharded(["x"], (2,)))}
    sk.save(tmp_path / "a", on_devices, compression="float")
    sk.save(tmp_path / "b", on_devices, base=tmp_path / "a")
    assert_same(read_by_the_spec(tmp_path / "b"), tree)


def read_by_the_spec(folder):
    line, body = (folder / "root.shardkeep").read_bytes().split(b"\n", 1)
    assert line.decode() == f"shardkeep {xxhash.xxh3_128_hexdigest(body)}"
    root = json.loads(body)
    assert root["version"] == 1
    tiles = {}
    for process, entry in enumerate(root["indexes"]):
        tiles[process] = (
            dict(read_tiles(folder, f"{root['id']}-p{process}", entry)) if entry else {}
        )
    nodes = iter(root["manifest"]["tree"])

    def take():
        key, node = next(nodes)
        ((kind, content),) = ({"value": None} if node == "placeholder" else node).items()
        if kind == "value":
            return value(key), value(content)
        if kind == "array":
            array = root["manifest"]["arrays"][content]
            return value(key), read_array(
                array, root["manifest"]["layouts"][array["layout"]], tiles
            )
        children = dict(take() for _ in range(content))
        sequence = tuple if kind == "tuple" else list
        return value(key), children if kind == "dict" else sequence(children.values())

    return take()[1]


def value(item):
    match item:
        case {"int": digits}:
            return int(digits, 16)
        case {"float": digits}:
            return struct.unpack(">d", bytes.fromhex(digits))[0]
        case {"complex": parts}:
            return complex(*map(value, parts))
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case list():
            return tuple(map(value, item))
    return item


def digest(data):
    return xxhash.xxh3_128_intdigest(data).to_bytes(16, "little")


def read_tiles(folder, stem, entry):
    index = (folder / f"{stem}.index").read_bytes()
    assert (len(index), xxhash.xxh3_128_hexdigest(index[: entry["header"]])) == (
        entry["size"],
        entry["hash"],
    )
    pack_count, _ = struct.unpack_from("<II", index)
    sizes = struct.unpack_from(f"<{pack_count}Q", index, 8)
    packs = [
        (folder / f"{stem}-{n}.pack").read_bytes() if size else b"" for n, size in enumerate(sizes)
    ]
    assert tuple(map(len, packs)) == sizes
    at = entry["header"]
    for _, _, count, page_hash in struct.iter_unpack("<IQI16s", index[8 + 8 * pack_count : at]):
        page, at = index[at : at + 48 * count], at + 48 * count
        assert digest(page) == page_hash
        for key, tile, pack, offset, length, padding, codec, tile_hash in struct.iter_unpack(
            "<IQIQIHH16s", page
        ):
            assert packs[pack][offset + length :][:padding] == bytes(padding)
            yield (key, tile), (codec, packs[pack][offset : offset + length], tile_hash)


def decode(codec, stored, size):
    if codec < 2:
        return stored * (size // len(stored))
    width = stored[0]
    count, at, planes = size // width, 1 + 4 * width, []
    for length in struct.unpack_from(f"<{width}I", stored, 1):
        plane, at = stored[at : at + length], at + length
        planes.append(
            plane * (count // length) if length in (1, count) else zstandard.decompress(plane)
        )
    words = np.stack([np.frombuffer(plane, np.uint8) for plane in planes], axis=1)
    if width > 1:
        top = words.view("<u2")[:, -1]
        top[:] = top >> 1 | top << 15
    return words.tobytes()


def read_array(array, layout, tiles):
    result, tile = np.empty(array["shape"], array["dtype"]), array["tile"]
    grid = layout["grid"] + [1] * (result.ndim - len(layout["grid"]))
    shard = [math.ceil(n / g) for n, g in zip(result.shape, grid, strict=True)]
    counts = [math.ceil(n / t) for n, t in zip(shard, tile, strict=True)]
    replicas = len(layout["holders"]) // math.prod(grid)

    def part(whole, position, step):
        return whole[
            (*(slice(i * n, (i + 1) * n) for i, n in zip(position, step, strict=True)), ...)
        ]

    for s, shard_at in enumerate(np.ndindex(*grid)):
        for t, tile_at in enumerate(np.ndindex(*counts)):
            if (target := part(part(result, shard_at, shard), tile_at, tile)).size:
                replica = [0, *(r for first, r in array.get("writers", []) if first <= t)][-1]
                index = tiles[layout["holders"][s * replicas + replica]]
                codec, stored, tile_hash = index[array["key"], s * math.prod(counts) + t]
                data = decode(codec, stored, target.nbytes)
                assert digest(data) == tile_hash
                target[...] = np.frombuffer(data, result.dtype).reshape(target.shape)
    finish = {
        "text": lambda a: a.tobytes().decode(),
        "bytes": np.ndarray.tobytes,
        "scalar": lambda a: a[()],
    }
    return finish.get(str(array.get("role")), lambda a: a)(result)
