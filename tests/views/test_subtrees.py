"""`at`: a subtree stands for the whole checkpoint."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import shardkeep as sk
from shardkeep import _engine
from tests.support.oracle import assert_same

PARAMS = {"embed": np.arange(6, dtype=np.int32).reshape(3, 2), "head": np.ones(2, np.float32)}
TREE = {"model": {"params": PARAMS, "params2": 1}, "opt": [{"mu": np.zeros(2)}, 7]}


@pytest.fixture
def saved(path):
    sk.save(path, TREE)
    return path


@pytest.mark.parametrize(
    ("at", "expected"),
    [
        ("model/params", PARAMS),
        ("model/params/", PARAMS),
        ("opt/0", TREE["opt"][0]),
        ("opt/1", 7),
        ("model/params/head", PARAMS["head"]),
        ("", TREE),
    ],
)
def test_any_node_can_be_the_whole(saved, at, expected):
    assert_same(sk.load(saved, at=at), expected)


def test_the_other_options_see_names_within_the_subtree(saved):
    like = {"table": jax.ShapeDtypeStruct((3, 2), np.int32)}
    got = sk.load(saved, like, at="model/params", select="emb*", rename={"^embed$": "table"})
    np.testing.assert_array_equal(got["table"], PARAMS["embed"])


def test_a_wrong_name_is_told_what_is_there(saved):
    with pytest.raises(sk.MismatchError, match=r'at "model/param"\. model has: params, params2'):
        sk.load(saved, at="model/param")
    with pytest.raises(sk.MismatchError, match="The top has: model, opt"):
        sk.load(saved, at="params")
    with pytest.raises(sk.MismatchError, match="at must be the name of a subtree"):
        sk.load(saved, at=("model", "params"))


def test_keys_with_slashes_count_as_nested(path):
    sk.save(path, {"a/b/x": 1, "a/b/y": 2, "a/bc": 3, "d/e": {"f": 4}})
    assert sk.load(path, at="a/b") == {"x": 1, "y": 2}
    assert sk.load(path, at="d/e/f") == 4


def test_the_only_item_of_an_orbax_step_need_not_be_named(path):
    with ocp.CheckpointManager(path) as manager:
        manager.save(3, args=ocp.args.Composite(state=ocp.args.StandardSave({"params": PARAMS})))
    for at in ("params", "state/params"):
        assert_same(sk.load(path / "3", at=at), PARAMS)


def test_a_conversion_writes_the_subtree(saved, tmp_path):
    by_call, by_command = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    sk.convert(saved, by_call, at="model/params")
    words = ["convert", str(saved), str(by_command), "--at", "model/params"]
    assert _engine.command(words) == 0
    for file in (by_call, by_command):
        assert_same(dict(sorted(safetensors.numpy.load_file(file).items())), PARAMS)


def test_a_checkpointer_takes_it_too(path):
    with sk.Checkpointer(path) as ckpt:
        with pytest.raises(sk.MismatchError, match="at must be"):
            ckpt.restore_or(PARAMS, at=3)
        ckpt.save(0, TREE)
        assert_same(ckpt.load(at="model/params"), PARAMS)
        assert_same(ckpt.restore_or(PARAMS, at="model/params"), (PARAMS, 0))
