"""Text with lone surrogates, as in a file name that is not UTF-8, in the JSON of Orbax's steps."""

import json

import numpy as np
import orbax.checkpoint as orbax
import pytest

import shardkeep as sk
import shardkeep.orbax as ours

pytestmark = pytest.mark.engine

NAME = "caf\udce9"
# The last few look like a surrogate's escape, or like what the parser puts in a string's place.
TEXTS = [NAME, "\ud800", "\udc00\ud800é😀", "\ud83d😀", "😀", "\\udce9", "\\\udce9", "\x000", "\0"]
CONFIG = {"texts": TEXTS, "\x000": {"\0number": "NaN"}, "long": NAME * 300_000}


def save_step(ocp, run, config, **options):
    items = {"state": ocp.args.PyTreeSave({"w": np.ones(2)}), "config": ocp.args.JsonSave(config)}
    ranking = ocp.CheckpointManagerOptions(best_fn=lambda metrics: 0)
    with ocp.CheckpointManager(run, options=ranking) as manager:
        manager.save(1, args=ocp.args.Composite(**items), **options)
    return run / "1"


@pytest.mark.parametrize("ocp", [ours, orbax], ids=["ours", "orbax"])
def test_a_json_item_loads_and_converts_exactly(tmp_path, ocp):
    step = save_step(ocp, tmp_path / "run", CONFIG)
    assert sk.load(step)["config"] == CONFIG
    sk.convert(step, tmp_path / "native")
    assert sk.load(tmp_path / "native")["config"] == CONFIG


def test_such_a_key_fails_only_a_load_of_its_dict(path):
    step = save_step(ours, path, {"sizes": {NAME: 1}, "lr": 0.5})
    with pytest.raises(sk.UnsupportedError, match="config/sizes has a key that is not Unicode"):
        sk.load(step)
    assert sk.load(step, select="config/lr") == {"config": {"lr": 0.5}}
    assert ours.CheckpointManager(path).restore(1)["config"]["sizes"] == {NAME: 1}


@pytest.mark.parametrize("ocp", [ours, orbax], ids=["ours", "orbax"])
def test_metrics_show_escapes_and_a_manager_gives_them_exactly(path, ocp):
    metrics = {"file": NAME, NAME: 2, "pair": "😀"}
    step = save_step(ocp, path, {}, metrics=metrics)
    assert sk.load(step)["state"]["w"].tolist() == [1, 1]
    assert sk.describe(step).metrics == {"file": r"caf\udce9", r"caf\udce9": 2, "pair": "😀"}
    ranking = ours.CheckpointManagerOptions(best_fn=lambda metrics: 0)
    assert ours.CheckpointManager(path, options=ranking).metrics(1) == metrics


def test_orbaxs_custom_metadata_does_not_keep_its_step_from_opening(path):
    step = save_step(orbax, path, {}, custom_metadata={"file": NAME})
    assert sk.describe(step).metadata == {"file": r"caf\udce9"}
    assert ours.CheckpointManager(path).metadata(1).custom_metadata == {"file": NAME}


def test_a_string_leaf_loads_exactly(path):
    orbax.PyTreeCheckpointer().save(path, {"file": "plain"})
    (path / "_strings.json").write_text(json.dumps({"file": NAME}))
    assert sk.load(path) == {"file": NAME}
    assert ours.PyTreeCheckpointer().restore(path) == {"file": NAME}


@pytest.mark.parametrize("text", [r'["\udce9', r'["\udce9\x"]', r'["\udce9" 1]', '"\\u0000\\'])
def test_malformed_json_is_still_damage(path, text):
    step = save_step(orbax, path, {})
    (step / "config/metadata").write_text(text)
    with pytest.raises(sk.CorruptError, match="malformed"):
        sk.load(step)
