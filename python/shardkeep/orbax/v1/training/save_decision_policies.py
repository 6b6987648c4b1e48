"""The policies that say which steps are saved."""

from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.checkpoint_managers.save_decision_policy import *  # noqa: F403

__getattr__ = uncovered(__name__)
