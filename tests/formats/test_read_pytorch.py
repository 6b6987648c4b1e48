"""PyTorch's files. `tests/pytorch/programs/write_samples.py` wrote those in `data/pytorch`."""

import pickle
import shutil
import zipfile

import flax.serialization
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view

import shardkeep as sk
from tests.support import torch_files as pt
from tests.support.oracle import abstract, assert_bits, assert_same, flip, noise, sharded
from tests.support.paths import DATA

pytestmark = pytest.mark.engine

SAMPLES = DATA / "pytorch"
both_layouts = pytest.mark.parametrize("suffix", [".pt", ".old.pt"])


def count(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@both_layouts
def test_every_dtype_keeps_its_bits(suffix):
    file = SAMPLES / f"dtypes{suffix}"
    leaves = sk.describe(file).leaves
    assert (sk.describe(file).format, len(leaves)) == ("pytorch", 22)
    for leaf in leaves:
        if hasattr(ml_dtypes, leaf.name) or hasattr(np, leaf.name):
            dtype = np.dtype(getattr(ml_dtypes, leaf.name, leaf.name))
            raw = np.arange(6 * dtype.itemsize, dtype=np.uint8) % (
                2 if leaf.name == "bool" else 255
            )
            assert_bits(sk.load(file, at=leaf.name), raw.view(dtype).reshape(2, 3))


@both_layouts
def test_views_of_a_storage(suffix):
    base = count(8, 6)
    waves = (count(2, 3) + 1j * (count(2, 3) + 1)).astype(np.complex64)
    want = {
        "base": base,
        "tied": base,
        "transposed": base.T,
        "rows": base[2:5],
        "sliced": base[1::2, 1:5:3],
        "element": base[3, 4, ...],
        "empty": base[8:],
        "overlapping": sliding_window_view(base.ravel(), 5)[::2],
        "expanded": np.broadcast_to(base[:, 2:3], (2, 8, 4)),
        "channels_last": count(2, 3, 4, 5),
        "conjugate": waves.conj(),
        "negative": -waves.imag,
        "parameter": count(4),
        "noted": count(3),
    }
    assert_same(sk.load(SAMPLES / f"views{suffix}"), want)


@pytest.mark.parametrize("suffix", [".pt", ".old.pt", ".3.pt", ".4.pt", ".5.pt"])
def test_a_training_checkpoint_in_each_protocol(tmp_path, suffix):
    file = shutil.copy(SAMPLES / f"training{suffix}", tmp_path / "best.pth.tar")
    got = sk.load(file)
    assert_same(got["state_dict"], {"weight": count(2, 3), "bias": count(2)})
    momenta = [np.ones(shape, np.float32) for shape in [(2, 3), 2]]
    optimizer = got["optimizer_states"][0]
    assert_same(optimizer["state"], {i: {"momentum_buffer": m} for i, m in enumerate(momenta)})
    assert optimizer["param_groups"][0]["params"] == [0, 1]
    assert got["lr_schedulers"][0]["milestones"] == {30: 1, 80: 1}
    assert_same(got["hyper_parameters"], {"width": 2, "name": "é"})
    values = {
        "plain": [None, True, -1, 255, 65535, -(2**31), 2**40, -(2**70), 0.1, 1 - 2j],
        "bytes": (b"", b"\0\xff"),
        "size": (2, 3),
        "counts": {(1, "a"): 2},
        "best": np.float64(0.25),
        "seen": np.int32(7),
        "mean": count(2, 3),
        "columns": count(2, 3).astype(np.int16),
    }
    assert_same(got["values"], values)
    sk.convert(file, tmp_path / "converted")
    assert_same(sk.load(tmp_path / "converted"), got)


UNREADABLE = {
    "args": r"argparse\.Namespace",
    "module": r"whole module, torch\.nn\.modules\.linear\.Linear, .*state_dict",
    "sparse": "sparse tensor",
    "quantised": "quantised tensor",
    "meta": "meta tensor",
    "packed": "dtype float4_e2m1fn_x2",
    "subclass": "subclass Tagged",
    "negated": "flag that changes its values",
    "dtype": r"torch\.float16",
    "set": "set",
    "keyed": "object as a key",
    "texts": "NumPy array of text",
    "surrogate": "not Unicode",
    "loop/1": "holds itself",
}


@both_layouts
def test_other_objects_are_listed_refused_by_name_and_passed_over(suffix):
    file = SAMPLES / f"objects{suffix}"
    listed = [leaf.name for leaf in sk.describe(file).leaves if leaf.dtype == np.void]
    assert listed == list(UNREADABLE)
    for name, why in UNREADABLE.items():
        with pytest.raises(sk.UnsupportedError, match=f"{name} (is|has) .*{why}"):
            sk.load(file, select=name)
    with pytest.raises(sk.UnsupportedError, match=r"(?s)args is .*Pass select="):
        sk.load(file)
    want = {"model": {"w": count(2, 3)}}
    assert_same(sk.load(file, at="model"), want["model"])
    assert_same(sk.load(file, select="model/*"), want)
    assert_same(sk.load(file, want, extra="ignore"), want)


def test_nothing_is_imported_or_run(tmp_path):
    made = tmp_path / "made"
    opcodes = pt.mapping(a=pt.call("os", "mkdir", pt.value(str(made))), b=pt.name("\x1b[2J", "x"))
    file = pt.write(tmp_path / "w.pt", opcodes)
    with pytest.raises(sk.UnsupportedError, match=r"a is the Python object os\.mkdir"):
        sk.load(file)
    with pytest.raises(sk.UnsupportedError, match=r"b is the Python object \\u\{1b\}"):
        sk.load(file, at="b")
    assert not made.exists()


def test_what_python_2_and_early_releases_wrote(tmp_path):
    storage = pt.group(b"U\7storage", pt.name("torch.cuda", "FloatStorage"), b"U\0010U\6cuda:0K\6N")
    whole = pt.call(
        "torch._utils", "_rebuild_tensor", storage + b"QK\0", *map(pt.value, [(6,), (1,)])
    )
    pairs = [
        b"U\1w" + pt.call("torch.nn.parameter", "Parameter", whole),
        b"U\1v" + pt.tensor((2,), (1,), 1, count=6, view=("7", 2, 4)),
        b"U\1nI5000000000\n",
    ]
    items = b"](" + b"".join(b"](" + pair + b"e" for pair in pairs) + b"e"
    file = pt.write_old(tmp_path / "w", pt.call("collections", "OrderedDict", items), [count(6)])
    assert_same(sk.load(file), {"w": count(6), "v": count(6)[3:5], "n": 5_000_000_000})


def test_a_big_endian_file(tmp_path):
    want = noise((3, 2), np.complex64)
    opcodes = pt.tensor((3, 2), (2, 1), dtype="complex64", flags={"conj": True})
    file = pt.write(tmp_path / "w.pt", opcodes, [want.byteswap().tobytes()], "big")
    assert_bits(sk.load(file), want.conj())


LARGE_VIEWS = {
    "whole": lambda base: base,
    "transposed": lambda base: base.T,
    "channels last": lambda base: base.reshape(8, 103, 97, 8).transpose(0, 3, 1, 2),
    "columns": lambda base: base[8:, 3:403],
    "far apart": lambda base: base.ravel()[5::300_000],
    "overlapping": lambda base: sliding_window_view(base.ravel(), 1000)[:400_000:500],
    "repeated rows": lambda base: np.broadcast_to(base[3], (400, 776)),
    "repeated columns": lambda base: np.broadcast_to(base[:, 3:4], (824, 400)),
}


@pytest.mark.parametrize("view", LARGE_VIEWS)
def test_a_tensor_of_several_slabs_loads_whole_in_shards_and_by_conversion(tmp_path, view):
    base = noise((824, 776))
    want = LARGE_VIEWS[view](base)
    file = pt.write(tmp_path / "w.pt", pt.mapping(w=pt.view_of(base, want)), [base.tobytes()])
    assert_bits(sk.load(file)["w"], want)
    assert_bits(sk.open(file)["w"][1:3], want[1:3])
    if want.ndim > 1:
        assert_bits(sk.load(file, {"w": abstract(want, sharded(("x", "y"), (2, 4)))})["w"], want)
    sk.convert(file, tmp_path / "w.safetensors")
    assert_bits(safetensors.numpy.load_file(tmp_path / "w.safetensors")["w"], want)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("byte", [10_000, 1_500_000, 2_500_000])
def test_a_flipped_bit_fails_the_tensors_checksum(tmp_path, order, byte):
    want = {"w": np.asarray(noise((824, 776)), order=order), "b": count(3)}
    file = pt.save(tmp_path / "w.pt", want)
    sk.verify(file)
    flip(file, byte)
    like = {"w": abstract(want["w"], sharded((None, "x")))}
    opened = sk.open(file)
    for call in (
        lambda: sk.load(file),
        lambda: sk.load(file, like, extra="ignore"),
        lambda: sk.verify(file),
        lambda: sk.convert(file, tmp_path / "out"),
        lambda: (opened["w"][:400], opened["w"][400:]),
        lambda: opened["w"][:],
    ):
        with pytest.raises(sk.CorruptError, match=r"w fails its checksum in w\.pt"):
            call()
    assert_bits(sk.load(file, at="b"), count(3))


@pytest.mark.parametrize(
    ("name", "which"),
    [("no_checksums.pt", "its arrays"), ("views.old.pt", "13 of"), ("views.pt", "6 of its 14")],
)
def test_verify_says_what_has_no_checksum(name, which):
    with pytest.warns(RuntimeWarning, match=f"no checksums for {which}"):
        sk.verify(SAMPLES / name)


@both_layouts
def test_a_truncated_file_is_damaged(tmp_path, suffix):
    content = (SAMPLES / f"views{suffix}").read_bytes()
    for length in range(20, len(content), 37):
        (tmp_path / "w").write_bytes(content[:length])
        with pytest.raises(sk.CorruptError, match="truncated"):
            sk.describe(tmp_path / "w")


def test_damaged_metadata_is_noticed(tmp_path):
    for name, marker, why in [
        ("views.pt", b"transposed", r"data\.pkl that fails its checksum"),
        ("views.old.pt", (48).to_bytes(8, "little"), "another size than its pickle says"),
    ]:
        file = shutil.copy(SAMPLES / name, tmp_path / name)
        flip(file, file.read_bytes().index(marker))
        with pytest.raises(sk.CorruptError, match=why):
            sk.load(file)


@pytest.mark.parametrize(
    ("opcodes", "why"),
    [
        (pt.tensor((7,), (1,)), "past the end"),
        (pt.tensor((6,), (1,), 1), "past the end"),
        (pt.tensor((2,), (6,)), "past the end"),
        (pt.tensor((1,), (1,), 2**62), "past the end"),
        (pt.tensor((2,), (-1,), 3), "malformed"),
        (pt.tensor((2, 3), (1,)), "malformed"),
        (pt.tensor((2**40, 2**40), (0, 0)), "malformed"),
        (pt.tensor((5,), (2**62,)), "malformed"),
        (pt.tensor((1,), (1,), key="1"), "lacks the storage 1"),
        (b"h\0", "malformed"),
        (b"N(\x85", "malformed"),
        (b"}(Nu", "malformed"),
        (b"}(NNNNu", "one key twice"),
        (b"\x8e" + b"\xff" * 8, "truncated"),
    ],
    ids=lambda argument: argument if isinstance(argument, str) else "",
)
def test_a_malformed_pickle_is_damage(tmp_path, opcodes, why):
    with pytest.raises(sk.CorruptError, match=why):
        sk.load(pt.write(tmp_path / "w.pt", opcodes, [bytes(24)]))


def test_files_that_only_look_like_those_of_torch_save_are_named(tmp_path):
    pt.write(tmp_path / "deflated.pt", b"N", compression=zipfile.ZIP_DEFLATED)
    pt.write(tmp_path / "__0_0.distcp", b"N")
    with zipfile.ZipFile(pt.write(tmp_path / "script.pt", b"N"), "a") as archive:
        archive.writestr("archive/constants.pkl", b"")
    with zipfile.ZipFile(tmp_path / "other.bin", "w") as archive:
        archive.writestr("notes.txt", b"")
    (tmp_path / "plain.pt").write_bytes(pickle.dumps({}))
    (tmp_path / "early.pth").write_bytes(b"././@PaxHeader" + bytes(1000))
    for name, what in {
        "deflated.pt": "compressed",
        "__0_0.distcp": "distributed checkpoint",
        "script.pt": "TorchScript",
        "other.bin": r"without data\.pkl",
        "plain.pt": "is a pickle",
        "early.pth": "tar layout",
    }.items():
        with pytest.raises(sk.UnsupportedError, match=what):
            sk.load(tmp_path / name)


def test_a_model_in_parts(tmp_path):
    folder = shutil.copytree(SAMPLES / "parts", tmp_path / "model")
    index = folder / "pytorch_model.bin.index.json"
    for path in folder, index:
        assert_same(sk.load(path), {"a.weight": count(2, 3), "b.weight": count(2, 3).T})
    second = folder / "pytorch_model-00002-of-00002.bin"
    pt.save(second, {})
    with pytest.raises(sk.CorruptError, match=r"lacks b\.weight"):
        sk.load(folder)
    pt.write(second, b"]")
    with pytest.raises(sk.CorruptError, match="no state dict"):
        sk.load(folder)
    index.unlink()
    with pytest.raises(sk.NotFoundError, match=f"no {index.name}"):
        sk.load(folder)


@pytest.mark.parametrize("name", ["pytorch_model", "adapter_model", "pytorch_model.fp16"])
def test_a_folder_stands_for_its_model_unless_it_has_another_format(tmp_path, name):
    pt.save(tmp_path / "training_args.bin", {"w": count(1)})
    with pytest.raises(sk.NotFoundError, match=r"PyTorch file\. Pass that: .*training_args\.bin"):
        sk.load(tmp_path)
    pt.save(tmp_path / f"{name}.bin", {"w": count(2)})
    assert_same(sk.load(tmp_path), {"w": count(2)})
    (tmp_path / "flax_model.msgpack").write_bytes(flax.serialization.to_bytes({"w": count(3)}))
    assert_same(sk.load(tmp_path), {"w": count(3)})
    safetensors.numpy.save_file({"w": count(4)}, tmp_path / "model.safetensors")
    assert_same(sk.load(tmp_path), {"w": count(4)})


def test_a_run_resumes_beside_a_later_export(tmp_path):
    with sk.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"w": count(2)})
    (tmp_path / "checkpoint-5").mkdir()
    pt.save(tmp_path / "checkpoint-5/pytorch_model.bin", {"w": count(2) + 1})
    with sk.Checkpointer(tmp_path) as ckpt:
        state, _ = ckpt.restore_or({"w": count(2)}, lambda: {"w": count(2) + 2})
    assert_bits(state["w"], count(2))
