"""Turns the messages of a round into bytes and back. They arrive with the types that they had.

A message is made of JSON's scalars, bytes, the built-in containers, and the named tuples and enums
that Shardkeep's modules define. Unlike pickle, decoding cannot create anything else.
"""

import enum
import json
import struct
import sys
from typing import Any

from shardkeep._errors import MismatchError

_LENGTH = struct.Struct("<Q")
_CONTAINERS: dict[str, type] = {kind.__name__: kind for kind in (tuple, set, frozenset, dict)}


def encode(message: object) -> bytes:
    """JSON, in which `{type: content}` stands for what JSON lacks. Bytes follow it as they are."""
    attachments: list[bytes] = []

    def plain(value: Any) -> Any:
        kind = type(value)
        if isinstance(value, enum.Enum):
            return {f"{kind.__module__}:{kind.__name__}": value.value}
        if value is None or isinstance(value, int | float | str):
            return value
        if kind is bytes:
            attachments.append(value)
            return {"bytes": len(attachments) - 1}
        if kind is list:
            return [plain(item) for item in value]
        if kind is dict:
            return {"dict": [[plain(key), plain(item)] for key, item in value.items()]}
        if kind in _CONTAINERS.values():
            return {kind.__name__: [plain(item) for item in value]}
        if _is_named_tuple(kind):
            return {f"{kind.__module__}:{kind.__name__}": [plain(item) for item in value]}
        raise TypeError(f"a {kind.__name__} cannot be sent to another process")

    text = json.dumps(plain(message), separators=(",", ":"))
    return _pack([text.encode(), *attachments])


def decode(data: bytes) -> Any:
    text, *attachments = _unpack(data)

    def typed(tagged: dict[str, Any]) -> Any:
        ((name, content),) = tagged.items()
        if name == "bytes":
            return attachments[content]
        if name in _CONTAINERS:
            return _CONTAINERS[name](content)
        kind = _own_type(name)
        return kind._make(content) if _is_named_tuple(kind) else kind(content)

    return json.loads(text, object_hook=typed)


def _pack(parts: list[bytes]) -> bytes:
    """Joins `parts`, each after its length."""
    return b"".join(piece for part in parts for piece in (_LENGTH.pack(len(part)), part))


def _unpack(data: bytes) -> list[bytes]:
    parts = []
    end = 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        parts.append(data[start:end])
    return parts


def _own_type(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if module.startswith("shardkeep.") and module in sys.modules:
        kind = vars(sys.modules[module]).get(attribute)
        if isinstance(kind, type) and (_is_named_tuple(kind) or issubclass(kind, enum.Enum)):
            return kind
    raise MismatchError(
        f"another process sent a {name}, which this one does not know. All processes must run the"
        " same version of Shardkeep."
    )


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_make")
