"""Before a save writes a byte: do all processes mean the same path, tree and storage?"""

import time
from collections.abc import Callable
from typing import NoReturn

from shardkeep import _engine
from shardkeep._distributed.compare import differences, first_differing
from shardkeep._distributed.operation import Operation
from shardkeep._errors import MismatchError
from shardkeep._records import Transaction

# How long a new file may take to show on another host.
_VISIBILITY_SECONDS = 2.0


def begin(
    operation: Operation,
    save: _engine.Save | _engine.OrbaxSave,
    location: str,
    overwrite: bool,
    start: Callable[[], Transaction],
) -> Transaction:
    """As `agree`, for a folder that all processes must see."""
    transaction = agree(operation, save, location, overwrite, start)
    deadline = time.monotonic() + _VISIBILITY_SECONDS
    while not operation.is_primary and not save.sees(transaction):
        operation.check()
        if time.monotonic() > deadline:
            raise operation.shared(
                MismatchError(
                    f"processes do not see the same storage: process {operation.rank} does not see"
                    f" the file that process {operation.group.primary} made in"
                    f" {_engine.printable(location)}. Save to a file system that all hosts share."
                )
            )
        time.sleep(0.1)
    return transaction


def agree(
    operation: Operation,
    save: _engine.Save | _engine.OrbaxSave | _engine.Publication,
    location: str,
    overwrite: bool,
    start: Callable[[], Transaction],
) -> Transaction:
    """Calls `start` on the primary, and returns its transaction on every process."""
    group = operation.group
    if group.size == 1:
        return start()

    def admit(claims: list[tuple[str, bool, str]]) -> Transaction | int:
        """Returns the position of a process whose tree differs, if there is one."""
        paths, flags, trees = zip(*claims, strict=True)
        if first_differing(paths) is not None:
            operation.note_different_calls()
        for what, values in (("paths", paths), ("values of overwrite", flags)):
            if (other := first_differing(values)) is not None:
                raise MismatchError(
                    f"processes passed different {what}: process {group.primary} has {values[0]!r},"
                    f" and process {group.ranks[other]} has {values[other]!r}"
                )
        return first_differing(trees) or start()

    verdict = operation.gather("begin", (location, overwrite, save.fingerprint()), admit)
    if isinstance(verdict, Transaction):
        return verdict
    compared = (0, verdict)

    def refuse(outlines: list[list[tuple[str, str]]]) -> NoReturn:
        lines = differences({group.ranks[i]: dict(outlines[i]) for i in compared})
        if isinstance(save, _engine.Save):
            lines.append("Wrap a value in shardkeep.PerProcess if each process has its own.")
        raise MismatchError("\n  ".join(["processes passed different trees:", *lines]))

    operation.gather("begin", save.outline() if group.position in compared else [], refuse)
