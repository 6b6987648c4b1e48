"""The entries that a manager's `logger` gets."""

import time
from typing import Any

from shardkeep.orbax._paths import Path


def log_save(
    logger: Any, step: int, directory: Path, began: float, waited: float, **fields: Any
) -> None:
    """Reports how long a save that `began` at that time held up its caller."""
    timing = {
        "checkpoint_manager_blocking_start_time": began,
        "checkpoint_manager_blocking_duration_secs": time.time() - began,
        "wait_for_prev_duration_secs": waited,
    }
    _log(logger, "save", step, directory, timing | fields)


def log_restore(logger: Any, step: int, directory: Path, began: float) -> None:
    timing = {
        "checkpoint_manager_start_time": began,
        "checkpoint_manager_duration_secs": time.time() - began,
    }
    _log(logger, "restore", step, directory, timing)


def _log(logger: Any, event: str, step: int, directory: Path, fields: dict[str, Any]) -> None:
    if logger is not None:
        logger.log_entry({"step": step, "event_type": event, "directory": str(directory), **fields})
