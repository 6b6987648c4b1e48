"""Rules that are optional, that copy or repeat, or whose stack starts late, and NNX's `/value`."""

import re

import einops
import ml_dtypes
import numpy as np
import pytest

import shardkeep as sk
from shardkeep import MapRule, WeightMap
from tests.support.oracle import assert_bits, assert_same, noise, sharded, weights

EMBED = weights((16, 8))
TIED = WeightMap([MapRule("wte", "embed"), MapRule("wte", "head", "v e -> e v", copy=True)])


def mapped(path, tree, mapping, **options):
    sk.save(path, tree, overwrite=True)
    return sk.load(path, mapping=mapping, **options)


def with_last_changed(array):
    changed = array.copy()
    changed[(-1,) * array.ndim] += 1
    return changed


def test_an_optional_rule_may_match_nothing_but_not_half_of_its_list(path):
    fused = MapRule(["a", "b"], "ab", "f e -> f e", join="f", optional=True)
    mapping = WeightMap([MapRule("wte", "embed"), fused])
    assert_same(mapped(path, {"wte": EMBED}, mapping), {"embed": EMBED})
    assert_same(mapped(path, {"embed": EMBED}, mapping.inverse), {"wte": EMBED})
    with pytest.raises(sk.MismatchError, match="missing from a stack or a list:\n    b"):
        mapped(path, {"wte": EMBED, "a": EMBED}, mapping)
    with pytest.raises(sk.MismatchError, match="Every leaf would be dropped"):
        mapped(path, {"wte": EMBED}, WeightMap([fused], rest="drop"))


@pytest.mark.parametrize("to", ["shardkeep", "orbax", "safetensors"])
def test_a_copy_is_written_twice_and_comes_back_once(tmp_path, to):
    mapping = WeightMap([*TIED.rules, MapRule("wte", "same", copy=True)])
    sk.convert({"wte": EMBED}, tmp_path / "out", to=to, mapping=mapping)
    got = sk.load(tmp_path / "out")
    assert_same(dict(sorted(got.items())), {"embed": EMBED, "head": EMBED.T, "same": EMBED})
    assert_same(sk.load(tmp_path / "out", mapping=mapping.inverse), {"wte": EMBED})


def test_copies_that_differ_are_refused_by_every_reader(path, tmp_path):
    sk.save(path, {"embed": EMBED, "head": with_last_changed(EMBED.T)})
    complaint = "the rule head -> wte undoes a copy of wte, and the two differ"
    for read in (
        lambda: sk.load(path, mapping=TIED.inverse),
        lambda: sk.load(path, mapping=TIED.inverse, sharding=sharded(["x"]), broadcast=True),
        lambda: sk.open(path, mapping=TIED.inverse)["wte"][15],
        lambda: sk.convert(path, tmp_path / "out", mapping=TIED.inverse),
    ):
        with pytest.raises(sk.MismatchError, match=complaint):
            read()
    with pytest.raises(sk.NotFoundError):
        sk.load(tmp_path / "out")
    assert_bits(sk.open(path, mapping=TIED.inverse)["wte"][:15], EMBED[:15])
    with pytest.raises(sk.MismatchError, match=complaint):
        mapped(path, {"embed": EMBED, "head": EMBED.T[:4]}, TIED.inverse)


def test_copies_that_are_larger_than_the_memory_limit_are_compared_to_their_end(path):
    embed = weights((1500, 1000))
    options = {"memory_limit": 4 << 20}
    got = mapped(path, {"embed": embed, "head": embed.T}, TIED.inverse, **options)
    assert_bits(got["wte"], embed)
    with pytest.raises(sk.MismatchError, match="differ"):
        mapped(path, {"embed": embed, "head": with_last_changed(embed.T)}, TIED.inverse, **options)


def test_a_copy_leaves_its_source_for_rest(path):
    rules = [MapRule(name, f"{name}2", copy=True) for name in ("w", "step", "text")]
    mapping = WeightMap(rules, rest="keep")
    tree = {"w": EMBED, "step": 3, "text": "long " * 1000}
    both = tree | {f"{name}2": leaf for name, leaf in tree.items()}
    assert_same(mapped(path, tree, mapping, like=both), both)
    assert_same(mapped(path, both, mapping.inverse, like=tree), tree)
    with pytest.raises(sk.MismatchError, match="a copy of step"):
        mapped(path, both | {"step2": 4}, mapping.inverse)


def test_one_stacked_matrix_serves_two_modules(path):
    stacked = weights((3, 8, 2))
    rules = [
        MapRule("wi/a", f"h.{{l}}.{name}.A", "l e r -> l r e", copy=name == "up")
        for name in ("gate", "up")
    ]
    flat = mapped(path, {"wi": {"a": stacked}}, WeightMap(rules))
    assert_same(flat, {f"h.{i}.{n}.A": stacked[i].T for n in ("gate", "up") for i in range(3)})
    assert_same(mapped(path, flat, WeightMap(rules).inverse), {"wi": {"a": stacked}})


@pytest.mark.parametrize(
    ("axes", "sizes"),
    [
        ("(h d) e -> e (h r) d", {"h": 2, "r": 4}),
        ("f e -> (r f) e", {"r": 3}),
        ("f e -> f (e r)", {"r": 2}),
        ("f e -> (e s) r f", {"r": 3, "s": 5}),
        ("... e -> ... e r", {"r": 1}),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_repeat_is_that_of_einops_and_is_undone(path, axes, sizes, dtype):
    array = weights((32, 24))
    mapping = WeightMap([MapRule("w", "w", axes, sizes=sizes)])
    want = einops.repeat(array, axes, **sizes)
    got = mapped(path, {"w": array}, mapping, dtype=dtype, sharding=sharded(["x"]))
    assert_bits(got["w"], want.astype(dtype))
    back = mapped(path, {"w": want}, mapping.inverse, dtype=dtype, sharding=sharded([None, "x"]))
    assert_bits(back["w"], array.astype(dtype))
    if want.size > array.size:
        with pytest.raises(sk.MismatchError, match="one of several repeats for w, and they differ"):
            mapped(path, {"w": with_last_changed(want)}, mapping.inverse)


def test_a_repeat_can_unstack(path):
    mapping = WeightMap([MapRule("w", "h.{l}", "v e -> l v e", sizes={"l": 2}, start={"l": 1})])
    layers = mapped(path, {"w": EMBED}, mapping)
    assert_same(layers, {"h.1": EMBED, "h.2": EMBED})
    assert_same(mapped(path, layers, mapping.inverse), {"w": EMBED})
    with pytest.raises(sk.MismatchError, match="differ"):
        mapped(path, layers | {"h.2": with_last_changed(EMBED)}, mapping.inverse)


def test_two_stacks_share_the_layers_by_their_starts(path):
    layers = {f"h.{i}": noise((3,), seed=i) for i in range(12)}
    dense = MapRule("h.{l}", "dense", start={"l": 0}, sizes={"l": 2})
    experts = MapRule("h.{l}", "experts", start={"l": 2})
    mapping = WeightMap([dense, experts])
    stacks = mapped(path, layers, mapping)
    stack = np.stack(list(layers.values()))
    assert_same(stacks, {"dense": stack[:2], "experts": stack[2:]})
    assert_same(mapped(path, stacks, mapping.inverse), layers)
    with pytest.raises(sk.MismatchError, match=r"No rule takes.*\n    h.0\n    h.1$"):
        mapped(path, layers, WeightMap([experts]))
    del layers["h.2"]
    with pytest.raises(sk.MismatchError, match=r"missing from a stack or a list:\n    h.2$"):
        mapped(path, layers, mapping)


def test_the_new_fields_survive_json_and_two_inversions():
    rule = MapRule("h.{l}", "w", "l e -> l e r", sizes={"r": 2}, start={"l": 2})
    mapping = WeightMap([rule, MapRule("a", "b", optional=True, copy=True)])
    assert WeightMap.from_json(mapping.to_json()) == mapping
    assert '"optional":true,"copy":"undo"' in mapping.inverse.to_json()
    assert WeightMap.from_json(mapping.inverse.to_json()).inverse == mapping


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"axes": "e -> e r"}, "give its length in sizes"),
        ({"axes": "e -> e ..."}, "... on only one side"),
        ({"axes": "e -> e r", "sizes": {"r": 2}, "join": "r"}, "r on only one side"),
        ({"source": "{l}", "axes": "e -> l e", "sizes": {"l": 2}}, "on the left"),
        ({"start": {"l": 1}}, "neither stacks nor unstacks"),
        ({"source": "{l}", "start": {"l": -1}}, "start['l']"),
        ({"optional": "no"}, "optional must be True or False"),
        ({"copy": 1}, "copy must be True or False"),
    ],
)
def test_a_rule_that_makes_no_sense_is_refused(fields, complaint):
    with pytest.raises(sk.MismatchError, match=re.escape(complaint)):
        MapRule(**{"source": "a", "target": "b"} | fields)


def test_a_map_overlooks_the_value_of_nnx_in_both_directions(path):
    state = {"embed": {"value": EMBED}, "head": {"value": EMBED.T}}
    assert_same(mapped(path, {"wte": EMBED}, TIED, like=state), state)
    assert_same(mapped(path, state, TIED.inverse), {"wte": EMBED})
    spelt_out = WeightMap([MapRule("embed/value", "wte")])
    assert_same(mapped(path, {"embed": EMBED}, spelt_out), {"wte": EMBED})


def test_a_value_beside_a_query_is_no_variable(path):
    with pytest.raises(sk.MismatchError, match=r"No rule takes.*\n    attention/value"):
        mapping = WeightMap([MapRule("attention", "a"), MapRule("attention/query", "q")])
        mapped(path, {"attention": {"query": EMBED, "value": EMBED}}, mapping)
    with pytest.raises(sk.MismatchError, match=r"No rule takes.*\n    step"):
        mapped(path, {"step": 3}, WeightMap([MapRule("{module}/{p}", "{module}.{p}")]))
