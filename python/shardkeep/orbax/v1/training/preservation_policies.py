"""The policies that say which steps stay."""

from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.checkpoint_managers.preservation_policy import *  # noqa: F403

__getattr__ = uncovered(__name__)
