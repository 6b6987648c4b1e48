"""Writes a tiny random model of each family into the given folder, with its logits beside it."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

# No two lengths are equal, and no square root of one is a power of two.
SIZES = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "vocab_size": 96,
    "rms_norm_eps": 9e-5,
}
ROPE = {"rope_type": "default", "rope_theta": 300}
LLAMA_3_1_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
GEMMA = SIZES | {
    # The embedding is scaled by the square root of this. MaxText rounds a tied head to bfloat16, so
    # any other scale than a power of two moves the logits by about 0.01.
    "hidden_size": 64,
    "rms_norm_eps": 1e-6,
    # Two cycles of six layers, and one more.
    "num_hidden_layers": 13,
    "sliding_window": 5,
    "query_pre_attn_scalar": 12,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 2000, "factor": 8.0},
        "sliding_attention": ROPE,
    },
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}
CONFIGS = {
    "llama2": transformers.LlamaConfig(**SIZES, rope_parameters=ROPE, tie_word_embeddings=True),
    "llama3.1": transformers.LlamaConfig(
        **SIZES, rope_parameters=LLAMA_3_1_ROPE, max_position_embeddings=131_072
    ),
    "qwen2": transformers.Qwen2Config(**SIZES, rope_parameters=ROPE),
    "qwen3": transformers.Qwen3Config(**SIZES, rope_parameters=ROPE, tie_word_embeddings=True),
    "gemma3": transformers.Gemma3TextConfig(**GEMMA),
    "gemma3-vision": transformers.Gemma3Config(
        text_config=GEMMA | {"num_hidden_layers": 1, "query_pre_attn_scalar": 16},
        vision_config=VISION,
        mm_tokens_per_image=4,
    ),
}


def add_tensors(file, make):
    tensors = load_file(file)
    save_file(tensors | make(tensors), file, {"format": "pt"})


def main(folder):
    torch.manual_seed(0)
    tokens = torch.randint(3, SIZES["vocab_size"], (2, 16))
    np.save(folder / "tokens.npy", tokens.numpy())
    for name, config in CONFIGS.items():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        with torch.no_grad():
            # Fresh norms and biases are constant, and would hide a wrong rule.
            for weight_name, weight in model.named_parameters():
                mean = 1.0 if "norm" in weight_name and "gemma" not in name else 0.0
                weight.copy_(torch.normal(mean, 0.2, weight.shape).bfloat16())
            np.save(folder / f"{name}.npy", model(input_ids=tokens).logits.numpy())
        model.bfloat16().save_pretrained(folder / name)

    # What published files of these two have besides.
    tables = [f"model.layers.{layer}.self_attn.rotary_emb.inv_freq" for layer in range(3)]
    add_tensors(folder / "llama2/model.safetensors", lambda _: {t: torch.ones(6) for t in tables})
    add_tensors(
        folder / "qwen3/model.safetensors",
        lambda tensors: {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()},
    )


main(Path(sys.argv[1]))
