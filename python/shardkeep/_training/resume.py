"""Resumes from the newest step that is whole, on all processes together."""

import contextlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from shardkeep import _arguments, _engine
from shardkeep._arguments import Location
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import (
    AbsentChunksError,
    CorruptError,
    NotFoundError,
    PeerError,
    is_absent,
    warn,
)
from shardkeep._load import api as load_api
from shardkeep._load.options import fills_absent_chunks
from shardkeep._training.steps.place import Resumable, StepCopy

# How often a load starts again because another job has deleted its step.
MOST_ATTEMPTS = 100
OUTPACED = "another job deletes this run's steps faster than they can be loaded. Have it keep more."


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


class _Search(NamedTuple):
    """How the search for a step that loads has ended."""

    # The best that was listed, and the first that loaded.
    first: StepCopy | None
    copy: StepCopy | None
    tree: Any
    # What is wrong with the copies before it: in the run's folder by step, and on the hosts.
    damaged: dict[int, str]
    damaged_locally: list[str]
    # What a resume from `first` is to warn of.
    warnings: list[str]


def restore(
    place: Resumable,
    like: Any,
    options: load_api.Options,
    check_values: Callable[[StepCopy], list[str]],
    look_again: Callable[[Operation], None] | None = None,
) -> Restored | None:
    """The newest step that loads, or None if the run has never saved one.

    The primary calls `check_values` for what to warn of in that step. If another job deletes a step
    during its load, all processes call `look_again`.
    """

    def check(copy: StepCopy | None) -> list[str]:
        if copy is None:
            return place.check_resume(None)
        return place.check_resume(copy.number) + check_values(copy)

    fates = b"[]"
    group = ProcessGroup.of(options.processes)
    subject, timeout = f"{place.name} {options.timeout}", _arguments.seconds(options.timeout)
    with Operation("restore", group, subject=subject, timeout=timeout) as operation:
        _check(options)
        search = _load_newest(operation, place, like, options, check, look_again)
        first, copy, tree, damaged, damaged_locally, warnings = search
        if copy is not None:
            damage_to_first_copy = damaged.pop(copy.number, None)
        if first is not None and copy is not None and copy.number != first.number:
            verdict = operation.decide("check", b"", lambda _: json.dumps(check(copy)).encode())
            warnings = json.loads(verdict)
        if copy is not None and damaged:
            # Only now, so that a run with no good step keeps failing and never looks fresh.
            fates = operation.decide(
                "set aside",
                b"",
                lambda _: json.dumps([_set_aside(place, step) for step in damaged]).encode(),
            )
    if first is not None and copy is None:
        heading = f"every step in {_engine.printable(place.name)} is damaged:"
        raise CorruptError("\n  ".join([heading, *damaged_locally, *damaged.values()]))
    for warning in damaged_locally + warnings:
        warn(warning)
    if copy is None:
        return None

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
    fills_absent_chunks(options.absent_chunks)
    _arguments.byte_limit(options.memory_limit)
    _engine.check_patterns(options.view())


def _load_newest(
    operation: Operation,
    place: Resumable,
    like: Any,
    options: load_api.Options,
    check: Callable[[StepCopy | None], list[str]],
    look_again: Callable[[Operation], None] | None,
) -> _Search:
    """If another job deletes a step meanwhile, this starts again with a new listing."""

    def list_copies(_: list[bytes]) -> bytes:
        copies = place.copies()
        warnings = check(copies[0] if copies else None)
        return json.dumps([copies, warnings]).encode()

    lost: StepCopy | None = None
    for _ in range(MOST_ATTEMPTS):
        listed, warnings = json.loads(operation.decide("list", b"", list_copies))
        copies = [StepCopy._make(copy) for copy in listed]
        search = _Search(next(iter(copies), None), None, None, {}, [], warnings)
        for copy in copies:
            operation.phase = f"load step {copy.number}"
            try:
                # A load ends well in all processes or in none, so success takes no further round.
                tree = load_copy(operation.group, place.reading(copy), like, options)
                return search._replace(copy=copy, tree=tree)
            except (CorruptError, NotFoundError, PeerError) as error:
                damage, is_gone = agree_on_cause(operation, error)
                if is_gone and copy != lost:
                    lost = copy
                    break
                if not damage:
                    raise
                if copy.local_name is None:
                    search.damaged[copy.number] = damage
                else:
                    search.damaged_locally.append(f"Local step {copy.number} is damaged. {damage}")
        else:
            return search
        if look_again is not None:
            look_again(operation)
    raise NotFoundError(OUTPACED)


def agree_on_cause(operation: Operation, error: Exception) -> tuple[str, bool]:
    """After a failed load: the damage that any process found, and whether any found the step gone.

    One process may see what the others only hear of.
    """
    if is_absent(error):
        raise error

    def merge(messages: list[bytes]) -> bytes:
        damages, losses = zip(*map(json.loads, messages), strict=True)
        return json.dumps([max(damages), any(losses)]).encode()

    # A step with absent chunks may be whole, so it must not be passed over as damaged.
    is_damage = isinstance(error, CorruptError) and not isinstance(error, AbsentChunksError)
    seen = [str(error) if is_damage else "", isinstance(error, NotFoundError)]
    damage, is_gone = json.loads(operation.decide("agree", json.dumps(seen).encode(), merge))
    return damage, is_gone


def load_copy(
    group: ProcessGroup,
    reading: contextlib.AbstractContextManager[Location],
    like: Any,
    options: load_api.Options,
) -> Any:
    """Loads one copy of a step, in all of `group` together."""
    with contextlib.ExitStack() as stack:
        try:
            path = stack.enter_context(reading)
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
