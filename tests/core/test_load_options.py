import ast
import re

import jax
import numpy as np
import pytest

import shardkeep as sk
from tests.support.oracle import assert_bits, assert_same, sharded, weights

pytestmark = pytest.mark.posed


TREE = {
    "params": {"embed": np.arange(6).reshape(3, 2), "layers": [{"w": 1, "b": 2}, {"w": 3, "b": 4}]},
    "opt": ({"count": 5}, None, {}),
    "a[0]": 6,
}


@pytest.fixture
def saved(path):
    sk.save(path, TREE)
    return path


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("params/*", {"params": TREE["params"]}),
        ("*/w", {"params": {"layers": [{"w": 1}, {"w": 3}]}}),
        (["*/1/?", "opt/*"], {"params": {"layers": [None, {"w": 3, "b": 4}]}, "opt": TREE["opt"]}),
        ("*/[!1-9]/[bc]", {"params": {"layers": [{"b": 2}, None]}}),
        ("a[0]", {"a[0]": 6}),
    ],
)
def test_select_keeps_the_nesting(saved, select, expected):
    assert_same(sk.load(saved, select=select), expected)


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        ({"^params/": "model/"}, {"model": {"layers": [{"w": 1}, {"w": 3}]}}),
        ({"^params/": "", "w$": "kernel"}, {"layers": [{"kernel": 1}, {"kernel": 3}]}),
        ({r"params/layers/(\d)/(?P<x>w)": r"\g<x>_\1"}, {"w_0": 1, "w_1": 3}),
        ({"/(?=w)": "/dense/"}, {"params": {"layers": [{"dense": {"w": 1}}, {"dense": {"w": 3}}]}}),
        ({re.compile("^PARAMS/", re.I): ""}, {"layers": [{"w": 1}, {"w": 3}]}),
        ({"/0/": "/2/"}, {"params": {"layers": [None, {"w": 3}, {"w": 1}]}}),
    ],
)
def test_rename_moves_leaves_and_keeps_lists(saved, rename, expected):
    assert_same(sk.load(saved, select="*/w", rename=rename), expected)
    like = jax.tree.map(lambda _: 0, expected)
    assert sk.load(saved, like, select="*/w", rename=rename) == expected


def test_renamed_flat_names_match_indices_in_like(path):
    sk.save(path, {"h.0.w": 1, "h.1.w": 2})
    like = {"h": [{"w": 0}, {"w": 0}]}
    assert sk.load(path, like, rename={r"\.": "/"}) == {"h": [{"w": 1}, {"w": 2}]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": ["params/*", "parms/*"]}, 'select "parms/\\*" matches no leaf'),
        ({"select": "params"}, 'pass "params/\\*"'),
        ({"select": []}, "empty"),
        ({"select": "opt/*", "rename": {"params": "p"}}, 'rename "params" matches no leaf'),
        ({"rename": {"/b$": "/w"}}, "both params/layers/0/w and params/layers/0/b"),
        ({"rename": {"embed": "layers"}}, "both params/embed and params/layers/0/w"),
        ({"rename": {"(": ""}}, "not valid"),
        ({"rename": {"w": r"\3"}}, "not valid"),
        ({"rename": {"w": str.upper}}, "rename must map"),
        ({"select": re.compile("w")}, "select must be a glob"),
        ({"mesh": sharded().mesh}, "`mesh` alone"),
        ({"missing": "ignore"}, "missing must be one of 'error', 'keep'"),
        ({"resize": 1}, "resize must be True, a glob or a list of globs"),
        ({"resize": {"w": "keep"}}, "resize must be"),
        ({"dtype": {"w": "bfloat16"}}, "dtype must be a floating-point dtype"),
        ({"casting": "safe"}, "casting must be"),
        ({"memory_limit": "1GB"}, "memory_limit must be a positive number"),
        ({"sharding": "x"}, "sharding must be"),
    ],
)
def test_bad_options_say_what_is_wrong(saved, options, message):
    with pytest.raises(sk.MismatchError, match=message):
        sk.load(saved, **options)


def test_one_error_lists_every_difference(saved):
    like = {"params": {"embed": np.zeros((4, 2), int), "layers": [{"w": "", "bias": 0}]}, "a[0]": 0}
    with pytest.raises(sk.MismatchError) as caught:
        sk.load(saved, like)
    lines = [" ".join(line.split()) for line in str(caught.value).splitlines()]
    assert lines == [
        f"{saved} does not fit `like`:",
        "other shape params/embed: stored (3, 2), wanted (4, 2)",
        "other kind params/layers/0/w: stored a number, wanted a str",
        "not in the checkpoint params/layers/0/bias",
        "not in `like` params/layers/0/b",
        "not in `like` params/layers/1/w",
        "not in `like` params/layers/1/b",
        "not in `like` opt/0/count",
        'Pass resize=True and missing="keep" and extra="ignore" if that is intended.',
        "resize= pads with the values of init=, and without that with zeros.",
    ]


def test_the_error_for_a_transposed_array_names_weight_maps(saved):
    like = {"embed": np.zeros((2, 3), int)}
    with pytest.raises(sk.MismatchError, match="pass a WeightMap as mapping=") as caught:
        sk.load(saved, like, at="params", select="embed")
    assert "resize" not in str(caught.value).replace(str(saved), "")


def test_missing_and_extra_leaves_are_allowed_on_request(saved):
    head = np.ones(2)
    like = {"a[0]": 0, "params": {"embed": np.zeros((3, 2), int)}, "head": head}
    got = sk.load(saved, like, missing="keep", extra="ignore")
    assert_same(got["params"]["embed"], TREE["params"]["embed"])
    assert got["a[0]"] == 6
    assert got["head"] is head


def test_plain_values_can_be_loaded_alone(saved):
    assert sk.load(saved, {"a[0]": 0, "new": 1}, missing="keep", extra="ignore")["a[0]"] == 6
    assert sk.load(saved, {"a[0]": 0, "w": np.ones(2)}, select="a*", missing="keep")["a[0]"] == 6


@pytest.mark.parametrize("options", [{}, {"missing": "keep", "extra": "ignore"}])
@pytest.mark.parametrize("step", [7, np.int32(7), np.array(7)])
def test_a_load_that_takes_no_weights_is_an_error_and_is_never_advised(path, step, options):
    sk.save(path, {"step": step, "encoder": np.ones(3)})
    with pytest.raises(sk.MismatchError, match="No stored array matches") as caught:
        sk.load(path, {"step": step * 0, "decoder": np.zeros(4)}, **options)
    assert "missing=" not in str(caught.value)
    assert "rename=" not in str(caught.value)


def layers(fill, wrap=lambda x: x):
    return {f"l{i}": {"w": wrap(np.full((2, 3), fill)), "b": wrap(np.full(3, fill))} for i in "012"}


def boxed(x):
    return {"value": x}


def dotted(tree):
    return {f"model.{a}.{b}": x for a, layer in tree.items() for b, x in layer.items()}


@pytest.mark.parametrize(
    ("stored", "like", "cause"),
    [
        ({"params": layers(1)}, layers(0), "a prefix"),
        (layers(1), {"params": layers(0)}, "a prefix"),
        ({"a+(": layers(1), "step": 1}, {"b\\1": layers(0), "step": 0}, "a prefix"),
        (layers(1, boxed), {"params": layers(0)}, "a prefix and the suffix /value"),
        ({"params": layers(1)}, layers(0, boxed), "a prefix and the suffix /value"),
        (dotted(layers(1)), layers(0), "a prefix and their separator"),
    ],
)
def test_the_error_names_a_rename_that_works(path, stored, like, cause):
    sk.save(path, stored)
    with pytest.raises(sk.MismatchError, match=f"differ by {cause}: ") as caught:
        sk.load(path, like)
    assert "missing=" not in str(caught.value)
    rename = ast.literal_eval(re.search(r"rename=(.*) would", str(caught.value))[1])
    assert all(np.all(leaf == 1) for leaf in jax.tree.leaves(sk.load(path, like, rename=rename)))


@pytest.mark.parametrize(
    ("shape", "kind"),
    [((3, 2), "transposed"), ((6,), "other shape and rank"), ((4, 2), "longer and shorter")],
)
def test_resize_is_not_advised_where_it_would_scramble_or_fail(path, shape, kind):
    sk.save(path, {"w": np.ones((2, 3))})
    for resize in (False, True):
        with pytest.raises(sk.MismatchError, match=f"{kind} +w: stored") as caught:
            sk.load(path, {"w": np.zeros(shape)}, resize=resize)
        assert "resize=True" not in str(caught.value)


@pytest.mark.parametrize("resize", ["embed", ["emb*"], ("embed", "head")])
def test_resize_changes_only_the_leaves_that_it_names_and_logs_them(path, caplog, resize):
    sk.save(path, {"embed": np.ones((2, 3)), "head": np.ones(2), "norm": np.ones(2)})
    like = {"embed": np.zeros((3, 2)), "head": np.zeros(2), "norm": np.zeros(2)}
    assert sk.load(path, like, resize=resize)["embed"].tolist() == [[1, 1], [1, 1], [0, 0]]
    assert caplog.messages == [
        f"{path}: embed was padded with zeros and cropped from (2, 3) to (3, 2)"
    ]
    with pytest.raises(sk.MismatchError, match=r"other shape +norm"):
        sk.load(path, like | {"norm": np.zeros(3)}, resize=resize)
    with pytest.raises(sk.MismatchError, match="resize 'no' matches no leaf"):
        sk.load(path, like, resize="no")


def test_resize_pads_keys_only_by_name(path):
    keys = jax.random.split(jax.random.key(0), 4)
    sk.save(path, {"keys": keys[:2]})
    for resize in (False, True):
        with pytest.raises(sk.MismatchError, match="keys: the new keys would all be") as caught:
            sk.load(path, {"keys": keys}, resize=resize)
        assert "resize=" not in str(caught.value)
    assert sk.load(path, {"keys": keys}, resize="keys")["keys"].shape == (4,)
    assert sk.load(path, {"keys": keys[1:2]}, resize=True)["keys"][0] == keys[0]


def test_a_new_adapter_is_not_taken_for_a_matter_of_names(path):
    sk.save(path, layers(1))
    like = layers(0, boxed) | {"lora": boxed(np.zeros(5))}
    with pytest.raises(sk.MismatchError, match='Pass missing="keep"') as caught:
        sk.load(path, like)
    assert "rename" not in str(caught.value)


def test_no_rename_is_advised_where_two_subtrees_would_fit(path):
    sk.save(path, {"average": layers(2), "params": layers(1)})
    with pytest.raises(sk.MismatchError, match="would fit: average, params") as caught:
        sk.load(path, layers(0))
    assert "rename={" not in str(caught.value)


def test_keeping_and_ignoring_are_not_advised_for_a_weight_that_may_be_renamed(path):
    sk.save(path, {"w": np.ones(2), "embed": np.ones((4, 2))})
    with pytest.raises(
        sk.MismatchError, match="tokens has the shape of the stored embed"
    ) as caught:
        sk.load(path, {"w": np.zeros(2), "tokens": np.zeros((4, 2))})
    assert "missing=" not in str(caught.value)


def test_an_abstract_leaf_is_never_kept_as_a_weight(path):
    sk.save(path, {"w": np.ones(2)})
    like = {"w": np.zeros(2), "head": jax.ShapeDtypeStruct((3,), np.float32)}
    for missing in ("error", "keep"):
        with pytest.raises(sk.MismatchError, match=r"(?s) head\n.*put a real array there"):
            sk.load(path, like, missing=missing)


def test_a_list_of_paths_is_not_converted_as_a_tree_of_strings(saved, tmp_path):
    with pytest.raises(sk.MismatchError, match="one checkpoint"):
        sk.convert([str(saved), saved], tmp_path / "out")


def test_keys_of_one_name_but_another_type_do_not_match(path):
    sk.save(path, {"a/b": 1, "c": {"0": 2}})
    like = {"a": {"b": 0}, "c": [0]}
    with pytest.raises(sk.MismatchError, match=r"(?s)checkpoint +a/b.*checkpoint +c/0") as caught:
        sk.load(path, like)
    rename = ast.literal_eval(re.search(r"rename=(.*) matches", str(caught.value))[1])
    assert sk.load(path, like, rename=rename) == {"a": {"b": 1}, "c": [2]}


@pytest.mark.parametrize("shape", [(1600, 904), (400, 16), (3200, 8), (8, 0)])
def test_resize_pads_with_zeros_and_crops(path, shape):
    value = weights((1000, 600))
    sk.save(path, jax.device_put(value, sharded([None, "x"])))
    expected = np.pad(value, [(0, 3000), (0, 3000)])[: shape[0], : shape[1]]
    like = jax.ShapeDtypeStruct(shape, np.float32, sharding=sharded(["x"]))
    assert_bits(sk.load(path, like, resize="*"), expected)
    with pytest.raises(sk.MismatchError, match="other shape"):
        sk.load(path, np.zeros(5, np.float32), resize=True)


def test_names_reach_the_terminal_as_text(path):
    sk.save(path, {"\x1b[2Jw": 1})
    for options in ({"like": {}}, {"select": "x"}):
        with pytest.raises(sk.MismatchError, match=r"\\u\{1b\}\[2Jw"):
            sk.load(path, **options)


def test_a_function_in_place_of_like_is_named_as_the_cause(path):
    sk.save(path, {"w": np.ones(3)})
    with pytest.raises(sk.MismatchError, match=r"is a function.*jax\.eval_shape") as caught:
        sk.load(path, lambda: {"w": np.ones(3)})
    assert "ignore" not in str(caught.value)
