"""Loads SmolLM2 from Hugging Face into a scanned, sharded Llama, runs it, and exports it again.

Downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB). Needs flax, huggingface_hub, safetensors
and tokenizers 1.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import shardkeep as sk
from shardkeep.sharding import FSDPShardingRule

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
NEW_TOKENS = 12
Config = dict[str, Any]


def read_config(model: str) -> Config:
    config: Config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    return config


def read_tokenizer(model: str) -> Any:
    return Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).compile()


def llama_mapping(config: Config) -> sk.WeightMap:
    """From the names and shapes of Hugging Face's Llama to those of `Llama` below."""
    d = config["hidden_size"] // config["num_attention_heads"]

    def layers(source: str, target: str, axes: str, **sizes: int) -> sk.MapRule:
        return sk.MapRule(
            f"model.layers.{{l}}.{source}.weight", f"layers/{target}", axes, sizes=sizes
        )

    # Hugging Face rotates each head's first half against its second, and this model neighbours.
    rotary = "l (h two r) e -> l e h (r two)"
    return sk.WeightMap(
        [
            sk.MapRule("model.embed_tokens.weight", "embed"),
            sk.MapRule("model.norm.weight", "norm"),
            layers("input_layernorm", "attention_norm", "l e -> l e"),
            layers("self_attn.q_proj", "q", rotary, two=2, r=d // 2),
            layers("self_attn.k_proj", "k", rotary, two=2, r=d // 2),
            layers("self_attn.v_proj", "v", "l (h d) e -> l e h d", d=d),
            layers("self_attn.o_proj", "o", "l e (h d) -> l h d e", d=d),
            layers("post_attention_layernorm", "mlp_norm", "l e -> l e"),
            sk.MapRule(
                ["model.layers.{l}.mlp.gate_proj.weight", "model.layers.{l}.mlp.up_proj.weight"],
                "layers/wi",
                "l f e -> l e f",
                join="f",
            ),
            layers("mlp.down_proj", "wo", "l e f -> l f e"),
        ]
    )


def parameter(*shape: int) -> nnx.Param[jax.Array]:
    return nnx.Param(jnp.zeros(shape, jnp.bfloat16))


def rms_norm(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * scale


def rotate(x: jax.Array, theta: float) -> jax.Array:
    """The rotary embedding of `x[token, head, d]`, on pairs of neighbours."""
    tokens, _, d = x.shape
    angles = jnp.arange(tokens)[:, None, None] * theta ** (-jnp.arange(0, d, 2) / d)
    turned = jax.lax.complex(x[..., 0::2], x[..., 1::2]) * jnp.exp(1j * angles)
    return jnp.stack([turned.real, turned.imag], axis=-1).reshape(x.shape)


class Layers(nnx.Module):
    """All layers, stacked along the first axis. `nnx.scan` calls it with one at a time."""

    def __init__(self, config: Config) -> None:
        n, e, f = config["num_hidden_layers"], config["hidden_size"], config["intermediate_size"]
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        d = e // heads
        self.epsilon, self.theta = config["rms_norm_eps"], float(config["rope_theta"])
        self.attention_norm, self.mlp_norm = parameter(n, e), parameter(n, e)
        self.q, self.o = parameter(n, e, heads, d), parameter(n, heads, d, e)
        self.k, self.v = parameter(n, e, kv_heads, d), parameter(n, e, kv_heads, d)
        self.wi, self.wo = parameter(n, e, 2 * f), parameter(n, f, e)

    def projections(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.q[...], self.k[...], self.v[...]

    def __call__(self, x: jax.Array) -> jax.Array:
        y = rms_norm(x, self.attention_norm[...], self.epsilon)
        q, k, v = (jnp.einsum("te,ehd->thd", y, w) for w in self.projections())
        q, k = rotate(q, self.theta), rotate(k, self.theta)
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += jnp.einsum("thd,hde->te", y, self.o[...])
        gate, up = jnp.split(rms_norm(x, self.mlp_norm[...], self.epsilon) @ self.wi[...], 2, -1)
        return x + (jax.nn.silu(gate) * up) @ self.wo[...]


class Llama(nnx.Module):
    def __init__(self, config: Config, layers: type[Layers] = Layers) -> None:
        self.embed = parameter(config["vocab_size"], config["hidden_size"])
        self.layers = layers(config)
        self.norm = parameter(config["hidden_size"])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """For each token, the logits of the next."""
        run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        x = run(self.embed[...][tokens].astype(jnp.float32), self.layers)
        return rms_norm(x, self.norm[...], self.layers.epsilon) @ self.embed[...].T


def generate(model: Llama, prompt: list[int]) -> list[int]:
    tokens = np.array(prompt + [0] * NEW_TOKENS)
    next_token = nnx.jit(lambda model, tokens, position: model(tokens)[position].argmax())
    for position in range(len(prompt), len(tokens)):
        tokens[position] = next_token(model, tokens, position - 1)
    return [int(token) for token in tokens]


def tensors(file: str) -> dict[str, Any]:
    """As the safetensors library reads them."""
    found = load_file(file)
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in found.items()}


def main() -> None:
    hub = f"hf://{MODEL}"
    config = read_config(MODEL)
    mapping = llama_mapping(config)
    mesh = jax.sharding.Mesh(jax.devices(), ("fsdp",))

    graph, abstract = nnx.split(nnx.eval_shape(lambda: Llama(config)))
    rule = FSDPShardingRule("fsdp", mesh.size)
    params = sk.load(hub, nnx.to_pure_dict(abstract), mapping=mapping, sharding=rule, mesh=mesh)
    q = params["layers"]["q"]
    print(f"Loaded {MODEL} with {len(mapping.rules)} rules. layers/q: {q.shape}, {q.sharding.spec}")

    tokenizer = read_tokenizer(MODEL)
    print(tokenizer.decode(generate(nnx.merge(graph, params), tokenizer.encode(PROMPT).ids)))

    with tempfile.TemporaryDirectory() as export:
        sk.convert(params, export, template=hub, mapping=mapping.inverse)
        exported = tensors(f"{export}/model.safetensors")
    if exported != tensors(hf_hub_download(MODEL, "model.safetensors")):
        sys.exit("The export differs from the original.")
    print(f"Exported {len(exported)} tensors, each bit for bit the original's.")


if __name__ == "__main__":
    main()
