"""The names that the package itself offers."""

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
from shardkeep._live.publisher import Publisher
from shardkeep._live.subscriber import Subscriber
from shardkeep._load.api import load
from shardkeep._load.convert import convert
from shardkeep._load.describe import Description, LeafInfo, describe, verify
from shardkeep._load.lazy import open as open
from shardkeep._load.sources import Average, Merged
from shardkeep._load.weight_map import MapRule, WeightMap
from shardkeep._save.api import save, save_async
from shardkeep._save.driver import SaveReport
from shardkeep._training.checkpointer import Checkpointer
from shardkeep._training.policies import Best, Every, Last, Policy, Within
from shardkeep._tree.pytrees import PerProcess

# `open` is left out, since `from shardkeep import *` would hide Python's own.
__all__ = [
    "AlreadyExistsError",
    "Average",
    "Best",
    "CheckpointError",
    "Checkpointer",
    "CorruptError",
    "Description",
    "Every",
    "Last",
    "LeafInfo",
    "MapRule",
    "Merged",
    "MismatchError",
    "NotFoundError",
    "PeerError",
    "PerProcess",
    "Policy",
    "Publisher",
    "SaveReport",
    "StorageError",
    "Subscriber",
    "UnsupportedError",
    "WeightMap",
    "Within",
    "convert",
    "describe",
    "load",
    "save",
    "save_async",
    "verify",
]
