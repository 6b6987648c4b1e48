"""Writes and reads arrays through a serialization module, and looks at them with TensorStore."""

import copy

import jax
import tensorstore as ts

from tests.support.oracle import sharded

GRID = sharded(["x", "y"], (4, 2))
ROWS = sharded(["x"])
EVERYWHERE = sharded()


def write(module, value, spec, sharding=GRID):
    module.run_serialization([jax.device_put(value, sharding)], [copy.deepcopy(spec)])


def read(module, spec, sharding=EVERYWHERE, shape=None, dtype=None):
    (array,) = module.run_deserialization([sharding], [spec], [shape], [dtype])
    return array


def stored(spec):
    return ts.open(spec, open=True).result().read().result()


def database(path, context=None, **members):
    spec = {"driver": "ocdbt", "base": f"file://{path}/"} | members
    return ts.KvStore.open(spec, context=context).result()


def dump(path):
    return ts.ocdbt.dump(database(path).base).result()


def arrays_in(path, **members):
    keys = database(path, **members).list().result()
    return sorted(key.decode().split("/")[0] for key in keys if key.endswith(b".zarray"))
