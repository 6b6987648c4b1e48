"""Resumes from the newest step that is whole, on all processes together."""

import json
import warnings
from typing import Any

from shardkeep import _arguments, _engine
from shardkeep._distributed.operation import Operation
from shardkeep._errors import CorruptError, PeerError
from shardkeep._load import api as load_api
from shardkeep._training.steps.folder import RunFolder


def restore(run: RunFolder, like: Any, options: load_api.Options) -> tuple[Any, int] | None:
    """The tree and its step, or None if the run has never saved one."""
    damaged: dict[int, str] = {}
    with Operation("restore", timeout=_arguments.seconds(options.timeout)) as operation:
        listed = operation.decide("list", b"", lambda _: _newest_first(run))
        for step, spare in json.loads(listed):
            operation.phase = f"load step {step}"
            tree, failure = None, None
            try:
                with run.reading(step, spare) as path:
                    # A process that could not find the step must not be waited for in the load.
                    operation.barrier(f"load step {step}")
                    tree = load_api.run(path, like, options, collective=True)
            except (CorruptError, PeerError) as error:
                failure = error
            # One process may see damage that the others only hear of.
            found = str(failure) if isinstance(failure, CorruptError) else ""
            if damage := operation.decide("agree", found.encode(), max).decode():
                damaged[step] = damage
                continue
            if failure is not None:
                raise failure
            first_copy = damaged.pop(step, None)
            # Only now, so that a run with no good step keeps failing and never looks fresh.
            fates = operation.decide("set aside", b"", lambda _: _set_aside(run, list(damaged)))
            break
        else:
            fates = None
    if fates is None and not damaged:
        return None
    if fates is None:
        lines = [f"every step in {_engine.printable(run.location)} is damaged:", *damaged.values()]
        raise CorruptError("\n  ".join(lines))
    for (bad, damage), fate in zip(damaged.items(), json.loads(fates), strict=True):
        message = f"Step {bad} is damaged, so training resumes from step {step}. {fate} {damage}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    if first_copy:
        message = f"Step {step} was read from the durable tier. In the fast one, {first_copy}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return tree, step


def _newest_first(run: RunFolder) -> bytes:
    if not (copies := run.copies()):
        run.ensure_fresh()
    return json.dumps(copies).encode()


def _set_aside(run: RunFolder, steps: list[int]) -> bytes:
    fates = []
    for step in steps:
        try:
            fates.append(f"It is now at {_engine.printable(run.set_aside(step))}.")
        except OSError as error:
            fates.append(f"It could not be moved aside: {error.strerror or error}.")
    return json.dumps(fates).encode()
