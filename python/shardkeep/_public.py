"""The names that the package itself offers."""

from shardkeep._checkpointer import Checkpointer
from shardkeep._convert import convert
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
    "convert",
    "describe",
    "load",
    "save",
    "save_async",
    "verify",
]
