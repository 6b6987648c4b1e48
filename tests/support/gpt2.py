"""GPT-2 with stacked layers and split heads, and the map that loads it."""

import jax
import numpy as np

import shardkeep as sk
from shardkeep import MapRule

MODEL = "openai-community/gpt2"
QKV = ["layers/q/{p}", "layers/k/{p}", "layers/v/{p}"]
MAPPING = sk.WeightMap(
    [
        MapRule("wte.weight", "tokens"),
        MapRule("wpe.weight", "positions"),
        MapRule("ln_f.{p}", "norm/{p}"),
        MapRule("h.{l}.ln_{n}.{p}", "layers/norm{n}/{p}"),
        MapRule("h.{l}.attn.bias", "layers/mask"),
        MapRule(
            "h.{l}.attn.c_attn.{p}", QKV, "l ... (h d) -> l h ... d", sizes={"d": 64}, join="h"
        ),
        MapRule("h.{l}.attn.c_proj.{p}", "layers/out/{p}"),
        MapRule("h.{l}.mlp.c_{name}.{p}", "layers/mlp_{name}/{p}"),
    ]
)


def logits(params, tokens):
    def norm(x, p):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * p["weight"] + p["bias"]

    def dense(x, p):
        return x @ p["weight"] + p["bias"][..., None, :]

    count = len(tokens)
    x = params["tokens"][tokens] + params["positions"][:count]
    for number in range(12):
        layer = jax.tree.map(lambda leaf, number=number: leaf[number], params["layers"])
        q, k, v = (dense(norm(x, layer["norm1"]), layer[name]) for name in "qkv")
        scores = np.where(layer["mask"][0, :, :count, :count], q @ k.swapaxes(1, 2) / 8, -np.inf)
        heads = np.asarray(jax.nn.softmax(scores)) @ v
        x = x + dense(heads.swapaxes(0, 1).reshape(count, -1), layer["out"])
        hidden = jax.nn.gelu(dense(norm(x, layer["norm2"]), layer["mlp_fc"]))
        x = x + dense(np.asarray(hidden), layer["mlp_proj"])
    return norm(x, params["norm"]) @ params["tokens"].T
