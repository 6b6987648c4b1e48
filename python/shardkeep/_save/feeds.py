"""Hands each piece of a snapshot to all the saves that it is for."""

from collections.abc import Sequence

from shardkeep import _engine


class Feeds:
    """Saves with the same plan. Each method covers all, and is described at `_engine.Feed`."""

    def __init__(self) -> None:
        self.saves: list[_engine.Feed] = []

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
        for save in self.saves:
            save.end()
