"""How rules, globs and renames match names, and how a weight map's file is read as it was typed."""

import fnmatch
import itertools
import random
import re

import numpy as np
import pytest

import shardkeep as sk
from shardkeep import MapRule, WeightMap
from tests.support.oracle import assert_same


def save_names(path, names):
    """Each leaf's value is its name."""
    sk.save(path, {name: name for name in names})


def test_a_placeholder_that_is_used_twice_takes_every_name_that_fits(path):
    save_names(path, ["attn/attn_q", "self_attn/self_attn_q", "self_attn/attn_k"])
    loaded = sk.load(path, mapping=WeightMap([MapRule("{b}/{b}_{k}", "{b}.{k}")], rest="drop"))
    assert loaded == {"attn.q": "attn/attn_q", "self_attn.q": "self_attn/self_attn_q"}


@pytest.mark.parametrize(
    "source", ["{a}.{a}", "{a}.{b}.{a}", "{a}.{b}.{b}.{c}", "{a}x{b}.{a}.{c}", "{a}.{b}.{a}.{b}"]
)
def test_placeholders_match_as_lazy_groups_with_backreferences_do(path, source):
    names = [
        "".join(cs) for length in range(1, 11) for cs in itertools.product("x.", repeat=length)
    ]
    save_names(path, names)
    words = list(dict.fromkeys(re.findall("{(.)}", source)))
    regex = source.replace(".", r"\.")
    for word in words:
        regex = regex.replace(f"{{{word}}}", f"(?P<{word}>.+?)", 1)
        regex = regex.replace(f"{{{word}}}", f"(?P={word})")
    matches = filter(None, map(re.compile(regex).fullmatch, names))
    mapping = WeightMap([MapRule(source, "|".join(f"{{{word}}}" for word in words))], rest="drop")
    assert sk.load(path, mapping=mapping) == {"|".join(m.groups()): m[0] for m in matches}


def test_a_search_that_gives_up_raises_and_drops_nothing(path):
    save_names(path, ["x." * 300 + "yzy"])
    source = ".".join(f"{{{word}}}" for word in "abcdefabcdef") + "z{g}"
    with pytest.raises(sk.MismatchError, match="in more than 131072 ways"):
        sk.load(path, mapping=WeightMap([MapRule(source, "{a}-{b}-{c}-{d}-{e}-{f}-{g}")], "drop"))


LAYERS = [f"model.layers.{layer}.{part}" for layer in range(120) for part in ("q.w", "mlp.w")]


def test_many_globs_take_what_fnmatch_takes(path):
    save_names(path, LAYERS)
    globs = [f"*.{layer}.*" for layer in range(0, 120, 7)] + ["*1?.q*", "*[23].[!q]*", LAYERS[9]]
    taken = {name for glob in globs for name in fnmatch.filter(LAYERS, glob)}
    assert set(sk.load(path, select=globs)) == taken


def test_many_renames_apply_in_turn_as_re_sub_does(path):
    save_names(path, LAYERS)
    rename = {r"(?i)MODEL\.": "net.", r"net\.(layers)": r"\1", r"mlp|nothing": "ffn", "f+n?": "f"}
    for layer in random.Random(0).sample(range(120), 60):
        rename |= {rf"s\.{layer}\.": f"s.L{layer}.", rf"L{layer}.(q)x?\.": rf"M{layer}.\1."}
    expected = {}
    for name in LAYERS:
        new = name
        for pattern, replacement in rename.items():
            new = re.sub(pattern, replacement, new)
        expected[new] = name
    assert sk.load(path, rename=rename) == expected


def test_each_of_many_experts_is_exported_from_its_own_place(tmp_path):
    stacked = np.arange(7 * 30 * 6, dtype=np.float32).reshape(7, 30, 2, 3)
    mapping = WeightMap([MapRule("w", "{l}.{x}", "l x e f -> l x f e")])
    sk.convert({"w": stacked}, tmp_path, to="safetensors", mapping=mapping)
    expected = {f"{layer}.{x}": stacked[layer, x].T for layer, x in np.ndindex(7, 30)}
    assert_same(sk.load(tmp_path), expected)


MAP = """{"rules": [
  {"source": "a // 'b'", "target": "c", "axes": "(h d) -> h d", "sizes": {"h": 2}, "scale": 1}
]}"""


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (MAP.replace("1}", "1} // Halves"), r"a comment \(//\) in line 2"),
        ("# Ours\n" + MAP, r"a comment \(#\) in line 1"),
        (f"```json\n{MAP}\n```", "a Markdown fence"),
        (MAP.replace(": 1}", ": NaN}"), "NaN in line 2. Numbers must be finite"),
        (MAP.replace(": 1}", ": None}"), "Python's None"),
        (MAP.replace(": 2}", ": 2.5}"), "a whole number, not 2.5"),
        (MAP.replace('"c"', "\u201cc\u201d"), "the quotation mark \u201c in line 2"),
        (MAP.replace("  {", "\u00a0 {"), r"no-break .* \(U\+00A0\) in line 2"),
        (MAP.replace('"c"', '"é"').encode("cp1252"), "not UTF-8 in line 2"),
    ],
)
def test_a_typo_in_a_weight_map_is_named(text, complaint):
    with pytest.raises(sk.MismatchError, match=complaint):
        WeightMap.from_json(text)


def test_a_length_may_have_a_decimal_point():
    assert WeightMap.from_json(MAP.replace(": 2}", ": 2.0}")).rules[0].sizes == {"h": 2}
