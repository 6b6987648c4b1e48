"""Files that safetensors and Flax wrote, and paths that are nearly checkpoints."""

import json
import os
import pickle
import struct

import flax.serialization
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import shardkeep as sk
from shardkeep import _engine
from shardkeep._load import opening
from tests.support import scripts
from tests.support.oracle import abstract, assert_bits, assert_same, noise, sharded, weights

pytestmark = pytest.mark.engine


INDEX = "model.safetensors.index.json"


def by_name(tree):
    return dict(sorted(tree.items()))


def test_safetensors_of_every_dtype(tmp_path):
    dtypes = ["bool", "uint8", "int16", "uint32", "int64", "float16", "float64", "complex64"]
    dtypes += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    tree = {f"layer.{np.dtype(dtype)}": noise((3, 5), dtype) for dtype in dtypes}
    tree |= {"scalar": noise(()), "empty": noise((0, 4)), "large/w": weights((1000, 1024))}
    file = tmp_path / "no suffix"
    save_file(tree, file, metadata={"format": "pt"})
    assert_same(by_name(sk.load(file)), by_name(tree))
    described = sk.describe(file)
    assert (described.format, described.metadata) == ("safetensors", {"format": "pt"})
    for spec in ["x"], [None, "x"]:
        like = {"large": {"w": abstract(tree["large/w"], sharded(spec))}}
        assert_bits(sk.load(file, like, extra="ignore")["large"]["w"], tree["large/w"])


@pytest.fixture
def model(tmp_path):
    """As in the Hugging Face cache."""
    folder, tree = (
        tmp_path / "snapshots" / "abc",
        {name: weights((4, 4), seed=ord(name)) for name in "abc"},
    )
    folder.mkdir(parents=True)
    files = {name: f"model-0000{1 + (name == 'c')}-of-00002.safetensors" for name in tree}
    for file in set(files.values()):
        save_file({name: tree[name] for name in tree if files[name] == file}, tmp_path / file[6:11])
        (folder / file).symlink_to(f"../../{file[6:11]}")
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}), "utf-8-sig")
    (folder / "config.json").write_text("{}")
    return folder, tree, files


def test_a_hugging_face_folder(model):
    folder, tree, files = model
    assert_same(sk.load(folder), tree)
    assert_same(sk.load(folder / INDEX), tree)
    assert_same(sk.load(folder / files["c"]), {"c": tree["c"]})
    (folder / files["c"]).resolve().unlink()
    with pytest.raises(sk.CorruptError, match=f"{files['c']} is missing"):
        sk.load(folder)
    with pytest.raises(sk.CorruptError, match="link to something that is not there"):
        sk.load(folder / files["c"])
    (folder / INDEX).unlink()
    (folder / files["c"]).unlink()
    with pytest.raises(sk.NotFoundError, match="parts of a model"):
        sk.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": "../../00001"}, "outside"),
        ({"d": "model-00001-of-00002.safetensors"}, "lacks d"),
    ],
)
def test_an_index_that_is_wrong(model, change, message):
    folder, _, files = model
    listed = {name: file for name, file in (files | change).items() if file}
    (folder / INDEX).write_text(json.dumps({"weight_map": listed}))
    with pytest.raises(sk.CorruptError, match=message):
        sk.load(folder)


@pytest.mark.parametrize(
    "entry",
    [
        {"shape": [2**40, 2**40], "data_offsets": [0, 4]},
        {"shape": [1], "data_offsets": [4, 0]},
        {"shape": [1], "data_offsets": [2**64 - 5, 2**64 - 1]},
        {"shape": [2**38], "data_offsets": [0, 2**40]},
    ],
)
def test_a_header_that_lies_allocates_nothing(tmp_path, entry):
    header = json.dumps({"w": {"dtype": "F32"} | entry}).encode()
    (tmp_path / "m.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    with pytest.raises(sk.CorruptError, match=r"m\.safetensors"):
        sk.load(tmp_path)


@pytest.mark.parametrize("is_stale", [False, True])
def test_the_whole_model_wins_over_an_index_beside_it(tmp_path, is_stale):
    part = "model-00001-of-00001.safetensors"
    save_file({"w": np.ones(2)}, tmp_path / "model.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"w": part}}))
    if not is_stale:
        save_file({"w": np.zeros(2)}, tmp_path / part)
        assert_same(sk.load(tmp_path / INDEX), {"w": np.zeros(2)})
    assert_same(sk.load(tmp_path), {"w": np.ones(2)})


@pytest.mark.parametrize("chunk_bytes", [2**30, 52])
def test_flax_files(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", chunk_bytes)
    tree = {
        "params": {"w": weights((7, 5, 6)), "half": weights((9, 9), ml_dtypes.bfloat16)},
        "layers": (np.arange(3), np.float32(2.5)),
        "values": [-(2**40), 2**64 - 1, -3, 200, 0.1, 1 + 2j, "é" * 40, b"\xff", None, True],
        "empty": {},
    }
    content = flax.serialization.to_bytes(tree)
    (tmp_path / "flax_model.msgpack").write_bytes(content)
    assert sk.describe(tmp_path).format == "flax"
    assert_same(sk.load(tmp_path), flax.serialization.msgpack_restore(content))
    assert_same(sk.load(tmp_path, tree), tree)


@pytest.mark.parametrize("name", ["m.safetensors", "m.msgpack"])
def test_a_file_cut_anywhere_is_corrupt(tmp_path, name):
    file, tree = tmp_path / name, {"a": np.arange(3), "b": np.ones(2)}
    save_file(tree, file)
    content = flax.serialization.to_bytes(tree) if name == "m.msgpack" else file.read_bytes()
    for length in range(len(content)):
        file.write_bytes(content[:length])
        with pytest.raises(sk.CorruptError, match=name):
            sk.load(file)


def test_a_file_that_is_replaced_during_a_load_is_read_again(tmp_path):
    file, attempts = tmp_path / "m.safetensors", []
    save_file({"w": np.zeros(4, np.uint8)}, file)

    def read(source):
        if not attempts:
            save_file({"w": np.ones(4, np.uint8)}, file, metadata={"moves": "the data"})
            os.utime(file, (1, 1))
        attempts.append(np.empty(4, np.uint8))
        source.read(
            [(0, [0], "uint8", attempts[-1], "checked")], None, _engine.Reads(_engine.Monitor())
        )

    opening.read(str(file), read)
    assert [len(attempts), *attempts[-1]] == [2, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("files", "path", "error", "message"),
    [
        (
            {"m.safetensors": b"version https://git-lfs.github.com/spec/v1\n"},
            "",
            sk.CorruptError,
            "git lfs pull",
        ),
        ({"m.bin": pickle.dumps({})}, "m.bin", sk.UnsupportedError, "is a pickle"),
        ({"notes.txt": b"hello"}, "notes.txt", sk.NotFoundError, "not a checkpoint"),
        ({"notes.txt": b"hello"}, "", sk.NotFoundError, "not a checkpoint"),
        (
            {"checkpoint_9": b"\x80", "checkpoint_10": b"\x80"},
            "",
            sk.NotFoundError,
            "checkpoint_10",
        ),
        ({"a.safetensors": b"", "b.safetensors": b""}, "", sk.NotFoundError, r"a\.safetensors"),
        ({"snapshots/f0/model.safetensors": b""}, "", sk.NotFoundError, "snapshots/f0"),
        ({"_METADATA": b"{}"}, "_METADATA", sk.NotFoundError, "Pass its folder"),
        (
            {"_CHECKPOINT_METADATA": b'{"init_timestamp_nsecs": 1}'},
            "",
            sk.NotFoundError,
            "not finished",
        ),
    ],
)
def test_a_path_that_is_nearly_right_is_explained(tmp_path, files, path, error, message):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(error, match=message):
        sk.load(tmp_path / path)


@pytest.mark.processes
def test_no_other_library_is_needed(model):
    code = """
        sys.modules.update(dict.fromkeys(["jax", "orbax", "tensorstore", "safetensors", "flax"]))
        from tests.support import old_orbax
        print(list(sk.load(sys.argv[1])), sk.load(old_orbax.GOLDEN / "0.6.4/run/7/default")["step"])
    """
    assert scripts.run(code, model[0])[0] == "['a', 'b', 'c'] 7\n"
