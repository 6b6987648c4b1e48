"""The paths of checkpoints."""

from shardkeep.orbax.path import atomicity as atomicity, step as step
