"""The folder that a v1 handler is given to save in."""

import dataclasses
from typing import Protocol, runtime_checkable

from shardkeep.orbax._paths import Path, PathLike


@runtime_checkable
class PathAwaitingCreation(Protocol):
    """A folder that may be written to once `await_creation` has returned."""

    def __truediv__(self, other: PathLike) -> "PathAwaitingCreation": ...

    @property
    def path(self) -> Path:
        """Where the folder is, or will be."""

    async def await_creation(self) -> Path:
        """Returns the folder's path."""


@dataclasses.dataclass(frozen=True)
class CreatedPath:
    """A save makes its items' folders before it calls their handlers, so nobody has to wait."""

    path: Path

    def __truediv__(self, other: PathLike) -> "CreatedPath":
        return CreatedPath(self.path / other)

    async def await_creation(self) -> Path:
        return self.path
