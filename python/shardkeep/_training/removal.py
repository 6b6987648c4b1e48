"""Deletes steps on request. The primary does it, and all processes get its outcome."""

import time
from collections.abc import Callable, Sequence

from shardkeep._display import activity
from shardkeep._distributed.operation import Operation
from shardkeep._errors import (
    AlreadyExistsError,
    CorruptError,
    MismatchError,
    NotFoundError,
    UnsupportedError,
)
from shardkeep._training.steps.place import Deletion

# What is wrong with the request, and not with one process.
_REFUSALS = {
    kind.__name__: kind
    for kind in (AlreadyExistsError, CorruptError, MismatchError, NotFoundError, UnsupportedError)
}


def remove(
    operation: Operation, request: str, plan: Callable[[], Sequence[Deletion]]
) -> Exception | None:
    """Carries out the plan once all processes have made the `request`. Returns any refusal."""

    def carry_out(requests: list[str]) -> tuple[str, str] | None:
        if len(different := sorted(set(requests))) > 1:
            raise MismatchError(f"processes made different calls: {' and '.join(different[:2])}")
        try:
            for deletion in plan():
                began = time.perf_counter()
                deletion.run()
                seconds = time.perf_counter() - began
                activity.record(
                    "delete", deletion.place, deletion.nbytes, seconds=seconds, stall=seconds
                )
        except tuple(_REFUSALS.values()) as error:
            return type(error).__name__, str(error)
        return None

    if refusal := operation.gather("delete", request, carry_out):
        kind, message = refusal
        return _REFUSALS[kind](message)
    return None
