"""Descriptions of leaves, trees, checkpoints and runs."""

from shardkeep.orbax._trees.descriptions import (
    ArrayMetadata as ArrayMetadata,
    Metadata as Metadata,
    RootMetadata as RootMetadata,
    ScalarMetadata as ScalarMetadata,
    StepMetadata as StepMetadata,
    StorageMetadata as StorageMetadata,
    StringMetadata as StringMetadata,
)
from shardkeep.orbax._trees.shardings import (
    NamedShardingMetadata as NamedShardingMetadata,
    ShardingMetadata as ShardingMetadata,
    SingleDeviceShardingMetadata as SingleDeviceShardingMetadata,
)
