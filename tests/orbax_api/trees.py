"""Random trees and targets, and comparisons of what Orbax and Shardkeep make of them."""

import collections
import dataclasses
import math
import os
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

Pair = collections.namedtuple("Pair", "first second")
Nothing = collections.namedtuple("Nothing", "")
DTYPES = [
    "float32",
    "float32",
    "bfloat16",
    "float16",
    "int32",
    "uint8",
    "int8",
    "bool",
    "complex64",
]
WIDE_DTYPES = ["float64", "int64", "uint64"]
SHAPES = [(), (1,), (8,), (3,), (8, 8), (16, 3), (2, 8, 5)]
NAMES = ["a", "b", "w", "0", "10", "2", "layer_1", "with space", "é", "value", "x-y"]
ERRORS = [FileNotFoundError, FileExistsError, KeyError, IndexError, ValueError, TypeError]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    bias: object


@jax.tree_util.register_pytree_node_class
class Unnamed:
    """A node whose children have only positions."""

    def __init__(self, *children):
        self.children = children

    def tree_flatten(self):
        return self.children, None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def seeds(default):
    """`SHARDKEEP_ORBAX_SEEDS` is a number of seeds, or a range such as `100:200`."""
    return range(*map(int, os.environ.get("SHARDKEEP_ORBAX_SEEDS", str(default)).split(":")))


def random_sharding(rng, shape):
    """A sharding that fits `shape`. In a job of several processes, it spans them all."""
    devices = np.array(jax.devices())
    if jax.process_count() == 1 and rng.random() < 0.25:
        return jax.sharding.make_single_device_sharding(rng.choice(jax.devices()))
    mesh = jax.sharding.Mesh(rng.choice([devices, devices[::-1]]).reshape(2, -1), ("x", "y"))
    free, spec = ["x", "y"], []
    for size in shape:
        axes = tuple(rng.sample(free, rng.randint(0, len(free))))
        if size % math.prod(mesh.shape[axis] for axis in axes):
            axes = ()
        free = [axis for axis in free if axis not in axes]
        spec.append(axes or None)
    return jax.NamedSharding(mesh, jax.P(*spec))


def random_values(rng, shape, dtype):
    """Small numbers, so that every cast of them is defined."""
    numbers = np.random.default_rng(rng.getrandbits(32)).uniform(0, 100, shape)
    return np.asarray(numbers > 50 if dtype == "bool" else numbers).astype(jnp.dtype(dtype))


def on_devices(rng, values):
    sharding = random_sharding(rng, values.shape)
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def random_leaf(rng, strings=True):
    kind, shape = rng.random(), rng.choice(SHAPES)
    if kind < 0.45:
        return on_devices(rng, random_values(rng, shape, rng.choice(DTYPES)))
    if kind < 0.65:
        return random_values(rng, shape, rng.choice(DTYPES + WIDE_DTYPES))
    if kind < 0.7:
        replicated = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "all"), jax.P())
        whole = random_values(rng, rng.choice([(2,), (3, 2)]), "uint32")
        return jax.random.wrap_key_data(
            jax.make_array_from_callback(whole.shape, replicated, whole.__getitem__)
        )
    if kind < 0.8 and strings:
        return rng.choice(["", "text", 'é "quoted"\n'])
    return rng.choice([0, 7, 99, 0.5, 3.0, True, np.float32(1.5), np.int16(3), np.float64(2.25)])


def random_tree(rng, *, strings=True, depth=3):
    """A container with at least one leaf. Every process that has the same `rng` gets the same."""

    def child(is_first):
        kind = rng.random()
        if kind < 0.15 and not is_first:
            return rng.choice([None, None, {}, [], (), Nothing()])
        if kind < 0.5 and depth > 1:
            return random_tree(rng, strings=strings, depth=depth - 1)
        return random_leaf(rng, strings)

    children = [child(index == 0) for index in range(rng.randint(2, 3))]
    rng.shuffle(children)
    form = rng.choice(["dict"] * 5 + ["numbered", "ordered", list, tuple, Pair, Layer, Unnamed])
    if form in (Pair, Layer):
        first, *rest = children
        return form(first, rest[0] if len(rest) == 1 else rest)
    if form in (list, tuple):
        return form(children)
    if form is Unnamed:
        return Unnamed(*children)
    keys = rng.sample(range(12) if form == "numbered" else NAMES, len(children))
    return (collections.OrderedDict if form == "ordered" else dict)(
        zip(keys, children, strict=True)
    )


def is_key(leaf):
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def random_dtype(rng, leaf):
    """Mostly None. Complex numbers and keys are never cast."""
    if rng.random() < 0.7 or is_key(leaf) or getattr(leaf, "dtype", None) == np.complex64:
        return None
    return jnp.dtype(rng.choice(["float32", "bfloat16", "int32", "float64"]))


def random_shape(rng, shape):
    """Mostly `shape`."""
    if rng.random() < 0.95:
        return shape
    return tuple(rng.choice([size, 2 * size, max(1, size // 2)]) for size in shape)


def random_target(rng, tree):
    """`tree` with some arrays abstract, and of other dtypes, shapes and shardings."""

    def change(leaf):
        if isinstance(leaf, np.generic):
            return rng.choice([leaf.item(), np.asarray(leaf)])
        if not hasattr(leaf, "shape") or rng.random() < 0.25:
            return leaf
        shape = leaf.shape if is_key(leaf) else random_shape(rng, leaf.shape)
        dtype = random_dtype(rng, leaf) or leaf.dtype
        if rng.random() < 0.15 and not is_key(leaf):
            return np.zeros(shape, dtype)
        sharding = random_sharding(rng, shape) if rng.random() < 0.8 else None
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    return jax.tree.map(change, tree)


def misshape(rng, tree):
    """`tree` with one change to the structure of a dict or a list in it, if it has any."""
    if type(tree) not in (dict, list) or not tree:
        return tree
    tree = type(tree)(tree)
    key = rng.choice(list(tree) if type(tree) is dict else range(len(tree)))
    change = rng.choice(["deeper", "deeper", "drop", "add", "none", "wrap"])
    if change == "deeper":
        tree[key] = misshape(rng, tree[key])
    elif change == "drop" and len(tree) > 1:
        del tree[key]
    elif change == "add" and type(tree) is dict:
        tree[99 if isinstance(key, int) else "added"] = rng.choice([5, np.ones(2), {"deep": 1.0}])
    elif change == "none":
        tree[key] = None
    elif change == "wrap":
        tree[key] = {"inner": tree[key]}
    return tree


def placement(sharding, shape):
    """Text that is equal for two spellings of one sharding, such as `P()` and `P(None)`."""
    if isinstance(sharding, jax.NamedSharding):
        return str((sharding.mesh, sharding.devices_indices_map(shape)))
    return str(sharding)


def describe(value):
    """Plain data that is equal for two results only if a program could not tell them apart."""
    name = type(value).__name__
    if isinstance(value, jax.Array) and is_key(value):
        return "keys", str(value.dtype), describe(jax.random.key_data(value))
    if isinstance(value, jax.Array):
        shards = [
            (shard.device.id, str(shard.index), np.asarray(shard.data).tobytes())
            for shard in value.addressable_shards
        ]
        kind = type(value.sharding).__name__
        return "jax", str(value.dtype), value.shape, value.weak_type, kind, sorted(shards)
    if isinstance(value, np.ndarray | np.generic):
        return name, str(value.dtype), value.shape, value.tobytes()
    if name in ("ArrayMetadata", "ScalarMetadata"):
        sharding = value.sharding and value.sharding.to_jax_sharding()
        return name, value.name, value.shape, str(value.dtype), placement(sharding, value.shape)
    if name == "StringMetadata":
        return name, value.name
    if name == "StepMetadata":
        parts = value.item_handlers, value.item_metadata, value.custom_metadata, value.metrics
        return name, describe(parts), bool(value.commit_timestamp_nsecs)
    if "TreeMetadata" in name:
        return "TreeMetadata", describe(value.tree), describe(value.custom_metadata)
    if isinstance(value, Mapping) and name.startswith("Composite"):
        return "Composite", {key: describe(item) for key, item in value.items()}
    if isinstance(value, Mapping):
        return name, [(repr(key), describe(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return name, [describe(item) for item in value]
    if isinstance(value, Layer | Unnamed):
        return name, describe(list(vars(value).values()))
    return name, repr(value)


def assert_same(got, want):
    """Containers, types, dtypes, shardings and bits."""
    assert describe(got) == describe(want)


def refuses_to_change_a_value(error):
    """Whether it rightly refuses a cast that Orbax makes in silence, with NumPy as the judge."""
    if found := re.search(r"is (\S+), which the target's int cannot hold", str(error)):
        return not float(found[1]).is_integer()
    cast = r"the (\w+) value (\S+) (does not fit|would be rounded to) (\w+)"
    if not (found := re.search(cast, str(error))):
        return False
    source, text, verb, target = found.groups()
    # A float is rounded as asked, unless it is JAX that narrows it for want of x64.
    if verb != "does not fit" and (source, target) != ("float64", "float32"):
        return False
    value = np.array(float(text)).astype(jnp.dtype(source))
    return float(value.astype(jnp.dtype(target))) != float(value)


class Outcome:
    """What a call returned, as `describe` has it, or the error that it raised."""

    def __init__(self, value=None, error=None):
        self.value, self.error = value, error

    def __repr__(self):
        return f"raised {self.error!r}" if self.error else f"returned {self.value!r}"

    def assert_agrees_with(self, orbax, note=""):
        """Shardkeep's error must be of the built-in class that Orbax's is."""
        if refuses_to_change_a_value(self.error):
            return
        if orbax.error is None:
            assert self.error is None, f"{note}: {self}"
            assert self.value == orbax.value, note
        else:
            kind = next((kind for kind in ERRORS if isinstance(orbax.error, kind)), Exception)
            assert isinstance(self.error, kind), f"{note}: {self}, and Orbax {orbax}"


def outcome(function, *args, **kwargs):
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        return Outcome(error=error)
    return Outcome(describe(result))
