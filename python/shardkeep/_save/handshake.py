"""Before a save writes a byte: do all processes mean the same path, tree and storage?"""

import json
import time
from collections.abc import Callable

from shardkeep import _engine
from shardkeep._distributed.compare import differences, first_differing
from shardkeep._distributed.group import ProcessGroup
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
    save: _engine.Save | _engine.OrbaxSave,
    location: str,
    overwrite: bool,
    start: Callable[[], Transaction],
) -> Transaction:
    """Calls `start` on the primary, and returns its transaction on every process."""
    group = operation.group
    if group.size == 1:
        return start()

    def admit(claims: list[bytes]) -> bytes:
        paths, flags, trees = zip(*map(json.loads, claims), strict=True)
        if first_differing(paths) is not None:
            operation.note_different_calls()
        for what, values in (("paths", paths), ("values of overwrite", flags)):
            if (other := first_differing(values)) is not None:
                raise MismatchError(
                    f"processes passed different {what}: process {group.primary} has {values[0]!r},"
                    f" and process {group.ranks[other]} has {values[other]!r}"
                )
        other = first_differing(trees)
        return json.dumps({"differs": other} if other else {"begun": start()}).encode()

    claim = json.dumps([location, overwrite, save.fingerprint()]).encode()
    verdict = json.loads(operation.decide("begin", claim, admit))
    if other := verdict.get("differs"):
        outline = json.dumps(save.outline()).encode() if group.position in (0, other) else b""
        is_native = isinstance(save, _engine.Save)
        operation.decide("begin", outline, lambda both: _differ(group, both, other, is_native))
    return Transaction._make(verdict["begun"])


def _differ(group: ProcessGroup, outlines: list[bytes], other: int, has_per_process: bool) -> bytes:
    lines = differences({group.ranks[i]: dict(json.loads(outlines[i])) for i in (0, other)})
    if has_per_process:
        lines.append("Wrap a value in shardkeep.PerProcess if each process has its own.")
    raise MismatchError("\n  ".join(["processes passed different trees:", *lines]))
