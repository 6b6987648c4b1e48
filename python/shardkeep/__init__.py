"""Fast, atomic, checksummed checkpoints of sharded JAX arrays."""

import importlib as _importlib
import typing as _typing

from shardkeep._checkpointer import Checkpointer
from shardkeep._describe import Description, LeafInfo, describe, verify
from shardkeep._errors import (
    AlreadyExistsError,
    CheckpointError,
    CorruptError,
    MismatchError,
    NotFoundError,
    PeerError,
    StorageError,
    UnsupportedError,
)
from shardkeep._load import load
from shardkeep._retention import Best, Every, Last, Within
from shardkeep._save import SaveReport, save, save_async
from shardkeep._trees import PerProcess

__all__ = [
    "AlreadyExistsError",
    "Best",
    "CheckpointError",
    "Checkpointer",
    "CorruptError",
    "Description",
    "Every",
    "Last",
    "LeafInfo",
    "MismatchError",
    "NotFoundError",
    "PeerError",
    "PerProcess",
    "SaveReport",
    "StorageError",
    "UnsupportedError",
    "Within",
    "describe",
    "load",
    "save",
    "save_async",
    "verify",
]

# Imported on first use, since some of them need JAX.
_MODULES = ("bench", "inspect", "multihost", "serialization", "sharding", "tiers")


def __getattr__(name: str) -> _typing.Any:
    if name in _MODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
