"""The errors of v1's loads."""

from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.v1._layout import InvalidLayoutError as InvalidLayoutError

__getattr__ = uncovered(__name__)
