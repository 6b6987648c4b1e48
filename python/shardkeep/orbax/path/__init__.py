"""The paths of checkpoints."""

from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.path import atomicity as atomicity, step as step

__getattr__ = uncovered(__name__)
