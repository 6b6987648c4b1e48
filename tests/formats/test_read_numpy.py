"""NumPy's `.npy` and `.npz` files, and Equinox's, against the libraries that write them."""

import io
import json
import shutil
import zipfile

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardkeep as sk
from tests.support.oracle import abstract, assert_bits, assert_same, noise, sharded, weights

pytestmark = pytest.mark.engine


ARRAYS = {
    "encoder/kernel": weights((640, 520)),
    "fortran": np.asfortranarray(noise((16, 5, 3), np.int16)),
    "big-endian": np.arange(24, dtype=">f8").reshape(8, 3),
    "größe//w": noise((8,), np.complex64),
    "mask": np.array([True, False]),
    "scalar": np.array(7, np.int32),
    "empty": np.zeros((0, 3), np.float32),
    "bfloat16": noise((8, 4), jnp.bfloat16),
}


def native(array):
    return array.astype(array.dtype.newbyteorder("=")) if array.dtype.byteorder == ">" else array


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_an_npy_file_is_its_array(tmp_path, version):
    for array in ARRAYS.values():
        with open(tmp_path / "w.npy", "wb") as file:
            np.lib.format.write_array(file, array, version)
        assert_bits(sk.load(tmp_path / "w.npy"), native(array))
    assert sk.describe(tmp_path / "w.npy").format == "numpy"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_file_is_a_dict_that_loads_onto_a_mesh_and_converts(tmp_path, save):
    many = {f"n{i}": np.full(3, i) for i in range(70)}
    save(file := tmp_path / "params.npz", **ARRAYS, **many)
    expected = {name: native(array) for name, array in (ARRAYS | many).items()}
    assert_same(sk.load(file), expected)
    sk.verify(file)
    kernel = ARRAYS["encoder/kernel"]
    like = {"encoder": {"kernel": abstract(kernel, sharded([None, "x"]))}}
    assert_bits(sk.load(file, like, extra="ignore")["encoder"]["kernel"], kernel)
    sk.convert(file, tmp_path / "out", memory_limit=1 << 20)
    assert_same(sk.load(tmp_path / "out"), expected)
    assert_same(sk.load(shutil.copy(file, tmp_path / "checkpoint.bin")), expected)


def test_an_npz_file_loads_from_a_bucket(tmp_path, s3):
    np.savez_compressed(tmp_path / "p.npz", **ARRAYS)
    s3.request("PUT", "p.npz", (tmp_path / "p.npz").read_bytes())
    got = sk.load(s3 / "p.npz", storage_options=s3.options)
    assert_same(got, {name: native(array) for name, array in ARRAYS.items()})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_flipped_bit_and_no_cut_of_an_npz_file_gives_other_values(tmp_path, save):
    save(buffer := io.BytesIO(), w=(w := noise((5, 4))))
    file, sound = tmp_path / "p.npz", buffer.getvalue()
    refused = 0
    for at in range(len(sound)):
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :])
        try:
            (got,) = sk.load(file).values()
            assert_bits(got, w)
        except sk.CheckpointError:
            refused += 1
    assert refused > w.nbytes
    for length in range(4, len(sound), 7):
        file.write_bytes(sound[:length])
        with pytest.raises(sk.CorruptError, match=r"p\.npz is truncated"):
            sk.load(file)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_objects_are_refused_and_never_unpickled(tmp_path):
    objects = np.array([Trap()])
    np.save(tmp_path / "o.npy", objects)
    np.savez(tmp_path / "o.npz", config=objects, w=np.ones(2))
    for name in ("o.npy", "o.npz"):
        with pytest.raises(sk.UnsupportedError, match="holds Python objects"):
            sk.load(tmp_path / name)
    assert_same(sk.load(tmp_path / "o.npz", select="w"), {"w": np.ones(2)})


def test_two_members_of_one_name_are_an_error(tmp_path):
    np.savez(file := tmp_path / "p.npz", w=np.ones(2))
    with zipfile.ZipFile(file, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("w.npy", archive.read("w.npy"))
    with pytest.raises(sk.CorruptError, match="two members called w"):
        sk.load(file)


def test_a_cut_npy_file_is_damaged_and_its_folder_says_what_to_pass(tmp_path):
    np.save(file := tmp_path / "w.npy", np.ones(50))
    with pytest.raises(sk.NotFoundError, match=r"Pass that: .*w\.npy"):
        sk.load(tmp_path)
    for length in (500, 60, 7):
        file.write_bytes(file.read_bytes()[:length])
        with pytest.raises(sk.CorruptError, match="truncated"):
            sk.load(file)


class Net(eqx.Module):
    mlp: eqx.nn.MLP
    heads: dict
    rate: float
    steps: int
    name: str

    def __init__(self, seed):
        self.mlp = eqx.nn.MLP(3, 2, 8, 2, key=jax.random.key(seed), dtype=jnp.bfloat16)
        self.heads = {"z": jnp.full(2, seed), "a": jnp.full(2, -seed), "none": None}
        self.rate, self.steps, self.name = seed / 4, seed, f"net {seed}"


def test_an_equinox_file_fits_like_by_position(tmp_path):
    eqx.tree_serialise_leaves(file := tmp_path / "model.eqx", Net(1))
    theirs = eqx.tree_deserialise_leaves(file, Net(2))
    for like in (Net(2), eqx.filter_eval_shape(Net, 2)):
        assert eqx.tree_equal(sk.load(file, like), theirs, typematch=True)
    written = jax.tree.leaves(eqx.filter(Net(1), eqx.is_array_like))
    for got, want in zip(sk.load(file), written, strict=True):
        assert_bits(got, np.asarray(want))
    with pytest.raises(sk.MismatchError, match="has 10 arrays, and `like` has 6"):
        sk.load(file, Net(2).mlp)
    with pytest.raises(sk.MismatchError, match=r"heads/a: stored \(2,\), wanted \(3,\)"):
        sk.load(file, eqx.tree_at(lambda net: net.heads["a"], Net(2), jnp.zeros(3, int)))


def test_a_line_of_hyperparameters_before_the_arrays_is_the_metadata(tmp_path):
    with open(file := tmp_path / "model.eqx", "wb") as stream:
        stream.write(json.dumps({"width": 8}).encode() + b"\n")
        eqx.tree_serialise_leaves(stream, [np.ones(2)])
    assert (sk.describe(file).format, sk.describe(file).metadata) == ("equinox", {"width": 8})
    assert_same(sk.load(file), [np.ones(2)])


def test_no_array_after_the_first_of_a_file_is_dropped(tmp_path):
    with open(file := tmp_path / "both.npy", "wb") as stream:
        np.save(stream, np.ones(2))
        np.save(stream, np.zeros(3))
    assert_same(sk.load(file), [np.ones(2), np.zeros(3)])
