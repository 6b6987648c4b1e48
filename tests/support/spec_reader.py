"""A second reader of Shardkeep's format, written from `docs/format.md` alone."""

import itertools
import json
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
import zstandard

RAW, REPEAT, PLANES, WINDOW, PATCH = range(5)


class Record(NamedTuple):
    key: tuple[int, int]
    codec: int
    stored: bytes
    hash: bytes
    sketch: int
    file: Path
    offset: int
    length: int


def read_root(folder):
    line, body = (folder / "root.shardkeep").read_bytes().split(b"\n", 1)
    assert line.decode() == f"shardkeep {xxhash.xxh3_128_hexdigest(body)}"
    root = json.loads(body)
    assert root["version"] in (1, 2)
    return root


def records_by_process(folder, root):
    return [
        list(read_records(folder, f"{root['id']}-p{process}", entry)) if entry else []
        for process, entry in enumerate(root["indexes"])
    ]


def stored_records(folder):
    return [record for own in records_by_process(folder, read_root(folder)) for record in own]


def codecs_of(folder):
    return [record.codec for record in stored_records(folder)]


def read_by_the_spec(folder):
    root = read_root(folder)
    tiles = [
        {key: list(group) for key, group in itertools.groupby(records, lambda record: record.key)}
        for records in records_by_process(folder, root)
    ]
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


def read_records(folder, stem, entry):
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
        for fields in struct.iter_unpack("<IIIIQIHH16s", page):
            key, tile, sketch, pack, offset, length, padding, codec, tile_hash = fields
            assert packs[pack][offset + length :][:padding] == bytes(padding)
            stored, file = packs[pack][offset : offset + length], folder / f"{stem}-{pack}.pack"
            yield Record((key, tile), codec, stored, tile_hash, sketch, file, offset, length)


def decode(records, size):
    """The bytes of a tile from its one or two records, each of which is checked."""
    data = None
    for record in records:
        if record.codec in (RAW, REPEAT):
            data = record.stored * (size // record.length)
        elif record.codec == PATCH:
            data = apply_patch(record.stored, data)
        else:
            data = {PLANES: decode_planes, WINDOW: decode_window}[record.codec](record.stored, size)
        assert digest(data) == record.hash
        widths = [width for width in (1, 2, 4, 8) if size % width == 0]
        assert record.sketch in [0, *(sketch_of(data, width) for width in widths)]
    return data


def sketch_of(data, width):
    words, sketch, mixer = np.frombuffer(data, f"<u{width}"), 0, 0x9E3779B97F4A7C15
    for i in range(32):
        word = int(words[((i + 1) * 0x9E3779B9 % 2**32 * len(words)) >> 32])
        mixed = (word + i) * mixer % 2**64
        sketch |= ((mixed ^ mixed >> 32) * mixer % 2**64 >> 63) << i
    return sketch


def apply_patch(stored, base):
    assert digest(stored[:-16]) == stored[-16:]
    width, numbers, number, shift = stored[0], [], 0, 0
    for byte in stored[1:-16]:
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            numbers.append(number)
            number, shift = 0, 0
    words, at = np.frombuffer(base, f"<u{width}").copy(), 0
    for gap, zigzag in zip(numbers[::2], numbers[1::2], strict=True):
        difference = -(zigzag + 1) // 2 if zigzag % 2 else zigzag // 2
        words[at + gap] = (int(words[at + gap]) + difference) % 256**width
        at += gap + 1
    return words.tobytes()


def decode_window(stored, size):
    width, bits, first = stored[:3]
    count, tail_size = divmod(size, 32 * width)
    end = 3 + count * (32 * (width - 1) + 4 * bits)
    groups = np.frombuffer(stored[3:end], np.uint8).reshape(count, -1)
    bottoms, lows, planes = np.split(groups, [32 * (width - 2), 32 * (width - 1)], axis=1)
    planes = np.unpackbits(planes, axis=1, bitorder="little").reshape(count, bits, 32)
    codes = sum(planes[:, bit] << bit for bit in range(bits))
    symbols = codes + np.uint8(first)
    symbols[codes == 2**bits - 1] = np.frombuffer(stored[end + tail_size :], np.uint8)
    words = np.dstack([bottoms.reshape(count, 32, width - 2), lows, symbols]).reshape(-1, width)
    return unrotated(words) + stored[end : end + tail_size]


def decode_planes(stored, size):
    width = stored[0]
    count, at, planes = size // width, 1 + 4 * width, []
    for length in struct.unpack_from(f"<{width}I", stored, 1):
        plane, at = stored[at : at + length], at + length
        planes.append(
            plane * (count // length) if length in (1, count) else zstandard.decompress(plane)
        )
    return unrotated(np.stack([np.frombuffer(plane, np.uint8) for plane in planes], axis=1))


def unrotated(words):
    if words.shape[1] > 1:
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
                records = index[array["key"], s * math.prod(counts) + t]
                data = decode(records, target.nbytes)
                target[...] = np.frombuffer(data, result.dtype).reshape(target.shape)
    finish = {
        "text": lambda a: a.tobytes().decode(),
        "bytes": np.ndarray.tobytes,
        "scalar": lambda a: a[()],
    }
    return finish.get(str(array.get("role")), lambda a: a)(result)
