"""What each part of a rule means, and what is said of rules that make no sense or do not fit."""

import json
import pickle
import re

import einops
import ml_dtypes
import numpy as np
import pytest
import tensorstore

import shardkeep as sk
from shardkeep import MapRule, WeightMap
from tests.support.oracle import assert_bits, assert_same, largest_pack, noise, weights

BF16 = ml_dtypes.bfloat16
LLAMA = WeightMap(
    [
        MapRule("model.embed.weight", "embed"),
        MapRule(
            "model.layers.{l}.q.weight",
            "layers/q/kernel",
            "l (h two r) e -> l e h (r two)",
            sizes={"h": 3, "two": 2},
        ),
        MapRule(
            ["model.layers.{l}.gate.weight", "model.layers.{l}.up.weight"],
            "layers/wi/kernel",
            "l f e -> l e f",
            join="f",
        ),
        MapRule("model.layers.{l}.norm.weight", "layers/norm/scale", "l e -> l e", offset=-1),
    ]
)


def hub(layers=12):
    leaves = {"model.embed.weight": noise((7, 5), BF16)}
    for layer in range(layers):
        for seed, (name, rows) in enumerate([("q", 24), ("gate", 6), ("up", 6)]):
            leaves[f"model.layers.{layer}.{name}.weight"] = noise((rows, 5), BF16, 3 * layer + seed)
        leaves[f"model.layers.{layer}.norm.weight"] = np.arange(layer, layer + 5).astype(BF16)
    return dict(sorted(leaves.items()))


def mapped(path, tree, *rules, rest="error", **options):
    sk.save(path, tree, overwrite=True)
    return sk.load(path, mapping=WeightMap(rules, rest), **options)


def test_a_llama_is_stacked_in_numeric_order_and_comes_back(tmp_path):
    leaves = hub()
    sk.save(tmp_path / "hub", leaves)
    params = sk.load(tmp_path / "hub", mapping=LLAMA)

    def stack(name):
        return np.stack([leaves[f"model.layers.{layer}.{name}.weight"] for layer in range(12)])

    q = einops.rearrange(stack("q"), "l (h two r) e -> l e h (r two)", h=3, two=2)
    wi = np.concatenate([stack("gate"), stack("up")], axis=1).swapaxes(1, 2)
    layers = {"q": {"kernel": q}, "wi": {"kernel": wi}, "norm": {"scale": stack("norm") - BF16(1)}}
    assert_same(params, {"embed": leaves["model.embed.weight"], "layers": layers})
    sk.convert(params, tmp_path / "again", mapping=LLAMA.inverse)
    assert_same(dict(sorted(sk.load(tmp_path / "again").items())), leaves)


def test_options_apply_in_their_order(path):
    tree = {"state": {"old0": np.ones((2, 3)), "old1": np.ones((2, 3)), "junk": 1}, "step": 5}
    options = {"at": "state", "select": "old*", "rename": {"old": "w"}, "dtype": "float16"}
    got = mapped(path, tree, MapRule("w{i}", "w", "i a b -> b i a"), **options)
    assert_same(got, {"w": np.ones((3, 2, 2), np.float16)})


def test_placeholders_in_both_names_carry_over(path):
    x = noise((2, 3))
    tree = {"enc": {"a.b": {"w0": x, "w1": x}}, "dec": {"c": {"w0": x}}, "{n}": "text"}
    got = mapped(path, tree, MapRule("{side}/{p}/w{i}", "{p}_{side}"), MapRule("{{n}}", "n"))
    assert_same(got, {"a.b_enc": np.stack([x, x]), "c_dec": x[None], "n": "text"})


def test_an_ellipsis_stands_for_any_axes(path):
    tree = {"a": noise((2, 3, 4)), "b": noise((5,)), "c": noise((2, 3, 4))}
    rules = [MapRule("a", "a", "i ... -> ... 1 i"), MapRule("b", "b", "i ... -> ... i")]
    got = mapped(path, tree, *rules, MapRule("c", "c", "i ... -> (... i)"))
    assert_bits(got["a"], einops.rearrange(tree["a"], "i ... -> ... 1 i"))
    assert_bits(got["b"], tree["b"])
    assert_bits(got["c"], einops.rearrange(tree["c"], "i ... -> (... i)"))


def test_a_fused_projection_splits_unequally_within_each_head(path):
    fused = noise((2 * 6, 3))
    rule = MapRule("qkv", ["q", "k", "v"], "(h d) e -> e h d", join="d", parts=[4, 1, 1])
    parts = np.split(fused.reshape(2, 6, 3).transpose(2, 0, 1), [4, 5], axis=2)
    assert_same(mapped(path, {"qkv": fused}, rule), dict(zip("qkv", parts, strict=True)))


def test_arrays_without_elements_or_axes_stack_too(path):
    tree = {"e0": np.ones((0, 3)), "e1": np.ones((0, 3)), "s0": np.int8(4), "s1": np.int8(5)}
    rules = MapRule("e{i}", "e", "i a b -> b (i a)"), MapRule("s{i}", "s")
    assert_same(mapped(path, tree, *rules), {"e": np.ones((3, 0)), "s": np.int8([4, 5])})


def test_chunks_that_zarr_left_out_are_filled(path):
    metadata = {"shape": [6, 4], "chunks": [2, 3], "dtype": "<f4", "fill_value": 7}
    spec = {"driver": "zarr", "kvstore": f"file://{path}", "metadata": metadata}
    stored = tensorstore.open(spec, create=True).result()
    stored[2:3].write(np.arange(4, dtype=np.float32)).result()
    for scale in (1, 2):
        with pytest.warns(RuntimeWarning, match="fill value"):
            got = sk.load(path, mapping=WeightMap([MapRule("", "t", "a b -> b a", scale=scale)]))
        assert_bits(got["t"], stored.read().result().T * scale)


def test_the_rest_is_kept_in_its_containers_or_dropped(path):
    x = noise((2, 3))
    tree = {"layers": [{"w": x, "b": 1}, {"w": x, "b": 2}], "step": 3, "none": None}
    rule = MapRule("layers/{i}/w", "layers/{i}/kernel", "a b -> b a")
    layers = [{"b": 1, "kernel": x.T}, {"b": 2, "kernel": x.T}]
    assert_same(mapped(path, tree, rule, rest="keep"), {"layers": layers, "step": 3, "none": None})
    like = {"layers": [{"kernel": x.T}, {"kernel": x.T}]}
    assert_same(mapped(path, tree, rule, rest="drop", like=like), like)
    assert mapped(path, tree, rest="drop") == {}


@pytest.mark.parametrize("stored", [BF16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("wanted", [None, np.float32, np.float16])
def test_scale_and_offset_round_once(path, stored, wanted):
    x = (50 * weights((40, 70))).astype(stored)
    rule = MapRule("x", "y", "a b -> b a", scale=np.sqrt(np.float32(1 / 128)), offset=0.1)
    exact = x.T.astype(np.float64) * rule.scale + 0.1
    got = mapped(path, {"x": x}, rule, dtype=wanted)["y"]
    if got.dtype == BF16:
        # ml_dtypes rounds a float64 twice, so the nearest of the two neighbours is found here.
        mantissa, exponent = np.frexp(exact)
        exact = np.ldexp(np.rint(mantissa * 256) / 256, exponent)
    assert_bits(got, exact.astype(wanted or stored))


def test_a_scale_keeps_the_sign_of_zero_and_does_not_overflow_unnoticed(path):
    x = np.float32([-0.0, 0.0, 3e38])
    with pytest.raises(
        sk.MismatchError, match="cannot cast x: the float32 value 3e38, once scaled"
    ):
        mapped(path, {"x": x}, MapRule("x", "y", scale=2))
    got = mapped(path, {"x": x}, MapRule("x", "y", scale=2), casting="unsafe")
    assert_bits(got["y"], np.float32([-0.0, 0.0, np.inf]))


def test_the_inverse_undoes_scale_and_offset(path):
    x = np.arange(-20, 20, dtype=np.float32)
    mapping = WeightMap([MapRule("x", "y", scale=3, offset=7)])
    sk.save(path, {"y": 3 * x + 7})
    assert_bits(sk.load(path, mapping=mapping.inverse)["x"], x)
    assert mapping.inverse.inverse == mapping


def test_one_error_lists_every_problem_before_any_array_is_read(path):
    leaves = hub(4) | {"lm_head.weight": noise((2,)), "extra": 3}
    del leaves["model.layers.1.norm.weight"], leaves["model.layers.3.up.weight"]
    leaves |= {f"model.layers.{layer}.q.weight": noise((25, 5), BF16) for layer in range(4)}
    sk.save(path, leaves)
    largest_pack(path).unlink()
    rules = [*LLAMA.rules, MapRule("model.{x}ed.weight", "embed/{x}"), MapRule("bias", "b")]
    with pytest.raises(sk.MismatchError) as caught:
        sk.load(path, mapping=WeightMap(rules))
    assert str(caught.value).splitlines()[1:] == [
        "  No rule takes these leaves. Add rules, or set rest to keep or drop:",
        "    lm_head.weight",
        "    extra",
        "  Several rules take these leaves. Narrow their names, or set copy in all but one:",
        "    model.embed.weight: model.embed.weight -> embed and model.{x}ed.weight -> embed/{x}",
        "  These rules match no leaf, and are not optional:",
        "    bias -> b",
        "  These leaves are missing from a stack or a list:",
        "    model.layers.3.up.weight",
        "    model.layers.1.norm.weight",
        "  These leaves do not fit their rules:",
        "    model.layers.0.q.weight bfloat16[25, 5]: (h two r) has the length 25, which does not"
        " divide by 6",
        "  These names cannot be given:",
        "    embed/emb of the rule model.{x}ed.weight -> embed/{x} collides with embed of the rule"
        " model.embed.weight -> embed",
    ]


F = np.zeros((4, 6), np.float32)


@pytest.mark.parametrize(
    ("tree", "rule", "words"),
    [
        ({"a": F}, MapRule("a", "b", "x y z -> z y x"), "for 3 axes, not 2"),
        ({"a": F}, MapRule("a", "b", "(x y) z -> x y z"), "give sizes for all but one of x, y"),
        ({"a": F}, MapRule("a", "b", "x y -> y x", sizes={"x": 5}), "length 4, and not 5"),
        ({"a": F}, MapRule("a", ["b", "c", "d"], "x y -> y x", join="x"), "divide into 3 parts"),
        ({"a": F, "b": F[1:]}, MapRule(["a", "b"], "c", "x y -> y x", join="x"), "parts=[4, 3]"),
        ({"a": F, "b": F[1:]}, MapRule(["a", "b"], "c", "x y -> y x", join="y"), "differ in x"),
        ({"a": F}, MapRule(["a", "b"], "c", "x y -> y x", join="y"), "a list:\n    b"),
        ({"a0": F, "a1": F.T}, MapRule("a{i}", "b"), "a1 float32[6, 4] is unlike a0 float32[4, 6]"),
        ({"a0": F, "a1": F.astype(BF16)}, MapRule("a{i}", "b"), "a1 bfloat16[4, 6] is unlike"),
        ({"a0": F, "a00": F}, MapRule("a{i}", "b"), "a00 has the same place as a0"),
        ({"a1": F}, MapRule("a{i}", "b"), "a list:\n    a0"),
        ({f"a{10**30}": F}, MapRule("a{i}", "b"), "    a299\n    (and"),
        ({"a0": F}, MapRule("a{i}", "b", sizes={"i": 2}), "i counts 1 leaves, and its size is 2"),
        ({"a": 3}, MapRule("a", "b", scale=2), "a is not an array of numbers"),
        ({"a": F.astype(int)}, MapRule("a", "b", scale=2), "scale and offset need floats"),
        ({"a\x1b": F}, MapRule("a", "b"), "a\\u{1b}"),
    ],
)
def test_a_misfit_is_named(path, tree, rule, words):
    with pytest.raises(sk.MismatchError, match=re.escape(words)):
        mapped(path, tree, rule)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"source": 3}, "source must be a leaf name"),
        ({"source": []}, "lists of 1 to 4096 names"),
        ({"source": "a" * 5000}, "more than 4096 bytes"),
        ({"source": "a{"}, "not part of a placeholder"),
        ({"source": "{i}{j}"}, "nothing between them"),
        ({"source": "a{i}", "axes": "x -> x"}, "i must be in its axes"),
        ({"source": "a{i}", "target": "b{j}"}, "needs axes"),
        ({"source": ["a", "b"]}, "needs axes and join"),
        ({"source": ["a{i}", "b"]}, "differ in their placeholders"),
        ({"axes": "x y"}, 'without "->"'),
        ({"axes": "x y -> x"}, "y on only one side"),
        ({"axes": "x x -> x"}, "x twice"),
        ({"axes": "(x 2) -> x 2"}, "Give lengths in sizes"),
        ({"axes": "((x)) -> x"}, "nest"),
        ({"axes": "(x ...) -> x ..."}, "... in parentheses"),
        ({"axes": "x -> x", "sizes": {"y": 2}}, "y, which is not in its axes"),
        ({"axes": "x -> x", "sizes": {"x": 0}}, "whole number from 1"),
        ({"axes": "x -> x", "join": "y"}, "joins along y"),
        ({"target": ["b", "c"], "axes": "x -> x", "join": "x", "parts": [1]}, "1 parts for a list"),
        ({"scale": float("nan")}, "finite"),
    ],
)
def test_a_rule_that_makes_no_sense_is_refused_at_once(arguments, words):
    with pytest.raises(sk.MismatchError, match=re.escape(words)):
        MapRule(**{"source": "a", "target": "b"} | arguments)


@pytest.mark.parametrize("options", [{"scale": 0}, {"axes": "x ... -> (x ...)"}])
def test_a_rule_that_loses_something_has_no_inverse(options):
    with pytest.raises(sk.MismatchError, match="a -> b has no inverse"):
        _ = WeightMap([MapRule("a", "b", **options)]).inverse


def test_a_mapping_is_plain_data():
    text = LLAMA.to_json()
    assert json.loads(text)["rules"][0] == {"source": "model.embed.weight", "target": "embed"}
    for copy in (text, text.encode("utf-8-sig"), text.encode("utf-16")):
        assert WeightMap.from_json(copy) == LLAMA
    assert pickle.loads(pickle.dumps(LLAMA)) == eval(repr(LLAMA)) == LLAMA
    assert len({LLAMA, WeightMap(list(LLAMA.rules)), LLAMA.inverse}) == 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("mapping.json", "is malformed"),
        ('{"rules": [{"source": "a", "target": "b", "axis": ""}]}', "unknown field `axis`"),
        ('{"rules": [{"source": 1, "target": "b"}]}', "a name or a list of names"),
        ('{"rules": [], "rest": "skip"}', "unknown variant `skip`"),
        ('{"rules": []}' + " " * (16 << 20), "more than 16777216 bytes"),
        (json.dumps({"rules": [{"source": "a", "target": "b"}] * 65537}), "more than 65536 rules"),
    ],
    ids=range(6),
)
def test_json_that_is_no_mapping_is_refused(text, words):
    with pytest.raises(sk.MismatchError, match=re.escape(words)):
        WeightMap.from_json(text)


def test_a_mapping_cannot_make_more_leaves_than_a_tree_may_have(path):
    with pytest.raises(sk.MismatchError, match="over 4194304 times"):
        mapped(path, {"a": np.zeros(1 << 23, np.uint8)}, MapRule("a", "b{i}"))
