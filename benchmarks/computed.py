"""The benchmark of `computed.yaml`: means, merges and dequantising, each beside plain loads."""

import dataclasses
import pathlib

import numpy as np

import shardkeep as sk
from shardkeep import bench
from tests.support import computed
from tests.support.computed import BF16, assert_within_ulp, wide
from tests.support.oracle import weights

CHECKED = "model.layers.0.mlp.up_proj.weight"


@dataclasses.dataclass(frozen=True)
class Options(bench.Options):
    """The model has the shapes of SmolLM2-135M, and random values."""

    layers: int = 30
    vocabulary: int = 49152
    steps: int = 4
    rank: int = 16


def projections(options):
    shapes = {f"self_attn.{name}": (576, 576) for name in "qo"}
    shapes |= {f"self_attn.{name}": (192, 576) for name in "kv"}
    shapes |= {"mlp.gate": (1536, 576), "mlp.up": (1536, 576), "mlp.down": (576, 1536)}
    layers = range(options.layers)
    return {f"model.layers.{i}.{name}_proj": shapes[name] for i in layers for name in shapes}


def model(options, seed=0):
    shapes = {f"{module}.weight": shape for module, shape in projections(options).items()}
    shapes["model.embed_tokens.weight"] = (options.vocabulary, 576)
    for name in "input_layernorm", "post_attention_layernorm":
        shapes |= {f"model.layers.{i}.{name}.weight": (576,) for i in range(options.layers)}
    by_shape = {shape: weights(shape, BF16, seed) for shape in set(shapes.values())}
    return {name: by_shape[shape] for name, shape in shapes.items()}


def compare(metrics, name, plain, source, exact):
    """Times loads of each of `plain` and of `source`, after one that warms up and is checked."""
    assert_within_ulp(sk.load(source, dtype=BF16)[CHECKED], exact, BF16)
    for label, paths in {f"plain, beside {name}": plain, name: [source]}.items():
        with metrics.measure(label):
            for path in paths:
                sk.load(path, dtype=BF16)


@bench.benchmark(Options)
def mean(context, metrics):
    paths = [pathlib.Path(context.path) / str(step) for step in range(context.options.steps)]
    checked = []
    for step, path in enumerate(paths):
        state = model(context.options, seed=step)
        checked.append(wide(state[CHECKED]))
        sk.save(path, state)
        # A save bypasses the page cache, and so does a load of what is not in it.
        for file in path.iterdir():
            file.read_bytes()
    compare(metrics, "mean", paths, sk.Average(paths), np.mean(checked, axis=0))


@bench.benchmark(Options)
def merge_and_dequantise(context, metrics):
    options = context.options
    folder = pathlib.Path(context.path)
    tensors = model(options)
    base = computed.write_model(folder / "base", tensors)
    modules = projections(options)
    by_shape = {shape: computed.quantised(shape, (128, 128)) for shape in set(modules.values())}
    updates = {}
    quantised = dict(tensors)
    for module, shape in modules.items():
        updates |= computed.lora(module, *shape, options.rank)[0]
        quantised[f"{module}.weight"], quantised[f"{module}.weight_scale_inv"], _ = by_shape[shape]

    shape = tensors[CHECKED].shape
    config = {"r": options.rank, "lora_alpha": options.rank}
    adapter = computed.write_adapter(folder / "adapter", updates, **config)
    exact = wide(tensors[CHECKED]) + computed.lora("", *shape, options.rank)[1]
    compare(metrics, "merged", [base], sk.Merged(base, adapter), exact)
    fp8 = computed.write_model(folder / "fp8", quantised)
    compare(metrics, "dequantised", [base], fp8, by_shape[shape][2])
