"""A random Llama of a few kilobytes, which stands for SmolLM2 on the Hub on loopback."""

import json

import ml_dtypes
import numpy as np
import safetensors.numpy

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 36,
    "intermediate_size": 48,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100_000,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "vocab_size": 128,
}
_LAYER = {
    "input_layernorm": (36,),
    "self_attn.q_proj": (36, 36),
    "self_attn.k_proj": (12, 36),
    "self_attn.v_proj": (12, 36),
    "self_attn.o_proj": (36, 36),
    "post_attention_layernorm": (36,),
    "mlp.gate_proj": (48, 36),
    "mlp.up_proj": (48, 36),
    "mlp.down_proj": (36, 48),
}


def tensors():
    shapes = {"embed_tokens": (128, 36), "norm": (36,)}
    for layer in range(CONFIG["num_hidden_layers"]):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in _LAYER.items()}
    random = np.random.default_rng(0)
    return {
        f"model.{name}.weight": random.normal(len(shape) == 1, 0.2, shape).astype(
            ml_dtypes.bfloat16
        )
        for name, shape in shapes.items()
    }


def publish(hub):
    # Each ASCII character is a token.
    model = {"type": "BPE", "vocab": {chr(code): code for code in range(128)}, "merges": []}
    files = {
        "config.json": json.dumps(CONFIG).encode(),
        "tokenizer.json": json.dumps({"version": "1.0", "model": model}).encode(),
        "model.safetensors": safetensors.numpy.save(tensors()),
    }
    hub.publish(NAME, files)
