"""The golden folder, and what is written today, against a reader written from `docs/format.md`."""

import itertools
import json
import shutil

import numpy as np
import pytest
import xxhash
import zstandard

import shardkeep as sk
from tests.live import golden
from tests.support.oracle import assert_same
from tests.support.paths import DATA
from tests.support.spec_reader import read_by_the_spec, read_root, value

pytestmark = pytest.mark.engine
GOLDEN = DATA / "golden" / "live-1"


def take_number(stream):
    number = 0
    for place in itertools.count():
        byte = stream.pop(0)
        number |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return number


def take(stream, length):
    taken = stream[:length]
    del stream[:length]
    return taken


def tiles_in(part):
    streams = []
    for _ in range(3):
        frame = zstandard.ZstdDecompressor().decompressobj()
        streams.append(bytearray(frame.decompress(part)))
        part = frame.unused_data
    table, gaps, differences = streams
    while table:
        array, tile, gap_bytes, difference_bytes = (take_number(table) for _ in range(4))
        yield (
            array,
            tile,
            take(gaps, gap_bytes),
            take(differences, difference_bytes),
            take(table, 8),
        )
    assert not (part or gaps or differences)


def patched(tile, gaps, differences):
    if not gaps:
        return np.frombuffer(differences, tile.dtype)
    words, at = tile.view(f"u{tile.itemsize}").copy(), 0
    for gap in gaps:
        at += gap
        if gap < 255:
            z = take_number(differences)
            step = -(z + 1) // 2 if z % 2 else z // 2
            words[at] = (int(words[at]) + step) % (1 << 8 * tile.itemsize)
            at += 1
    return words.view(tile.dtype)


def versions_by_the_spec(folder):
    """For a flat tree whose arrays are one tile each."""
    for file in sorted(folder.glob("*.record")):
        line, body = file.read_bytes().split(b"\n", 1)
        assert line.decode() == f"shardkeep {xxhash.xxh3_128_hexdigest(body)}"
        if (version := json.loads(body)["weights"]) is None:
            continue
        stem = f"{file.stem}-{version['id']}"
        if (patch := version["patch"]) is None:
            tree = read_by_the_spec(folder / f"{stem}.full")
            nodes = read_root(folder / f"{stem}.full")["manifest"]["tree"]
            names = {node["array"]: key for key, node in nodes if "array" in node}
        else:
            tree |= {nodes[position][0]: value(new) for position, new in patch["values"]}
        for part in patch["parts"] if patch else []:
            data = (
                folder / f"patches/{stem}-p{part['process']}-{part['number']}.patch"
            ).read_bytes()
            assert (len(data), xxhash.xxh3_128_hexdigest(data)) == (part["size"], part["hash"])
            for array, tile, gaps, differences, check in tiles_in(data):
                assert part["first"] <= [array, tile] <= part["last"]
                new = tree[names[array]] = patched(tree[names[array]], gaps, differences)
                assert check == xxhash.xxh3_128_digest(new.tobytes())[::-1][:8]
        yield version["number"], dict(tree)


@pytest.mark.parametrize("is_golden", [True, False])
def test_the_spec_and_a_subscriber_read_the_same_versions(path, is_golden):
    if is_golden:
        shutil.copytree(GOLDEN, path)
    else:
        with sk.Publisher(path) as out:
            for number in (10, 11, 12):
                out.publish(number, golden.tree(number))
    found = dict(versions_by_the_spec(path))
    assert_same(found, {number: golden.tree(number) for number in (10, 11, 12)})
    with sk.Subscriber(path) as feed:
        assert_same(feed.update(), (golden.tree(12), 12))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda r: r.update(version=2), sk.UnsupportedError, "Upgrade Shardkeep"),
        (
            lambda r: r["weights"]["patch"]["parts"][0].update(size=1 << 40),
            sk.CorruptError,
            "more than",
        ),
        (lambda r: r["weights"]["patch"].update(values=[[1, 5]]), sk.CorruptError, "does not fit"),
    ],
)
def test_a_record_past_the_limits_is_refused(path, change, error, message):
    shutil.copytree(GOLDEN, path)
    file = max(path.glob("*.record"))
    record = json.loads(file.read_bytes().split(b"\n", 1)[1])
    change(record)
    body = json.dumps(record).encode()
    file.write_bytes(f"shardkeep {xxhash.xxh3_128_hexdigest(body)}\n".encode() + body)
    with sk.Subscriber(path) as feed, pytest.raises(error, match=message):
        feed.update(at_least=12)
