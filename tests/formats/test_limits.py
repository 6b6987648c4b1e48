"""Small files that declare too much are refused, within a cap on memory and on processor time."""

import functools
import io
import json
import os
import resource
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
import xxhash
import zstandard

import shardkeep as sk
from tests.support import scripts, torch_files

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits"),
    pytest.mark.stress,
]

# Makes each call that it is sent in a child of its own, which the kernel ends if it takes too much.
CAGE = """
    import json, resource, warnings
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        call, path, seconds, mib = json.loads(line)
        if (child := os.fork()) == 0:
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
            signal.alarm(300)
            used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_DATA, (used + (mib << 20),) * 2)
            try:
                exec(call)
                print("accepted", end="")
            except BaseException as error:
                print(type(error).__name__, repr(str(error)[:1000]), end="")
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        print(f" and ended with status {status}" if status else "")
"""
LOAD, VERIFY, DESCRIBE = "sk.load(path)", "sk.verify(path)", "sk.describe(path)"


@pytest.fixture(scope="module")
def caged():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(scripts.ENVIRONMENT, "SHARDKEEP_THREADS", "2")
        cage = scripts.start(CAGE, stdin=subprocess.PIPE, stderr=None)

    def call(code, path, seconds=20, mib=256):
        print(json.dumps([code, str(path), seconds, mib]), file=cage.stdin, flush=True)
        return cage.stdout.readline().strip()

    with cage:
        yield call


def assert_refused(outcome, why):
    assert outcome.startswith(("CorruptError", "UnsupportedError")), outcome
    assert why in outcome


def write(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, bytes) else json.dumps(content).encode()
        (path / name).write_bytes(text)
    return path


def forge(path, change):
    """Saves one byte, and changes the root under a valid checksum."""
    sk.save(path, {"w": np.full(1, 255, np.uint8)})
    root = json.loads((path / "root.shardkeep").read_bytes().split(b"\n", 1)[1])
    body = change(root, root["manifest"]) or json.dumps(root).encode()
    line = f"shardkeep {xxhash.xxh3_128_hexdigest(body)}\n".encode()
    return write(path, {"root.shardkeep": line + body})


def with_arrays(count, **fields):
    def change(_, manifest):
        manifest["arrays"] = [manifest["arrays"][0] | {"key": i} | fields for i in range(count)]
        manifest["tree"] = [[None, {"list": count}]] + [[i, {"array": i}] for i in range(count)]

    return change


def with_tree(nodes):
    return lambda _, manifest: manifest.update(tree=nodes())


def with_many_values(root, _):
    return json.dumps(root).encode()[:-1] + b', "more": [' + b"0," * 2**26 + b"0]}"


ROOTS = {
    "tiles": with_arrays(1, shape=[2**60], tile=[1]),
    "axes": with_arrays(1, shape=[1] * 65, tile=[1] * 65),
    "impossible size": with_arrays(1, shape=[2**40] * 2, tile=[1, 1]),
    "impossible tile": with_arrays(1, shape=[2**30], tile=[2**30]),
    "nested": with_tree(lambda: [[0, {"list": 1}]] * 100_000),
    "middle of its tree": with_tree(lambda: [[None, {"list": 2**60}]]),
    "bytes of names": with_tree(
        lambda: (
            [[None, {"dict": 1}], ["k" * 2**20, {"list": 10_000}]]
            + [[i, {"value": 0}] for i in range(10_000)]
        )
    ),
    "values": with_many_values,
}


@pytest.mark.processes
@pytest.mark.parametrize("why", ROOTS)
def test_a_root_past_a_limit_is_refused_on_opening(caged, path, why):
    assert_refused(caged(DESCRIBE, forge(path, ROOTS[why])), why)


@pytest.mark.processes
def test_tiles_that_no_index_lists_are_not_all_looked_for(caged, path):
    def change(root, manifest):
        with_arrays(1000, shape=[2**26], tile=[1])(root, manifest)
        root["indexes"][0]["size"] = 2**60

    assert_refused(caged(VERIFY, forge(path, change)), ".index is truncated")
    shutil.rmtree(path)
    forge(path, with_arrays(1000, shape=[2**26], tile=[1]))
    for call in (VERIFY, "sk.load(path, select='0')"):
        assert_refused(caged(call, path), "lacks a tile")


@pytest.mark.processes
@pytest.mark.parametrize("to", ["shardkeep", "orbax", "safetensors"])
def test_a_conversion_makes_no_plan_for_tiles_that_no_index_lists(caged, path, to):
    forge(path, with_arrays(100, shape=[2**45], tile=[2**20]))
    assert_refused(caged(f"sk.convert(path, path + '2', to='{to}')", path), "more tiles than")


def test_a_conversion_of_many_tiles_that_are_there_goes_ahead(path, tmp_path):
    sk.save(path, [np.full(1, i) for i in range(5000)])
    sk.convert(path, tmp_path / "copy")
    assert np.concatenate(sk.load(tmp_path / "copy")).tolist() == list(range(5000))


@pytest.mark.processes
def test_an_empty_array_with_an_endless_axis_costs_nothing(caged, path):
    header = {"a": {"dtype": "U8", "shape": [0, 2**60], "data_offsets": [0, 0]}}
    write(path, safetensors(json.dumps(header).encode()))
    assert caged("sk.convert(path, path + '2'), sk.load(path + '2')", path) == "accepted"


def test_text_that_is_not_utf8_is_damage(path):
    with pytest.raises(sk.CorruptError, match="not UTF-8"):
        sk.load(forge(path, with_arrays(1, role="text")))


@pytest.mark.processes
def test_arrays_cannot_share_the_records_of_an_index(caged, path):
    assert_refused(caged(LOAD, forge(path, with_arrays(2, key=0))), "one key")


@pytest.mark.processes
def test_a_root_of_100_000_terabyte_arrays_on_4096_processes_opens(caged, path):
    def change(root, manifest):
        with_arrays(100_000, shape=[2**20, 2**22], tile=[256, 4096])(root, manifest)
        manifest["layouts"] = [{"grid": [4096], "holders": list(range(4096))}]
        root["indexes"] *= 4096

    call = "assert len(sk._engine.Source(path).arrays()) == 100_000"
    assert caged(call, forge(path, change)) == "accepted"


def zarray(shape, chunks, name="."):
    fields = {"zarr_format": 2, "dtype": "|u1", "compressor": None, "order": "C", "fill_value": 1}
    return {f"{name}/.zarray": fields | {"shape": shape, "chunks": chunks, "filters": None}}


def zarrays(count, shape, chunks):
    return {k: v for i in range(count) for k, v in zarray(shape, chunks, f"a{i}").items()}


def orbax_leaf(*keys):
    path = [{"key": key, "key_type": 2 - isinstance(key, int)} for key in keys]
    return {"key_metadata": path, "value_metadata": {"value_type": "None"}}


def safetensors(header):
    return {"model.safetensors": struct.pack("<Q", len(header)) + header}


def zarr3_of_many_axes():
    order = {"name": "transpose", "configuration": {"order": list(range(500_000))}}
    fields = {"zarr_format": 3, "shape": [1] * 500_000, "data_type": "uint8", "fill_value": 0}
    names = {"chunk_grid": "regular", "chunk_key_encoding": "default", "codecs": [order, "bytes"]}
    return {"zarr.json": fields | names}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def envelope(magic, body):
    frame = zstandard.compress(body)
    data = struct.pack(">I", magic) + struct.pack("<Q", len(frame) + 18) + b"\0\1" + frame
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return data + struct.pack("<I", crc ^ 0xFFFFFFFF)


def database(padding, children):
    """Its root leads `children` times to one empty leaf, which decodes to `padding` bytes."""
    table = b"\1\1\0d"
    leaf = envelope(0x0CDB20DE, bytes(padding))
    keys = bytes(children - 1) + b"\1" * children + bytes(children) + bytes(range(children))
    places = bytes(2 * children) + varint(len(leaf)) * children
    root = envelope(0x0CDB20DE, b"\1" + table + varint(children) + keys + places)
    version = b"\1\1\1\0" + varint(len(leaf)) + varint(len(root)) + bytes(11)
    return {"d": leaf + root, "manifest.ocdbt": envelope(0x0CDB3A2A, bytes(21) + table + version)}


FILES = {
    "zarr chunks": (lambda: zarray([2**40], [1]), "chunks"),
    "zarr chunks in all": (lambda: zarrays(100, [2**24], [1]), "Select fewer leaves"),
    "zarr bytes": (lambda: zarray([2**60], [2**60]), "bytes"),
    "zarr axes": (zarr3_of_many_axes, "axes"),
    "zarr fill value": (
        lambda: {".zarray": zarray([1], [1])["./.zarray"] | {"fill_value": 300}},
        "fill value",
    ),
    "json values": (lambda: safetensors(b'{"a": [' + b"0," * 2**24 + b"0]}"), "values"),
    "json depth": (lambda: safetensors(b'{"a": ' + b"[" * 10**6), "recursion"),
    "orbax gaps": (lambda: {"_METADATA": {"tree_metadata": {"": orbax_leaf(2**22)}}}, "leaves out"),
    "orbax depth": (
        lambda: {"_METADATA": {"tree_metadata": {"": orbax_leaf(*"a" * 10_000)}}},
        "nested",
    ),
    "msgpack nodes": (lambda: {"a.msgpack": b"\xdd\x01\0\0\0" + b"\xc0" * 2**24}, "nodes"),
    "msgpack depth": (lambda: {"a.msgpack": b"\x91" * 10**6}, "nested"),
    "msgpack length": (lambda: {"a.msgpack": b"\x91\xc6\xff\xff\xff\xff"}, "truncated"),
    "msgpack names": (
        lambda: {
            "a.msgpack": b"\x81\xdb\0\x10\0\0" + b"k" * 2**20 + b"\xdc\xff\xff" + bytes(65535)
        },
        "bytes of names",
    ),
    "ocdbt nodes": (lambda: database(2**25, 127), "bytes of nodes"),
}


@pytest.mark.processes
@pytest.mark.parametrize("case", FILES)
def test_another_format_past_a_limit_is_refused(caged, path, case):
    files, why = FILES[case]
    assert_refused(caged(VERIFY, write(path, files())), why)


def doubled(opcodes, times):
    """A pickle of pairs of pairs, whose two items are one object."""
    return opcodes + b"2\x86" * times


PICKLES = {
    "depth": (lambda: b"N" + b"\x85" * 10**5, "nested more than 200"),
    "opcodes": (lambda: b"(" * 2**24, "16777216 opcodes"),
    "nodes": (lambda: doubled(b"N", 60), "4194304 nodes"),
    "strings": (lambda: doubled(torch_files.value("x" * 2**20), 20), "536870912 bytes"),
    "key nodes": (lambda: b"}N" + b"22\x87" * 15 + b"Ns", "nodes"),
    "key depth": (lambda: b"}N" + b"\x85" * 10**5 + b"Ns", "16 nested tuples"),
    "axes": (lambda: torch_files.tensor((1,) * 65, (1,) * 65), "64 axes"),
    "expanded": (lambda: torch_files.tensor((2**60,), (0,)), "4194304 slabs"),
}


@pytest.mark.processes
@pytest.mark.parametrize("case", PICKLES)
def test_a_pickle_past_a_limit_is_refused(caged, tmp_path, case):
    opcodes, why = PICKLES[case]
    file = torch_files.write(tmp_path / "w.pt", opcodes(), [bytes(4)])
    assert_refused(caged(VERIFY, file, mib=768), why)


@pytest.mark.processes
def test_a_pickle_is_not_read_past_the_limit(caged, tmp_path):
    file = torch_files.write_old(tmp_path / "w.pt", b"B" + struct.pack("<I", 2**30), [])
    os.truncate(file, 2**31)
    assert_refused(caged(DESCRIBE, file), "268435456 bytes")


@pytest.mark.processes
def test_an_ocdbt_node_is_decompressed_only_up_to_the_limit(caged, path):
    assert_refused(caged(VERIFY, write(path, database(2**30, 1)), mib=768), "is over")


@pytest.mark.processes
def test_millions_of_missing_chunks_end_the_search(caged, path):
    outcome = caged(VERIFY, write(path, zarrays(4, [2**24], [1])), seconds=100, mib=1024)
    assert_refused(outcome, "chunks that are not there")


@pytest.mark.processes
def test_links_that_lead_in_a_circle_are_refused(caged, path):
    write(path, zarrays(1, [1], [1]))
    for name in "bc":
        os.symlink(".", path / name)
    assert_refused(caged(DESCRIBE, path), "nested too deep")


@pytest.mark.processes
def test_a_metadata_file_is_not_read_past_the_limit(caged, tmp_path):
    for name, why in [("root.shardkeep", "larger than any root"), ("_METADATA", "of metadata")]:
        os.truncate(write(tmp_path / name, {name: b"{"}) / name, 2**31)
        assert_refused(caged(DESCRIBE, tmp_path / name), why)


@pytest.mark.processes
def test_a_terabyte_of_fill_values_opens_and_a_part_of_it_loads(caged, path):
    write(path, zarray([2**20, 2**20], [2**12, 2**12]))
    part = "assert (sk.load(path, np.zeros((9, 9), 'u1'), resize=True) == 1).all()"
    for call in (DESCRIBE, VERIFY, part):
        assert caged(call, path) == "accepted"


@pytest.mark.processes
def test_a_load_that_the_machine_cannot_hold_raises_before_it_touches_memory(caged, tmp_path):
    # The system would promise each of these alone.
    size = os.sysconf("SC_PHYS_PAGES") * resource.getpagesize() // 4
    folders = [
        write(tmp_path / "zarr", zarrays(400, [size], [size])),
        forge(tmp_path / "native", with_arrays(400, shape=[size], tile=[2**20])),
    ]
    for folder in folders:
        assert caged(LOAD, folder).startswith("MemoryError 'the arrays take")
    assert caged(LOAD, write(tmp_path / "capped", zarray([2**27], [2**27])), mib=64).startswith(
        "MemoryError 'cannot allocate"
    )


HUGE_TREES = {
    "wide": "tree = {'x': [0] * 5_000_000}",
    "many lists": "tree = {'x': [[0, 0] for _ in range(1_500_000)]}",
    "shared": "tree = 0\nfor _ in range(9): tree = {'x': [tree] * 10}",
}


@pytest.mark.processes
@pytest.mark.parametrize("tree", HUGE_TREES)
@pytest.mark.parametrize("call", ["sk.save(path + '/new', tree)", "sk.load(path, tree)"])
def test_a_tree_of_too_many_nodes_is_refused_before_it_is_taken_apart(path, caged, tree, call):
    sk.save(path, {"x": 1})
    outcome = caged(f"{HUGE_TREES[tree]}\n{call}", path, mib=512)
    assert_refused(outcome, "more than 4194304 nodes")


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def one_tensor(shape):
    return safetensors(
        json.dumps({"a": {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}}).encode()
    )


NAMED_LIMITS = {
    "100000000 bytes": {"a.safetensors": struct.pack("<Q", 200_000_000) + b"{"},
    "64 axes": one_tensor([0] * 65),
    "than 64 axes": {"a.msgpack": b"\xc7\x45\1\x93\xdc\0\x41" + bytes(65)},
    "1048576 bytes": {"a.eqx": json.dumps({"a": "x" * 2**21}).encode() + b"\n" + npy([1])},
    "127 deep": safetensors(b'{"a": ' + b"[" * 127),
    "32 nested folders": zarray([1], [1], "/".join("a" * 40)),
}


@pytest.mark.parametrize("limit", NAMED_LIMITS)
def test_a_refusal_names_the_limit(path, limit):
    write(path, NAMED_LIMITS[limit])
    with pytest.raises((sk.CorruptError, sk.UnsupportedError), match=limit):
        sk.load(path / "a.eqx" if (path / "a.eqx").exists() else path)


def test_a_key_of_too_many_nested_tuples_is_refused_by_its_limit(path):
    key = functools.reduce(lambda inner, _: (inner,), range(17), 0)
    with pytest.raises(sk.UnsupportedError, match="16 nested tuples"):
        sk.save(path, {key: 1})


ENDLESS = "{'w': np.broadcast_to(np.float32(1), (1 << 45,))}"


@pytest.mark.processes
@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (f"sk.save(path, {ENDLESS})", "67108864 tiles"),
        (f"sk.convert({ENDLESS}, path)", "67108864 tiles"),
        (f"sk.convert({ENDLESS}, path, to='orbax')", "70368744177664 bytes"),
    ],
    ids=["save", "convert", "orbax"],
)
def test_an_array_past_a_limit_is_not_planned(caged, path, call, limit):
    assert_refused(caged("import numpy as np; " + call, path), limit)


def unstacked(target):
    return f"sk.open(path, mapping=sk.WeightMap([sk.MapRule('w', {target!r})], 'drop'))"


@pytest.mark.processes
@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (unstacked("w" * 4000 + "{i}"), "536870912 bytes of names"),
        (unstacked("{i}" + "/abcdefghijklmnopqrs" * 150), "536870912 bytes of names"),
        ("sk.load(path, rename={'(?:)' * n: 'x' * 99 for n in range(1, 9)})", "65536 bytes"),
        ("sk.load(path, rename={'/0$': '/65000'})", "4194304 nodes"),
    ],
    ids=["long names", "deep names", "growing names", "long lists"],
)
def test_a_view_past_a_limit_is_refused_before_it_is_built(caged, path, call, limit):
    sk.save(path, {"w": np.zeros(10**6, np.int8)} | {f"list{i}": [0] for i in range(1000)})
    outcome = caged(call, path)
    assert outcome.startswith("MismatchError") and limit in outcome, outcome
