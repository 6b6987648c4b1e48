"""An intact file of a format that Shardkeep does not read is named, and never called corrupt."""

import gzip
import io
import pickle
import zipfile

import flax.serialization
import numpy as np
import pytest

import shardkeep as sk
from tests.support.oracle import assert_same

pytestmark = pytest.mark.engine


W = np.arange(6.0)


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))


HDF5 = b"\x89HDF\r\n\x1a\n" + bytes(100)
FILES = {
    "model.weights.h5": (HDF5, "HDF5"),
    "model.keras": (written(zipped), "Keras"),
    "state": (pickle.dumps(W), "pickle"),
    "text.pkl": (pickle.dumps(W, protocol=0), "pickle"),
    "model.gguf": (b"GGUF\x03" + bytes(100), "GGUF"),
    "model.onnx": (b"\x08\x08\x12\x07pytorch", "ONNX"),
    "model.ckpt.data-00000-of-00001": (W.tobytes(), "TensorFlow"),
    # Under the names of formats that are read.
    "model.safetensors": (HDF5, "HDF5"),
    "model.msgpack": (pickle.dumps(W), "pickle"),
    "checkpoint": (HDF5, "HDF5"),
}


@pytest.mark.parametrize("name", FILES)
def test_the_format_is_named_for_the_file_and_for_its_folder(tmp_path, name):
    content, format_name = FILES[name]
    (tmp_path / name).write_bytes(content)
    (tmp_path / "config.json").write_text("{}")
    for path in tmp_path / name, tmp_path:
        for call in sk.load, sk.describe, sk.verify:
            with pytest.raises(sk.UnsupportedError, match=f"/{name} is an? [^/]*{format_name}"):
                call(path)


def test_an_archive_is_named_but_says_nothing_of_its_folder(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(b"loss"))
    with pytest.raises(sk.UnsupportedError, match="gzip"):
        sk.load(tmp_path / "log.gz")
    with pytest.raises(sk.NotFoundError):
        sk.load(tmp_path)


def test_a_pickle_that_is_named_like_a_chunk_is_no_damaged_zarr_array(tmp_path):
    (tmp_path / "0").write_bytes(pickle.dumps(W))
    with pytest.raises((sk.NotFoundError, sk.UnsupportedError)):
        sk.load(tmp_path)


def test_a_file_that_only_starts_like_msgpack_is_no_checkpoint(tmp_path):
    (tmp_path / "loss.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(100))
    with pytest.raises(sk.NotFoundError, match="not a checkpoint"):
        sk.load(tmp_path / "loss.png")


def test_a_flax_file_is_read_and_can_be_damaged_whatever_its_name(tmp_path):
    file, content = tmp_path / "state.pkl", flax.serialization.to_bytes({"w": W})
    file.write_bytes(content)
    assert_same(sk.load(file), {"w": W})
    file.write_bytes(content[:-1])
    with pytest.raises(sk.CorruptError, match="truncated"):
        sk.load(file)


@pytest.mark.parametrize("name", ["w.npy", "w.npz", "w.eqx", "w.pkl", "w"])
def test_no_start_of_another_file_passes_for_msgpack(tmp_path, name):
    writers = {
        "w.npz": lambda file: np.savez(file, w=W),
        "w.pkl": lambda file: pickle.dump(W, file),
    }
    content = written(writers.get(name, lambda file: np.save(file, W)))
    error = sk.CorruptError if name in ("w.npy", "w.npz", "w.eqx") else sk.CheckpointError
    for length in range(12):
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(error):
            sk.load(tmp_path / name)
