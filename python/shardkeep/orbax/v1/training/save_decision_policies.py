"""The policies that say which steps are saved."""

from shardkeep.orbax.checkpoint_managers.save_decision_policy import *  # noqa: F403
