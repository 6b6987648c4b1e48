"""Steps aside for Orbax's own code, and says why."""

from shardkeep import _engine
from shardkeep._errors import UnsupportedError, log

is_strict = False
_logged: set[tuple[str, str]] = set()


def decline(what: str, reason: str) -> None:
    """Logs each reason once, or raises if `install()` was strict."""
    reason = _engine.printable(reason)
    if is_strict:
        raise UnsupportedError(
            f"Shardkeep's engine cannot do this {what}: {reason}. Without `strict`, Orbax's own"
            " code would do it."
        )
    if (what, reason) not in _logged:
        _logged.add((what, reason))
        log.warning("Orbax's own code does this %s, and not Shardkeep's engine: %s.", what, reason)
