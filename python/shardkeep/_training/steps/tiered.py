"""A training run whose steps are in the care of the tier service."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardkeep import _arguments, tiers
from shardkeep._arguments import Location
from shardkeep._errors import (
    CheckpointError,
    CorruptError,
    MismatchError,
    NotFoundError,
    StorageError,
)
from shardkeep._training.retention import Policy
from shardkeep._training.steps.folder import RunFolder

_log = logging.getLogger("shardkeep")
_NOT_SAVED = ("reserved", "deleting", "setting_aside")


class TierRun(RunFolder):
    def __init__(
        self, service: tiers.Client | str, execution_id: Any, options: Mapping[str, Any] | None
    ) -> None:
        self._client = service if isinstance(service, tiers.Client) else tiers.Client(service)
        self._id, self._options = tiers._text(execution_id), options
        # Only for messages, and to tell runs apart.
        super().__init__(Location(f"execution {self._id}"))
        self._listed: dict[int, tiers.Step] = {}
        # Steps whose fast copy is damaged.
        self._unfit_bases: set[int] = set()

    def path(self, step: int) -> Location:
        """Where the step was when the steps were last listed. It may be evicted at any time."""
        if (found := self._listed.get(step)) is None:
            raise NotFoundError(f"{self.location} has no step {step}")
        return self._locate(found.path)

    def steps(self) -> list[int]:
        return [step for step, found in self._saved().items() if found.delete_after is None]

    def reserve(self, step: int) -> Location:
        self._unfit_bases.discard(step)
        return self._locate(self._client.resolve(self._id, step))

    def finalize(self, step: int) -> None:
        self._client.finalize(self._id, step)

    def base(self, step: int) -> Location | None:
        found = self._saved().get(step)
        if found is None or found.state not in ("copying", "durable") or step in self._unfit_bases:
            return None
        return self._locate(found.path)

    def copies(self) -> list[tuple[int, bool]]:
        steps, is_complete = self._client._list(self._id)
        if not is_complete:
            problems = "; ".join(self._client.health()["problems"])
            raise StorageError(f"the tier service may not know all steps yet: {problems}")
        for found in steps:
            # A job may have been killed between its save and its call to finalize.
            if found.state == "reserved":
                with contextlib.suppress(MismatchError, NotFoundError):
                    self.finalize(found.step)
        copies = []
        # Also those that retention has let go, which stay for the day that the fast tier is lost.
        for step, found in reversed(self._saved().items()):
            if found.delete_after is None or found.durable_path:
                copies.append((step, False))
            if found.durable_path not in (None, found.path):
                copies.append((step, True))
        return copies

    @contextlib.contextmanager
    def reading(self, step: int, spare: bool = False) -> Iterator[Location]:
        with self._client.lease(self._id, step) as path:
            if spare:
                self._unfit_bases.add(step)
                found = self._saved().get(step)
                path = (found and found.durable_path) or path
            try:
                yield self._locate(path)
            except NotFoundError:
                if (found := self._saved().get(step)) and found.state == "damaged":
                    raise CorruptError(found.error) from None
                raise

    def ensure_fresh(self) -> None:
        """The service counts every step that it finds, in any format."""

    def set_aside(self, step: int) -> str:
        self._client.delete(self._id, step, keep_files=True)
        return f"{self.path(step)}.damaged"

    def tidy(self, keep: Sequence[Policy] | None, saved: int) -> None:
        try:
            for step in self.expired(keep, self.steps(), saved):
                with contextlib.suppress(NotFoundError):
                    self._client.delete(self._id, step, after=saved)
        except CheckpointError as error:
            _log.warning("Old steps could not be removed: %s", error)

    def _is_ours(self, step: int) -> bool:
        return True

    def _saved(self) -> dict[int, tiers.Step]:
        found = self._client.steps(self._id)
        self._listed = saved = {step.step: step for step in found if step.state not in _NOT_SAVED}
        return saved

    def _locate(self, path: str) -> Location:
        return _arguments.location(path, None if path.startswith("/") else self._options)
