"""The paths of checkpoints."""

from shardkeep.orbax._paths import Path, PathLike
from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.v1._awaited_path import PathAwaitingCreation
from shardkeep.orbax.v1.path import step

__all__ = ["Path", "PathAwaitingCreation", "PathLike", "step"]

__getattr__ = uncovered(__name__)
