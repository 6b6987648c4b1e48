"""The command, `explain` and a `Checkpointer` see a checkpoint through a mapping as `load` does."""

import json

import numpy as np
import pytest
import safetensors.numpy

import shardkeep as sk
from shardkeep import _engine
from shardkeep.sharding import FSDPShardingRule, explain
from tests.support.oracle import assert_same, weights

W = weights((2, 8, 4))
LAYERS = {"h.0.weight": W[0].T, "h.1.weight": W[1].T}
MAPPING = sk.WeightMap([sk.MapRule("h.{l}.weight", "w", "l f e -> l e f")])


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs the command beside a state and a mapping, and returns its code and its output."""
    monkeypatch.chdir(tmp_path)
    sk.save("state", {"params": {"w": W}, "step": 3})
    (tmp_path / "map.json").write_text(MAPPING.to_json())
    return lambda line: (_engine.command(line.split()), "".join(capfd.readouterr()))


def test_the_command_exports_and_imports(command):
    assert command("convert state hub.safetensors --at params --mapping map.json --inverse")[0] == 0
    assert_same(dict(sorted(safetensors.numpy.load_file("hub.safetensors").items())), LAYERS)
    assert command("convert hub.safetensors again --mapping map.json")[0] == 0
    assert_same(sk.load("again"), {"w": W})


def test_diff_holds_the_first_side_through_the_mapping_against_the_second(command):
    sk.save("hub", LAYERS)
    assert command("diff state hub --at params --mapping map.json --inverse")[0] == 0
    assert command("diff hub state --at params --mapping map.json")[0] == 0
    sk.save("hub", LAYERS | {"h.1.weight": W[1].T + np.eye(4, 8, dtype=W.dtype)}, overwrite=True)
    code, out = command("diff hub state --at params --mapping map.json --json")
    (difference,) = json.loads(out)["differences"]
    assert (code, difference["name"], difference["elements"]) == (1, "w", 4)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("convert state out --inverse", "--mapping"),
        ("convert state out --mapping absent.json", "cannot read the mapping absent.json"),
        ("convert state out --mapping state/root.shardkeep", "root.shardkeep: the mapping is"),
        ("convert state out --mapping map.json", "params/w"),
        ("diff state state --at model", "The top has: params, step"),
    ],
)
def test_the_command_says_what_is_wrong(command, tmp_path, line, words):
    code, out = command(line)
    assert code > 1 and words in out
    assert not (tmp_path / "out").exists()


def test_explain_plans_the_arrays_that_the_load_would_give(path):
    sk.save(path, {"model": LAYERS})
    rule, mesh = FSDPShardingRule("x", 8, min_fsdp_size=1), {"x": 8}
    plan = explain(path, rule, mesh, at="model", mapping=MAPPING, dtype="float16", show=False)
    (leaf,) = plan.leaves
    assert (leaf.name, leaf.shape, leaf.bytes_per_device) == ("w", W.shape, W.size * 2 // 8)
    with pytest.raises(sk.MismatchError, match="need the path of a checkpoint"):
        explain(LAYERS, rule, mesh, mapping=MAPPING)


def test_a_run_resumes_in_another_layout(path):
    with sk.Checkpointer(path) as ckpt:
        with pytest.raises(sk.MismatchError, match="mapping must be a WeightMap"):
            ckpt.restore_or({"w": W}, mapping={"a": "b"})
        ckpt.save(5, LAYERS)
        assert_same(ckpt.load(mapping=MAPPING), {"w": W})
        assert_same(ckpt.restore_or({"w": 0 * W}, mapping=MAPPING), ({"w": W}, 5))
