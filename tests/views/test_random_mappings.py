"""Seeded random patterns, shardings and formats, against einops and NumPy."""

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import shardkeep as sk
from tests.support.oracle import abstract, assert_bits, sharded
from tests.views.cases import random_model

pytestmark = pytest.mark.slow


DTYPES = [np.uint8, ml_dtypes.bfloat16, np.float32, np.complex64, np.int16]
FORMATS = ["shardkeep", "safetensors", "orbax", "npz"]


def assert_all(got, want):
    assert sorted(got) == sorted(want)
    for name, leaf in want.items():
        assert_bits(got[name], leaf)


def random_sharding(random, shape):
    spec = [[] for _ in shape]
    for name in "xyz":
        fitting = [i for i, n in enumerate(shape) if n % 2 ** (len(spec[i]) + 1) == 0]
        if fitting and random.random() < 0.8:
            spec[random.choice(fitting)].append(name)
    return sharded([tuple(names) or None for names in spec], (2, 2, 2))


def on_devices(random, leaves):
    return {name: jax.device_put(x, random_sharding(random, x.shape)) for name, x in leaves.items()}


def write(format, folder, leaves, random):
    """Each format by its own library. Those that can are cut into shards."""
    if format == "shardkeep":
        sk.save(folder, on_devices(random, leaves))
    elif format == "orbax":
        ocp.PyTreeCheckpointer().save(folder, on_devices(random, leaves))
    elif format == "npz":
        # Column-major and compressed, so that blocks arrive as a stream of slabs in another order.
        np.savez_compressed(folder, **{k: np.array(x, order="F") for k, x in leaves.items()})
        return folder.with_suffix(".npz")
    else:
        folder.mkdir()
        safetensors.numpy.save_file(leaves, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("format", FORMATS)
def test_any_rule_loads_from_any_format_onto_any_sharding(path, format):
    first = 100 * FORMATS.index(format)
    random = np.random.default_rng(first)
    dtypes = [np.uint8, np.float16, np.float32, np.complex64] if format == "npz" else DTYPES
    seeds = range(first, first + (15 if format == "orbax" else 60))
    mapping, sources, targets = random_model(seeds, dtypes)
    stored = write(format, path, sources, random)

    assert_all(sk.load(stored, mapping=mapping), targets)
    like = {name: abstract(x, random_sharding(random, x.shape)) for name, x in targets.items()}
    assert_all(sk.load(stored, like, mapping=mapping), targets)


def test_any_slice_of_an_open_view_is_numpys(path):
    random = np.random.default_rng(1)
    mapping, sources, targets = random_model(range(400, 460), [*DTYPES, np.complex128, np.int64])
    sk.save(path, sources)
    opened = sk.open(path, mapping=mapping)

    def pick(length):
        if random.random() < 0.25:
            return int(random.integers(-length, length))
        start, stop = sorted(random.integers(0, length + 1, 2))
        return random.choice([slice(start, stop + 1), slice(start, None, 2), slice(stop, None, -3)])

    assert sorted(opened) == sorted(targets)
    for name, leaf in targets.items():
        index = tuple(map(pick, leaf.shape))
        assert_bits(opened[name][index], leaf[index])


@pytest.mark.parametrize("to", ["shardkeep", "safetensors", "orbax"])
def test_the_inverse_gives_back_the_same_bits(tmp_path, to):
    random = np.random.default_rng(2)
    mapping, sources, targets = random_model(range(500, 540), DTYPES)
    sk.convert(on_devices(random, targets), tmp_path / "back", to=to, mapping=mapping.inverse)
    assert_all(sk.load(tmp_path / "back"), sources)

    sk.convert(tmp_path / "back", tmp_path / "forth.safetensors", mapping=mapping)
    assert_all(safetensors.numpy.load_file(tmp_path / "forth.safetensors"), targets)


def test_casts_and_padding_follow_the_mapping(path):
    mapping, sources, targets = random_model(range(600, 640), [np.uint8, np.int16])
    sk.save(path, sources)
    like = {name: np.empty([n + 1 for n in x.shape], np.float32) for name, x in targets.items()}
    padded = {
        name: np.pad(x.astype(np.float32), (0, 1)) if x.ndim else x.astype(np.float32)
        for name, x in targets.items()
    }
    assert_all(sk.load(path, like, mapping=mapping, resize=True), padded)
