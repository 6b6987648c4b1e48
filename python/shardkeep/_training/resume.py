"""Resumes from the newest step that is whole, on all processes together."""

import contextlib
import json
from typing import Any, NamedTuple

from shardkeep import _arguments, _engine
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import CorruptError, NotFoundError, PeerError, is_absent, warn
from shardkeep._load import api as load_api
from shardkeep._training.steps.place import Resumable, StepCopy


class Restored(NamedTuple):
    tree: Any
    copy: StepCopy
    # Later steps that are damaged, and stay where they are because another library wrote them.
    passed_over: list[int]

    @property
    def step(self) -> int:
        return self.copy.number


class _Fate(NamedTuple):
    """What became of a damaged step."""

    sentence: str
    is_foreign: bool = False


def restore(place: Resumable, like: Any, options: load_api.Options) -> Restored | None:
    """The newest step that loads, or None if the run has never saved one."""
    fates = b"[]"
    group = ProcessGroup.of(options.processes)
    subject, timeout = f"{place.name} {options.timeout}", _arguments.seconds(options.timeout)
    with Operation("restore", group, subject=subject, timeout=timeout) as operation:
        _check(options)
        copy, tree, damaged = _load_newest(operation, place, like, options)
        if copy is not None:
            damage_to_first_copy = damaged.pop(copy.number, None)
        if copy is not None and damaged:
            # Only now, so that a run with no good step keeps failing and never looks fresh.
            fates = operation.decide(
                "set aside",
                b"",
                lambda _: json.dumps([_set_aside(place, step) for step in damaged]).encode(),
            )
    if copy is None:
        if not damaged:
            return None
        lines = [f"every step in {_engine.printable(place.name)} is damaged:", *damaged.values()]
        raise CorruptError("\n  ".join(lines))

    step, passed_over = copy.number, []
    for bad, fate in zip(damaged, map(_Fate._make, json.loads(fates)), strict=True):
        news = f"Step {bad} is damaged, so training resumes from step {step}."
        warn(f"{news} {fate.sentence} {damaged[bad]}")
        if fate.is_foreign:
            passed_over.append(bad)
    if damage_to_first_copy:
        warn(f"Step {step} was read from the durable tier. In the fast one, {damage_to_first_copy}")
    return Restored(tree, copy, passed_over)


def _check(options: load_api.Options) -> None:
    """Raises now, on a fresh run too, what would otherwise be raised only at the first restart."""
    options.rules()
    _arguments.byte_limit(options.memory_limit)
    _engine.check_patterns(options.view())


def _load_newest(
    operation: Operation, place: Resumable, like: Any, options: load_api.Options
) -> tuple[StepCopy | None, Any, dict[int, str]]:
    """The first copy that loads, its tree, and the damage in those before it, by step.

    If another job deletes a step meanwhile, this starts again with a new listing.
    """
    lost: StepCopy | None = None
    while True:
        listed = operation.decide("list", b"", lambda _: json.dumps(place.copies()).encode())
        damaged: dict[int, str] = {}
        for copy in map(StepCopy._make, json.loads(listed)):
            operation.phase = f"load step {copy.number}"
            try:
                # A load ends well in all processes or in none, so success takes no further round.
                return copy, load_copy(operation.group, place, copy, like, options), damaged
            except (CorruptError, NotFoundError, PeerError) as error:
                damage, is_gone = agree_on_cause(operation, error)
                if is_gone and copy != lost:
                    lost = copy
                    break
                if not damage:
                    raise
                if copy.local_name is None:
                    damaged[copy.number] = damage
                else:
                    warn(f"Local step {copy.number} is damaged. {damage}")
        else:
            return None, None, damaged


def agree_on_cause(operation: Operation, error: Exception) -> tuple[str, bool]:
    """After a failed load: the damage that any process found, and whether any found the step gone.

    One process may see what the others only hear of.
    """
    if is_absent(error):
        raise error

    def merge(messages: list[bytes]) -> bytes:
        damages, losses = zip(*map(json.loads, messages), strict=True)
        return json.dumps([max(damages), any(losses)]).encode()

    seen = [str(error) if isinstance(error, CorruptError) else "", isinstance(error, NotFoundError)]
    damage, is_gone = json.loads(operation.decide("agree", json.dumps(seen).encode(), merge))
    return damage, is_gone


def load_copy(
    group: ProcessGroup, place: Resumable, copy: StepCopy, like: Any, options: load_api.Options
) -> Any:
    """Loads one copy of a step, in all of `group` together."""
    with contextlib.ExitStack() as stack:
        try:
            path = stack.enter_context(place.reading(copy))
        except BaseException as error:
            # The processes that have found the step must not wait for this one in the load.
            Operation("load", group).leave(error)
            raise
        return load_api.run(path, like, options, collective=True)


def _set_aside(place: Resumable, step: int) -> _Fate:
    try:
        path = place.set_aside(step)
    except OSError as error:
        return _Fate(f"It could not be moved aside: {error.strerror or error}.")
    if path is None:
        return _Fate("Another library wrote it, so it stays where it is.", is_foreign=True)
    return _Fate(f"It is now at {_engine.printable(path)}.")
