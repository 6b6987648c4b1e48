"""The errors of v1's loads."""

from shardkeep.orbax.v1._layout import InvalidLayoutError as InvalidLayoutError
