"""`v1`, under the older of its two names in Orbax."""

from shardkeep.orbax import v1
from shardkeep.orbax._aliases import alias

__all__ = ["v1"]

alias(v1, f"{__name__}.v1")
