"""Folders of models in parts, as transformers and diffusers write and load them."""

import json

import numpy as np
import pytest
from flax.serialization import to_bytes
from safetensors import safe_open
from safetensors.numpy import save_file

import shardkeep as sk
from tests.support.oracle import assert_same

pytestmark = pytest.mark.engine


W = np.arange(6, dtype=np.float32).reshape(2, 3)
INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))


def write(folder, parts, listed, index=INDEX):
    for file, tensors in parts.items():
        if file.endswith(".msgpack"):
            (folder / file).write_bytes(to_bytes(tensors))
        else:
            save_file(tensors, folder / file)
    (folder / index).write_text(json.dumps({"weight_map": listed}))


def write_variant(folder, stem, variant, value):
    first, second = (f"{stem}.{variant}-0000{n}-of-00002.safetensors" for n in (1, 2))
    index = f"{stem}.safetensors.index.{variant}.json"
    write(folder, {first: {"a": value}, second: {"b": -value}}, {"a": first, "b": second}, index)
    return folder / index


def test_a_variant_stands_for_its_folder_only_if_it_is_alone(tmp_path):
    index = write_variant(tmp_path, "model", "fp16", W)
    assert_same(sk.load(tmp_path), {"a": W, "b": -W})
    write_variant(tmp_path, "model", "ema", W + 1)
    with pytest.raises(sk.NotFoundError, match="Pass one"):
        sk.load(tmp_path)
    assert_same(sk.load(index), {"a": W, "b": -W})


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
def test_the_plain_model_wins_over_its_variants(tmp_path, stem):
    write_variant(tmp_path, stem, "fp16", W)
    save_file({"a": W + 1}, tmp_path / f"{stem}.ema.safetensors")
    save_file({"a": W + 2}, tmp_path / f"{stem}.safetensors")
    assert_same(sk.load(tmp_path), {"a": W + 2})


@pytest.mark.parametrize("part", ["model-1-of-2", "model-00002-of-00002", "model-07-of-61.fp16"])
def test_a_part_that_has_arrived_alone_does_not_pass_for_the_model(tmp_path, part):
    save_file({"a": W}, tmp_path / f"{part}.safetensors")
    with pytest.raises(sk.NotFoundError, match="has parts of a model"):
        sk.load(tmp_path)


@pytest.mark.parametrize("name", ["model-00001-of-00001", "best-of-3"])
def test_a_file_that_is_not_one_of_several_needs_no_index(tmp_path, name):
    save_file({"a": W}, tmp_path / f"{name}.safetensors")
    assert_same(sk.load(tmp_path), {"a": W})


def test_tensors_that_the_index_omits_or_misplaces_are_loaded(tmp_path):
    parts = {FIRST: {"a": W, "unlisted": W + 1, "b": W * 0}, SECOND: {"b": -W, "moved": W + 2}}
    write(tmp_path, parts, {"a": FIRST, "b": SECOND, "moved": FIRST})
    assert_same(sk.load(tmp_path), {"a": W, "b": -W, "moved": W + 2, "unlisted": W + 1})


@pytest.mark.parametrize(
    ("twice", "listed", "complaint"),
    [({}, {"head": SECOND}, f"{SECOND} lacks head"), ({"head": W}, {}, "which of them counts")],
    ids=["absent", "twice"],
)
def test_a_tensor_in_doubt_is_damage_and_the_others_can_be_selected(
    tmp_path, twice, listed, complaint
):
    parts = {FIRST: {"a": W} | twice, SECOND: {"b": -W} | twice}
    write(tmp_path, parts, {"a": FIRST, "b": SECOND} | listed)
    assert_same(sk.load(tmp_path, select=["a", "b"]), {"a": W, "b": -W})
    for call in (
        sk.load,
        sk.verify,
        lambda folder: sk.load(folder, {"a": W, "b": W, "head": W}, missing="keep"),
        lambda folder: sk.open(folder)["head"],
        lambda folder: sk.convert(folder, folder / "copy"),
    ):
        with pytest.raises(sk.CorruptError, match=complaint):
            call(tmp_path)


def test_flax_parts_that_differ_from_their_index_load_as_safetensors_do(tmp_path):
    first, second = (f"flax_model-0000{n}-of-00002.msgpack" for n in (1, 2))
    parts = {first: {"h": {"w": W, "unlisted": W + 1}}, second: {"wte": -W}}
    listed = {"h/w": first, "h/absent": first, "wte": second}
    write(tmp_path, parts, listed, "flax_model.msgpack.index.json")
    assert_same(sk.load(tmp_path, select=["h/[wu]*", "wte"]), parts[first] | parts[second])
    with pytest.raises(sk.CorruptError, match="lacks h/absent"):
        sk.load(tmp_path, at="h")


def test_a_mapping_ends_the_sources_claim_to_be_in_flaxs_layout(tmp_path):
    source, out = tmp_path / "flax.safetensors", tmp_path / "out.safetensors"
    save_file({"kernel": W}, source, {"format": "flax", "by": "us"})
    mapping = sk.WeightMap([sk.MapRule("kernel", "weight", "i o -> o i")])
    for options, expected in [
        ({}, {"format": "flax", "by": "us"}),
        ({"mapping": mapping}, {"format": "pt", "by": "us"}),
        ({"mapping": mapping, "metadata": {"format": "flax"}}, {"format": "flax"}),
    ]:
        sk.convert(source, out, overwrite=True, **options)
        with safe_open(out, "np") as file:
            assert file.metadata() == expected
