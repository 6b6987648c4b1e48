"""Trains SmolLM2 with Adam on float32 masters, and publishes each step in bfloat16.

It prints the share of the bfloat16 values that each step changes, which NumPy counts, and the bytes
that the publisher wrote. The loss is that of the next token, on a new stretch of the manual at each
step. It needs what examples/finetune.py needs, and 5 GiB of memory. Run it with
`PYTHONPATH=examples`.
"""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import smollm
from flax import nnx

import shardkeep as sk


def bits(tree):
    leaves = jax.tree.leaves(tree)
    return [np.asarray(leaf).astype(jnp.bfloat16).view(np.uint16) for leaf in leaves]


def count_differences(first, second):
    return sum(np.count_nonzero(a != b) for a, b in zip(first, second, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rate", type=float, default=1e-6)
    parser.add_argument("--tokens", type=int, default=32, help="in each step's one sequence")
    options = parser.parse_args()

    config = smollm.read_config(smollm.MODEL)
    graph, abstract = nnx.split(nnx.eval_shape(lambda: smollm.Llama(config)))
    like = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.float32), nnx.to_pure_dict(abstract)
    )
    params = sk.load(f"hf://{smollm.MODEL}", like, mapping=smollm.llama_mapping(config))
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    text = smollm.read_tokenizer(smollm.MODEL).encode("".join(page.read_text() for page in pages))
    batches = np.resize(text.ids, (options.steps, options.tokens + 1))
    adam = optax.adam(options.rate)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params, moments, tokens):
        def loss(params):
            logits = nnx.merge(graph, params)(tokens[:-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()

        updates, moments = adam.update(jax.grad(loss)(params), moments)
        return optax.apply_updates(params, updates), moments

    moments = adam.init(params)
    before = bits(params)
    values = sum(leaf.size for leaf in before)
    rows = []
    with (
        tempfile.TemporaryDirectory() as folder,
        sk.Publisher(folder, dtype=jnp.bfloat16) as out,
        sk.Subscriber(folder) as feed,
    ):
        full = out.publish(0, params).result()
        print(f"{values} values in {full.nbytes} bytes. The full version has {full.written_bytes}.")
        print("| Step | Changed | Bytes | For each changed value | Weights over bytes |")
        print("|---|---|---|---|---|")

        def show(name, changed, written):
            shares = f"{written / changed:.2f} | {full.nbytes / written:.0f}"
            print(f"| {name} | {changed / values:.2%} | {written:.0f} | {shares} |", flush=True)

        for step, tokens in enumerate(batches, 1):
            params, moments = train_step(params, moments, tokens)
            written = out.publish(step, params).result().written_bytes
            after = bits(params)
            rows.append((count_differences(before, after), written))
            show(step, *rows[-1])
            before = after
        show("Mean", *map(statistics.fmean, zip(*rows, strict=True)))
        sampled, _ = feed.update(at_least=options.steps)
    assert count_differences(bits(sampled), before) == 0, "the sampler has other weights"


if __name__ == "__main__":
    main()
