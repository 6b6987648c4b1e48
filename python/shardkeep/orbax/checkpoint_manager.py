"""v0's manager of a run's steps."""

from shardkeep.orbax._options import (
    AsyncOptions as AsyncOptions,
    FileOptions as FileOptions,
    MultiprocessingOptions as MultiprocessingOptions,
)
from shardkeep.orbax._run.folder import METADATA_ITEM_NAME as METADATA_ITEM_NAME
from shardkeep.orbax._run.manager import (
    CheckpointManager as CheckpointManager,
    StepAlreadyExistsError as StepAlreadyExistsError,
)
from shardkeep.orbax._run.manager_items import (
    DEFAULT_ITEM_NAME as DEFAULT_ITEM_NAME,
    METRIC_ITEM_NAME as METRIC_ITEM_NAME,
)
from shardkeep.orbax._run.manager_options import (
    CheckpointManagerOptions as CheckpointManagerOptions,
)
from shardkeep.orbax._run.records import CheckpointInfo as CheckpointInfo
from shardkeep.orbax._trees.descriptions import (
    RootMetadata as RootMetadata,
    StepMetadata as StepMetadata,
)
