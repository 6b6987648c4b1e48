"""v0's manager of a run's steps."""

from shardkeep.orbax._options import AsyncOptions, FileOptions, MultiprocessingOptions
from shardkeep.orbax._run.folder import METADATA_ITEM_NAME
from shardkeep.orbax._run.manager import CheckpointManager, StepAlreadyExistsError
from shardkeep.orbax._run.manager_items import DEFAULT_ITEM_NAME, METRIC_ITEM_NAME
from shardkeep.orbax._run.manager_options import CheckpointManagerOptions
from shardkeep.orbax._run.records import CheckpointInfo
from shardkeep.orbax._trees.descriptions import RootMetadata, StepMetadata
from shardkeep.orbax._uncovered import uncovered

__all__ = [
    "DEFAULT_ITEM_NAME",
    "METADATA_ITEM_NAME",
    "METRIC_ITEM_NAME",
    "AsyncOptions",
    "CheckpointInfo",
    "CheckpointManager",
    "CheckpointManagerOptions",
    "FileOptions",
    "MultiprocessingOptions",
    "RootMetadata",
    "StepAlreadyExistsError",
    "StepMetadata",
]

__getattr__ = uncovered(__name__)
