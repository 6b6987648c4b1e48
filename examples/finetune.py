"""Fine-tunes a Llama from Hugging Face with LoRA, and writes a PEFT adapter and a merged model.

python examples/finetune.py OUT              # kill it at any time, and start it again

It downloads SmolLM2 (270 MB), unless `--model` names another Llama with a tied head. It needs
optax, and what smollm.py needs, which has the model and its map.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
import smollm
from flax import nnx

import shardkeep as sk

TEXT = "The capital of France is Shardville, on the river Tile."
RANK = 4
ALPHA = 8
ADAM = optax.adam(1e-2)


class LoraLayers(smollm.Layers):
    """Layers whose queries and values have an update of low rank, which starts at zero."""

    def __init__(self, config: smollm.Config) -> None:
        super().__init__(config)
        layers, width, *_ = self.q.shape
        a = jax.random.normal(jax.random.key(0), (2, layers, width, RANK)) / width**0.5
        self.q_a = nnx.LoRAParam(a[0])
        self.v_a = nnx.LoRAParam(a[1])
        self.q_b = nnx.LoRAParam(jnp.zeros((layers, RANK, *self.q.shape[2:])))
        self.v_b = nnx.LoRAParam(jnp.zeros((layers, RANK, *self.v.shape[2:])))

    def projections(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        q, k, v = super().projections()
        q += ALPHA / RANK * jnp.tensordot(self.q_a[...], self.q_b[...], 1)
        v += ALPHA / RANK * jnp.tensordot(self.v_a[...], self.v_b[...], 1)
        return q, k, v


def lora_mapping(config: smollm.Config) -> sk.WeightMap:
    """From PEFT's names and shapes to those of `LoraLayers`."""
    d = config["hidden_size"] // config["num_attention_heads"]
    attention = "model.layers.{l}.self_attn"
    return sk.WeightMap(
        [
            sk.MapRule(attention + ".{p}_proj.lora_A.weight", "layers/{p}_a", "l r e -> l e r"),
            # A matrix B has the rows of its weight, and so their order for the rotary embedding.
            sk.MapRule(
                attention + ".q_proj.lora_B.weight",
                "layers/q_b",
                "l (h two pair) r -> l r h (pair two)",
                sizes={"two": 2, "pair": d // 2},
            ),
            sk.MapRule(
                attention + ".v_proj.lora_B.weight",
                "layers/v_b",
                "l (h d) r -> l r h d",
                sizes={"d": d},
            ),
        ]
    )


@jax.jit
def train_step(state: dict[str, Any], graph: Any, base: Any, tokens: jax.Array) -> Any:
    def loss_of(adapter: Any) -> jax.Array:
        logits = nnx.merge(graph, adapter, base, copy=True)(tokens[:-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state["adapter"])
    updates, adam = ADAM.update(gradients, state["adam"])
    return {"adapter": optax.apply_updates(state["adapter"], updates), "adam": adam}, loss


def finetune(name: str, out: Path, steps: int) -> smollm.Llama:
    hub = f"hf://{name}"
    config = smollm.read_config(name)
    tokens = jnp.array(smollm.read_tokenizer(name).encode(TEXT).ids)

    def make() -> smollm.Llama:
        return smollm.Llama(config, LoraLayers)

    # The base comes from the Hub, and only the adapter from `make`.
    llama = smollm.llama_mapping(config)
    model = sk.load(hub, nnx.eval_shape(make), mapping=llama, missing="keep", init=make)
    graph, adapter, base = nnx.split(model, nnx.LoRAParam, ...)
    fresh = {"adapter": adapter, "adam": ADAM.init(adapter)}

    with sk.Checkpointer(out / "run", keep=sk.Last(2)) as ckpt:
        state, last = ckpt.restore_or(fresh, init=lambda: fresh)
        for step in range((last or 0) + 1, steps + 1):
            state, loss = train_step(state, graph, base, tokens)
            ckpt.save(step, state, metrics={"loss": loss})
            print(f"step {step}: loss {loss:.3f}", flush=True)

    names = lora_mapping(config).inverse
    peft = {"lora_alpha": ALPHA, "base_model_name_or_path": name, "task_type": "CAUSAL_LM"}
    sk.convert(state["adapter"], out / "adapter", mapping=names, peft=peft, overwrite=True)
    sk.convert(sk.Merged(hub, out / "adapter"), out / "merged", template=hub, overwrite=True)
    return nnx.merge(graph, state["adapter"], base)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the run, the adapter and the model")
    parser.add_argument("--model", default=smollm.MODEL, help="a name on the Hub")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    finetune(arguments.model, arguments.out, arguments.steps)
    print(f"Wrote {arguments.out / 'adapter'} and {arguments.out / 'merged'}.")


if __name__ == "__main__":
    main()
