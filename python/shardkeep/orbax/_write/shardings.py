"""A sharding as Orbax's `_sharding` file spells it."""

import functools
from typing import Any

from shardkeep.orbax._trees import shardings


@functools.lru_cache(maxsize=256)
def format_sharding(sharding: Any) -> str | None:
    """Returns the JSON, or None for a kind of sharding that the file cannot hold."""
    described = shardings.from_jax_sharding(sharding)
    return described.to_serialized_string() if described else None
