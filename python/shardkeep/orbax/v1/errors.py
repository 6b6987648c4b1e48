"""The errors of v1's loads."""

from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.v1._layout import InvalidLayoutError

__all__ = ["InvalidLayoutError"]

__getattr__ = uncovered(__name__)
