"""What the maps of Llama, Qwen and Gemma into MaxText's layout have in common.

The axes are `e` for the model's width, `f` for the MLP's, `h` for heads, `d` for a head's width,
`v` for the vocabulary and `l` for layers. A layer's rules have their first axis in parentheses, so
that Gemma's map can join several layers along it.
"""

from dataclasses import replace
from typing import Any

from shardkeep import MapRule

# A model's `config.json`, and the settings of MaxText.
Config = dict[str, Any]
Settings = dict[str, Any]

PARAMS = "params/params"
DECODER = f"{PARAMS}/decoder"


def attention(config: Config) -> list[MapRule]:
    """One layer's projections. Here and below, the names are those within a layer."""
    sizes = {"d": head_width(config)}
    split = "(h d) e -> e h d"
    return [
        MapRule("self_attn.q_proj.weight", "self_attention/query/kernel", split, sizes=sizes),
        MapRule("self_attn.k_proj.weight", "self_attention/key/kernel", split, sizes=sizes),
        MapRule("self_attn.v_proj.weight", "self_attention/value/kernel", split, sizes=sizes),
        MapRule(
            "self_attn.o_proj.weight",
            "self_attention/out/kernel",
            "(e) (h d) -> h d e",
            sizes=sizes,
        ),
    ]


def mlp() -> list[MapRule]:
    return [
        MapRule("mlp.gate_proj.weight", "mlp/wi_0/kernel", "(f) e -> e f"),
        MapRule("mlp.up_proj.weight", "mlp/wi_1/kernel", "(f) e -> e f"),
        MapRule("mlp.down_proj.weight", "mlp/wo/kernel", "(e) f -> f e"),
    ]


def norm(source: str, target: str, offset: float | None = None) -> MapRule:
    return MapRule(f"{source}.weight", f"{target}/scale", "(e) -> e", offset=offset)


def layer_norms() -> list[MapRule]:
    return [
        norm("input_layernorm", "pre_self_attention_layer_norm"),
        norm("post_attention_layernorm", "post_self_attention_layer_norm"),
    ]


def head_norms(offset: float | None = None) -> list[MapRule]:
    return [
        norm("self_attn.q_norm", "self_attention/query_norm", offset),
        norm("self_attn.k_norm", "self_attention/key_norm", offset),
    ]


def in_all_layers(rule: MapRule, scan_layers: bool) -> MapRule:
    """One layer's `rule` for every layer. MaxText scans over the second axis of a stack."""
    source = f"model.layers.{{l}}.{rule.source}"
    if not scan_layers:
        return replace(rule, source=source, target=f"{DECODER}/layers_{{l}}/{rule.target}")
    left, right = rule.axes.split(" -> ")
    axes = f"l {left} -> {with_layer_axis(right)}"
    return replace(rule, source=source, target=f"{DECODER}/layers/{rule.target}", axes=axes)


def with_layer_axis(axes: str) -> str:
    first, _, others = axes.partition(" ")
    return f"{first} l {others}"


def outside_layers(
    config: Config, embedding_scale: float | None = None, norm_offset: float | None = None
) -> list[MapRule]:
    """The embedding, the last norm and the head."""
    embedding = MapRule(
        "model.embed_tokens.weight", f"{PARAMS}/token_embedder/embedding", scale=embedding_scale
    )
    if is_tied(config):
        # Some tied models store their head too, which must then equal the embedding.
        head = replace(embedding, source="lm_head.weight", optional=True, copy="undo")
    else:
        head = MapRule("lm_head.weight", f"{DECODER}/logits_dense/kernel", "v e -> e v")
    return [embedding, norm("model.norm", f"{DECODER}/decoder_norm", norm_offset), head]


def settings(config: Config) -> Settings:
    """The settings of MaxText that mean the same in each family."""
    activation = config.get("hidden_activation") or config.get("hidden_act", "silu")
    activations = {"silu": "silu", "gelu_pytorch_tanh": "gelu"}
    require(activation in activations, f"the activation {activation}")
    return {
        "base_emb_dim": config["hidden_size"],
        "base_mlp_dim": config["intermediate_size"],
        "base_num_decoder_layers": config["num_hidden_layers"],
        "base_num_query_heads": config["num_attention_heads"],
        "base_num_kv_heads": config.get("num_key_value_heads") or config["num_attention_heads"],
        "head_dim": head_width(config),
        "vocab_size": config["vocab_size"],
        "mlp_activations": f"[{activations[activation]},linear]",
        "normalization_layer_epsilon": config["rms_norm_eps"],
        "logits_via_embedding": is_tied(config),
        "normalize_embedding_logits": False,
    }


def head_width(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def is_tied(config: Config) -> bool:
    return config.get("tie_word_embeddings", False)


def rope(config: Config) -> Config:
    """The rotary embedding as transformers 5 describes it, also for an older config."""
    scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = scaling.get("type", "default")
    return {"rope_type": kind, "rope_theta": config.get("rope_theta", 10_000)} | scaling


def require(is_possible: bool, feature: str) -> None:
    if not is_possible:
        raise SystemExit(f"These maps cannot give MaxText a model with {feature}.")
