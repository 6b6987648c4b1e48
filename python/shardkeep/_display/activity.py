"""One INFO line for each save, load and deletion, and its durations for `jax.monitoring`."""

import sys

from shardkeep._display import tables
from shardkeep._errors import log

_VERBS = {"save": "Saved", "restore": "Restored", "delete": "Deleted"}


def record(action: str, place: str, nbytes: int, *, seconds: float, stall: float) -> None:
    """`stall` is for how long the action held up its caller. `place` must be printable."""
    log.info(
        "%s %s: %s in %.3f s, at %s/s, with a stall of %.3f s.",
        _VERBS[action],
        place,
        tables.size(nbytes),
        seconds,
        tables.size(nbytes / max(seconds, 1e-6)),
        stall,
    )
    # A program without JAX has no listeners.
    if (monitoring := sys.modules.get("jax.monitoring")) is None:
        return
    try:
        monitoring.record_event_duration_secs(f"/shardkeep/{action}/duration_sec", seconds)
        monitoring.record_event_duration_secs(f"/shardkeep/{action}/stall_sec", stall)
    except Exception:
        # The action has taken effect, and must not be reported as having failed.
        log.exception("A listener of jax.monitoring failed.")
