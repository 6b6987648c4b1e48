"""Host trees as bytes, exactly and without pickle."""

import hashlib
from typing import Any

import numpy as np

from shardkeep import _engine
from shardkeep._distributed import messages
from shardkeep._errors import UnsupportedError
from shardkeep._records import Entry, KeyRole, NodeKind, Role, StoredArray
from shardkeep._tree import dtypes, pytrees
from shardkeep._tree.leaves import Refusal, as_data, from_data
from shardkeep._tree.pytrees import Flattened, KeyPath


def encode(tree: Flattened) -> bytes:
    """JAX arrays travel as NumPy arrays, and PRNG keys as their data."""
    specs = []
    buffers = []

    def store(path: KeyPath, leaf: Any) -> tuple[NodeKind, Any]:
        try:
            if callable(leaf):
                raise Refusal("a function cannot be sent")
            if (data := as_data(leaf)) is None:
                return NodeKind.VALUE, leaf
            array, role = data
            if not (
                isinstance(array, np.ndarray)
                or array.is_fully_addressable
                or array.is_fully_replicated
            ):
                raise Refusal("its shards are in several processes")
        except Refusal as refusal:
            raise UnsupportedError(f"cannot send {pytrees.name(path)}: {refusal}") from None
        role = Role.ARRAY if isinstance(role, KeyRole) else role
        specs.append(StoredArray(array.shape, array.dtype.name, role))
        buffers.append(np.asarray(array, dtypes.from_name(array.dtype.name)).tobytes())
        return NodeKind.ARRAY, len(specs) - 1

    entries = tuple(tree.entries(store))
    return messages.encode([_engine.value_to_json((entries, tuple(specs))).encode(), *buffers])


def decode(message: bytes, like: Flattened) -> Any:
    """The tree, in the containers of `like` if it has the same leaves, or else in plain ones."""
    entries, arrays = _open(message)
    leaves = {
        path: arrays[content] if kind is NodeKind.ARRAY else content
        for path, kind, content in pytrees.paths(entries)
        if kind not in pytrees.CONTAINERS
    }
    ours = [path for path, _ in like.leaves()]
    if len(entries) == len(like.nodes) and leaves.keys() == set(ours):
        return like.rebuild(leaves[path] for path in ours)
    return pytrees.build_plain(entries, arrays.__getitem__)


def digests(message: bytes) -> dict[str, str]:
    """By name, a short account of each node that differs whenever its type or its bits do."""
    entries, arrays = _open(message)
    found = {}
    for path, kind, content in pytrees.paths(entries):
        value = arrays[content] if kind is NodeKind.ARRAY else content
        if kind in pytrees.CONTAINERS:
            account = f"a {kind}"
        elif isinstance(value, np.ndarray | np.generic):
            account = f"{value.dtype}{list(value.shape)} with hash {_hash(value.tobytes())}"
        elif len(exact := _exact(value)) < 80:
            account = ascii(value)
        else:
            account = f"a {type(value).__name__} with hash {_hash(exact.encode())}"
        found[f"{pytrees.name(path)}\t{_engine.value_to_json(path)}"] = account
    return found


def _exact(value: Any) -> str:
    # A string may have lone surrogates, which the engine's values cannot hold.
    return ascii(value) if isinstance(value, str) else _engine.value_to_json(value)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _open(message: bytes) -> tuple[list[Entry], list[Any]]:
    header, *buffers = messages.decode(message)
    entries, specs = _engine.value_from_json(header)
    arrays = []
    for (shape, dtype, role), buffer in zip(specs, buffers, strict=True):
        data = np.frombuffer(bytearray(buffer), dtypes.from_name(dtype)).reshape(shape)
        arrays.append(from_data(data, Role(role)))
    return [Entry(key, NodeKind(kind), content) for key, kind, content in entries], arrays
