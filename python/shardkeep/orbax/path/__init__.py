"""The paths of checkpoints."""

from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.path import atomicity, step

__all__ = ["atomicity", "step"]

__getattr__ = uncovered(__name__)
