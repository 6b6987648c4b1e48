"""The paths of checkpoints."""

from shardkeep.orbax._paths import Path as Path, PathLike as PathLike
from shardkeep.orbax.v1._awaited_path import PathAwaitingCreation as PathAwaitingCreation
from shardkeep.orbax.v1.path import step as step
