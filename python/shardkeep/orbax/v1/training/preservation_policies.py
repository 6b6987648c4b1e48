"""The policies that say which steps stay."""

from shardkeep.orbax.checkpoint_managers.preservation_policy import *  # noqa: F403
