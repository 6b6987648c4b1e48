"""The dense models of Qwen 2, 2.5 and 3 in MaxText's layout."""

import layout

from shardkeep import MapRule


def rules(config: layout.Config, scan_layers: bool) -> list[MapRule]:
    layer = [*layout.attention(config), *layout.mlp(), *layout.layer_norms()]
    layer += biases(config) if config["model_type"] == "qwen2" else layout.head_norms()
    layers = [layout.in_all_layers(rule, scan_layers) for rule in layer]
    return layout.outside_layers(config) + layers


def biases(config: layout.Config) -> list[MapRule]:
    sizes = {"d": layout.head_width(config)}
    return [
        MapRule(
            f"self_attn.{source}.bias", f"self_attention/{target}/bias", "(h d) -> h d", sizes=sizes
        )
        for source, target in [("q_proj", "query"), ("k_proj", "key"), ("v_proj", "value")]
    ]


def settings(config: layout.Config) -> layout.Settings:
    rope = layout.rope(config)
    layout.require(rope["rope_type"] == "default", f"the rotary embedding {rope}")
    layout.require(not config.get("use_sliding_window"), "a sliding window")
    return layout.settings(config) | {
        "decoder_block": config["model_type"],
        "attention_bias": config["model_type"] == "qwen2",
        "use_qk_norm": config["model_type"] == "qwen3",
        "rope_max_timescale": int(rope["rope_theta"]),
    }
