"""Fast, atomic, checksummed checkpoints of sharded JAX arrays."""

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
from shardkeep._save import SaveReport, save, save_async
from shardkeep._trees import PerProcess

__all__ = [
    "AlreadyExistsError",
    "CheckpointError",
    "CorruptError",
    "Description",
    "LeafInfo",
    "MismatchError",
    "NotFoundError",
    "PeerError",
    "PerProcess",
    "SaveReport",
    "StorageError",
    "UnsupportedError",
    "describe",
    "load",
    "save",
    "save_async",
    "verify",
]
