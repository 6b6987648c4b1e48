"""Descriptions of leaves, trees, checkpoints and runs."""

from shardkeep.orbax._trees.descriptions import (
    ArrayMetadata,
    Metadata,
    RootMetadata,
    ScalarMetadata,
    StepMetadata,
    StorageMetadata,
    StringMetadata,
)
from shardkeep.orbax._trees.shardings import (
    NamedShardingMetadata,
    ShardingMetadata,
    SingleDeviceShardingMetadata,
)
from shardkeep.orbax._uncovered import uncovered

__all__ = [
    "ArrayMetadata",
    "Metadata",
    "NamedShardingMetadata",
    "RootMetadata",
    "ScalarMetadata",
    "ShardingMetadata",
    "SingleDeviceShardingMetadata",
    "StepMetadata",
    "StorageMetadata",
    "StringMetadata",
]

__getattr__ = uncovered(__name__)
