"""Llama 2, 3, 3.1 and 3.3, and models of their form such as SmolLM2, in MaxText's layout."""

from dataclasses import replace

import layout

from shardkeep import MapRule

# MaxText has these numbers of Llama 3.1's rotary embedding built in. Llama 3.2's differ.
LLAMA_3_1_ROPE = {
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}


def rules(config: layout.Config, scan_layers: bool) -> list[MapRule]:
    width = layout.head_width(config)
    query, key, value, out = layout.attention(config)
    if layout.rope(config)["rope_type"] == "llama3":
        # transformers rotates a head's two halves, and MaxText's Llama 3.1 its neighbours.
        pairs = {"axes": "(h two r) e -> e h (r two)", "sizes": {"two": 2, "r": width // 2}}
        query = replace(query, **pairs)
        key = replace(key, **pairs)
    # MaxText's Llama does not scale the attention's logits, so the query does.
    query = replace(query, scale=width**-0.5)
    layer = [query, key, value, out, *layout.mlp(), *layout.layer_norms()]
    return [
        *layout.outside_layers(config),
        *(layout.in_all_layers(rule, scan_layers) for rule in layer),
        # Older files have this table, which neither library reads.
        MapRule("model.layers.{l}.self_attn.rotary_emb.inv_freq", "unused/inv_freq", optional=True),
    ]


def settings(config: layout.Config) -> layout.Settings:
    rope = layout.rope(config)
    is_3_1 = rope["rope_type"] == "llama3" and LLAMA_3_1_ROPE.items() <= rope.items()
    layout.require(is_3_1 or rope["rope_type"] == "default", f"the rotary embedding {rope}")
    return layout.settings(config) | {
        "decoder_block": "llama2",
        "rope_type": "llama3.1" if is_3_1 else "default",
        "rope_max_timescale": int(rope["rope_theta"]),
    }
