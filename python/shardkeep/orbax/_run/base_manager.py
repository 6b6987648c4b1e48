"""What v0's `CheckpointManager` and v1's `training.Checkpointer` have in common."""

import time
from typing import Any, Self

from shardkeep.orbax._paths import Path
from shardkeep.orbax._run.run import Run, Save


class BaseManager:
    """Has the calls that are the same in both APIs, and writes the entries for their `logger`."""

    _run: Run
    _logger: Any

    @property
    def directory(self) -> Path:
        """The run's folder."""
        return self._run.folder.directory

    def reload(self) -> None:
        """Lists the run's folder again, to see what other jobs have saved and deleted."""
        self._run.reload()

    def is_saving_in_progress(self) -> bool:
        """Returns whether a save has yet to end in this process."""
        return self._run.is_saving

    def close(self) -> None:
        """Waits for the pending save and its deletions. Leaving a `with` block calls this."""
        self._run.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _log_save(self, save: Save, began: float, **fields: Any) -> None:
        """Reports how long a call that `began` at that time was held up by its save."""
        fields["checkpoint_manager_blocking_start_time"] = began
        fields["checkpoint_manager_blocking_duration_secs"] = time.time() - began
        fields["wait_for_prev_duration_secs"] = save.waited
        self._log_entry("save", save.info.step, self.directory, fields)

    def _log_restore(self, step: int, directory: Path, began: float) -> None:
        fields = {
            "checkpoint_manager_start_time": began,
            "checkpoint_manager_duration_secs": time.time() - began,
        }
        self._log_entry("restore", step, directory, fields)

    def _log_entry(self, event: str, step: int, directory: Path, fields: dict[str, Any]) -> None:
        if self._logger is not None:
            entry = {"step": step, "event_type": event, "directory": str(directory)}
            self._logger.log_entry(entry | fields)
