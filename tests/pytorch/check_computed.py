"""Merges equal PEFT's, and dequantised weights those of compressed-tensors and transformers."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import shardkeep as sk
from tests.pytorch import oracle
from tests.support.oracle import assert_bits


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("computed")
    oracle.run("write_computed.py", folder)
    return folder


@pytest.mark.parametrize(
    "case", ["plain", "patterns", "whole", "tied", "tied_head", "tied_embedding", "gpt2"]
)
def test_a_merge_equals_merge_and_unload(cases, case):
    folder = cases / case
    expected = load_file(folder / "expected.safetensors")
    expected = {name.removeprefix("transformer."): x for name, x in expected.items()}
    merged = sk.load(sk.Merged(folder / "base", folder / "adapter"))
    # A file leaves out a head that is tied.
    merged.setdefault("lm_head.weight", merged.get("model.embed_tokens.weight"))
    if case == "gpt2":
        merged["lm_head.weight"] = merged["wte.weight"]
    assert merged.keys() == expected.keys()
    for name, tensor in expected.items():
        # PyTorch rounds each step to float32, and the updates are about 0.03.
        np.testing.assert_allclose(merged[name], tensor, rtol=0, atol=1e-7, err_msg=name)


def test_an_update_of_a_tied_head_spares_the_embedding_as_training_did(cases):
    folder = cases / "tied_update"
    head = load_file(folder / "expected.safetensors")["lm_head.weight"]
    name = "model.embed_tokens.weight"
    merged = sk.load(sk.Merged(folder / "base", folder / "adapter"))
    np.testing.assert_allclose(merged["lm_head.weight"], head, rtol=0, atol=1e-7)
    assert_bits(merged[name], load_file(folder / "base/model.safetensors")[name])


@pytest.mark.parametrize("case", ["tensor", "channel", "group", "block", "mxfp4"])
def test_a_dequantised_weight_has_the_bits_that_its_library_gives(cases, case):
    expected = load_file(cases / case / "expected.safetensors")
    loaded = sk.load(cases / case / "base", dtype=np.float32)
    assert loaded.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_bits(loaded[name], tensor)
