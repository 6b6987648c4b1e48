"""Hands each piece of a snapshot to all the saves that it is for."""

import traceback
from collections.abc import Callable, Sequence

from shardkeep import _engine, _threads


class Feeds:
    """Saves with the same plan. Each method covers all, and is described at `_engine.Feed`."""

    def __init__(self) -> None:
        self.saves: list[_engine.Feed] = []
        # Pushes the pieces that the caller need not wait for, if there are any.
        self.rest: Callable[[], None] | None = None
        # Each fails one of the saves, if `rest` raises.
        self.on_failure: list[Callable[[BaseException], None]] = []

    @property
    def plan(self) -> _engine.Feed:
        """Any of the saves can say which regions this process must push."""
        return self.saves[0]

    def push(self, pieces: Sequence[tuple[int, Sequence[int], object]], charged: bool) -> bool:
        """Returns False once all saves have ended. One that fails does not stop the others."""
        are_running = [save.push(pieces, charged) for save in self.saves]
        return any(are_running)

    def wait_below(self, limit: int) -> None:
        for save in self.saves:
            save.wait_below(limit)

    def held_bytes(self) -> int:
        """The saves share the pieces, so the slowest decides."""
        return max(save.held_bytes() for save in self.saves)

    def end(self) -> None:
        """Says that all pieces have come, once another thread has pushed the `rest`."""
        if self.rest is None:
            for save in self.saves:
                save.end()
        elif not _threads.try_start(self._push_rest, "shardkeep-copy"):
            self._push_rest()

    def _push_rest(self) -> None:
        rest = self.rest
        self.rest = None
        assert rest is not None
        try:
            rest()
        except BaseException as error:
            # The error can live long, and must not keep memory on the devices.
            traceback.clear_frames(error.__traceback__)
            for fail in self.on_failure:
                fail(error)
        else:
            self.end()
