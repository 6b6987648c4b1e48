"""The language model of Gemma 3 in MaxText's layout."""

from collections.abc import Iterator
from dataclasses import replace

import layout

from shardkeep import MapRule

# Five layers with a sliding window, and then one that sees all tokens.
CYCLE = ["sliding_attention"] * 5 + ["full_attention"]
# Published configs leave out what equals these.
DEFAULTS = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "rope_local_base_freq": 10_000,
    "rope_theta": 1_000_000,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
    "vocab_size": 262_208,
}


def rules(config: layout.Config, scan_layers: bool) -> list[MapRule]:
    config = DEFAULTS | config
    # transformers adds 1 to each norm's weight as it runs, and scales the embedding.
    layer = [
        *layout.attention(config),
        *layout.mlp(),
        *layout.head_norms(offset=1),
        layout.norm("input_layernorm", "pre_self_attention_norm", offset=1),
        layout.norm("post_attention_layernorm", "post_self_attention_norm", offset=1),
        layout.norm("pre_feedforward_layernorm", "pre_ffw_norm", offset=1),
        layout.norm("post_feedforward_layernorm", "post_ffw_norm", offset=1),
    ]
    outside = layout.outside_layers(config, config["hidden_size"] ** 0.5, norm_offset=1)
    if not scan_layers:
        return outside + [layout.in_all_layers(rule, scan_layers) for rule in layer]
    count = config["num_hidden_layers"]
    return outside + [made for rule in layer for made in in_cycles(rule, count)]


def in_cycles(rule: MapRule, count: int) -> Iterator[MapRule]:
    """MaxText has a stack for each place in the cycle, and keeps the layers left over apart."""
    sources = [f"model.layers.{number}.{rule.source}" for number in range(count)]
    scanned = count - count % len(CYCLE)
    left, right = rule.axes.split(" -> ")
    # The sources are joined along a new axis, which is part of their first.
    axes = f"{left.replace('(', '(l ', 1)} -> {layout.with_layer_axis(right)}"
    for place in range(len(CYCLE) if scanned else 0):
        stack = sources[place : scanned : len(CYCLE)]
        target = f"{layout.DECODER}/layers/layers_{place}/{rule.target}"
        yield replace(
            rule, source=stack, target=target, axes=axes, join="l", parts=[1] * len(stack)
        )
    for place, source in enumerate(sources[scanned:]):
        target = f"{layout.DECODER}/layers_remainder/layers_{place}/{rule.target}"
        yield replace(rule, source=source, target=target)


def settings(config: layout.Config) -> layout.Settings:
    config = DEFAULTS | config
    kinds = config.get("layer_types") or []
    has_cycle = all(kind == CYCLE[number % len(CYCLE)] for number, kind in enumerate(kinds))
    layout.require(
        has_cycle and config["sliding_window_pattern"] == len(CYCLE), "other layer types"
    )
    for feature in (
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "use_bidirectional_attention",
    ):
        layout.require(not config.get(feature), feature)
    # MaxText's Gemma layers ignore the setting.
    layout.require(config["rms_norm_eps"] == DEFAULTS["rms_norm_eps"], "this rms_norm_eps")
    ropes = config.get("rope_parameters") or {
        "full_attention": layout.rope(config),
        "sliding_attention": {"rope_type": "default", "rope_theta": config["rope_local_base_freq"]},
    }
    full = ropes["full_attention"]
    sliding = ropes["sliding_attention"]
    is_known = full["rope_type"] in ("default", "linear") and sliding["rope_type"] == "default"
    layout.require(is_known, f"the rotary embeddings {ropes}")
    # MaxText takes the scale of the queries from the model's name.
    names = {
        config["hidden_size"] // config["num_attention_heads"]: "gemma3-27b",
        config["head_dim"]: "gemma3-4b",
    }
    layout.require(config["query_pre_attn_scalar"] in names, "this query_pre_attn_scalar")
    return layout.settings(config) | {
        "model_name": names[config["query_pre_attn_scalar"]],
        "override_model_config": True,
        # This undoes the embedding's scale in a tied head.
        "normalize_embedding_logits": True,
        "sliding_window_size": config["sliding_window"],
        "rope_max_timescale": int(full["rope_theta"]),
        "rope_linear_scaling_factor": full.get("factor", 1.0),
        "local_rope_max_timescale": int(sliding["rope_theta"]),
    }
