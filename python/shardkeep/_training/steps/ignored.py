"""The entries of a run's folder that the user has said are not its steps."""

import fnmatch
from collections.abc import Iterable

from shardkeep._errors import MismatchError


class Ignored:
    """The globs of `Checkpointer(ignore=)`. `name in ignored` matches an entry's name."""

    def __init__(self, globs: str | Iterable[str] | None = None) -> None:
        given = () if globs is None else globs
        listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
        self._globs = [_checked(glob) for glob in listed]

    def __bool__(self) -> bool:
        return bool(self._globs)

    def __contains__(self, name: str) -> bool:
        return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in self._globs)

    def refuse_step(self, step: int) -> None:
        """Raises if a restart would not see this step."""
        if str(step) in self:
            raise MismatchError(
                f"step {step} cannot be saved, since ignore={self._globs!r} matches its name"
            )


def _checked(glob: object) -> str:
    if not isinstance(glob, str):
        raise MismatchError(f"ignore must be a list of globs, and {glob!r} is not a string")
    if "/" in (name := glob.removesuffix("/")):
        raise MismatchError(
            f"ignore matches the names of entries in `directory`, and {glob!r} is a path"
        )
    return name
