"""Resumes from the newest step that is whole, on all processes together."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from shardkeep import _arguments, _engine
from shardkeep._arguments import Location
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation, declining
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
from shardkeep._training.steps.summaries import MOST_ATTEMPTS, OUTPACED

Copy = TypeVar("Copy")


class Loaded(NamedTuple):
    """The result of a load. None cannot stand for no result, since None is a tree too."""

    tree: Any


class Restored(NamedTuple):
    tree: Any
    copy: StepCopy
    # Later steps that are damaged, and stay where they are because another library wrote them.
    passed_over: list[int]


class _Cause(NamedTuple):
    """Why a load has failed, as far as any process saw it."""

    # Empty if none found damage.
    damage: str
    is_gone: bool


class _Fate(NamedTuple):
    """What became of a damaged step."""

    sentence: str
    is_foreign: bool = False


@dataclasses.dataclass
class _Search:
    """How far the search for a step that loads has come, in one listing of the run."""

    # Best first.
    copies: list[StepCopy]
    # What a resume from the best one is to warn of.
    warnings: list[str]
    # What is wrong with those that did not load: in the run's folder by step, and on the hosts.
    damaged: dict[int, str] = dataclasses.field(default_factory=dict)
    damaged_locally: list[str] = dataclasses.field(default_factory=list)
    # The first that did.
    loaded: StepCopy | None = None
    tree: Any = None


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

    group = ProcessGroup.of(options.processes)
    subject = f"{place.name} {options.timeout}"
    timeout = _arguments.seconds(options.timeout)
    fates: dict[int, _Fate] = {}
    with Operation("restore", group, subject=subject, timeout=timeout) as operation:
        _check(options)
        search = _load_newest(operation, place, like, options, check, look_again)
        if (copy := search.loaded) is not None:
            if copy.number != search.copies[0].number:
                search.warnings = operation.from_primary("check", lambda: check(copy))
            # Only now, so that a run with no good step keeps failing and never looks fresh.
            if later := [step for step in search.damaged if step != copy.number]:
                fates = operation.from_primary(
                    "set aside", lambda: {step: _set_aside(place, step) for step in later}
                )
    if search.copies and copy is None:
        heading = f"every step in {_engine.printable(place.name)} is damaged:"
        lines = [heading, *search.damaged_locally, *search.damaged.values()]
        raise CorruptError("\n  ".join(lines))
    for warning in search.damaged_locally + search.warnings:
        warn(warning)
    if copy is None:
        return None
    for step, fate in fates.items():
        news = f"Step {step} is damaged, so training resumes from step {copy.number}."
        warn(f"{news} {fate.sentence} {search.damaged[step]}")
    if damage := search.damaged.get(copy.number):
        warn(f"Step {copy.number} was read from the durable tier. In the fast one, {damage}")
    return Restored(search.tree, copy, [step for step, fate in fates.items() if fate.is_foreign])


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

    def list_copies() -> tuple[list[StepCopy], list[str]]:
        copies = place.copies()
        return copies, check(copies[0] if copies else None)

    lost: StepCopy | None = None
    for _ in range(MOST_ATTEMPTS):
        search = _Search(*operation.from_primary("list", list_copies))
        for copy in search.copies:
            operation.phase = f"load step {copy.number}"
            try:
                # A load ends well in all processes or in none, so success takes no further round.
                search.tree = _load_copy(operation.group, place.reading(copy), like, options)
                search.loaded = copy
                return search
            except (CorruptError, NotFoundError, PeerError) as error:
                damage, is_gone = _agree_on_cause(operation, error)
                if is_gone and copy != lost:
                    lost = copy
                    break
                if not damage:
                    # All processes raise now, and news of another's error would replace this one's.
                    operation.leave()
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


def load_chosen(
    operation: Operation,
    choose: Callable[[Copy | None], Copy | None],
    reading: Callable[[Copy], contextlib.AbstractContextManager[Location | _engine.Source]],
    like: Any,
    options: load_api.Options,
) -> Loaded | None:
    """Loads the copy of a step that `choose` returns, if any. It never falls back to another.

    If another job deletes that copy meanwhile, all processes call `choose` again with the lost one.
    """
    lost = None
    for _ in range(MOST_ATTEMPTS):
        if (copy := choose(lost)) is None:
            return None
        try:
            return Loaded(_load_copy(operation.group, reading(copy), like, options))
        except (CorruptError, NotFoundError, PeerError) as error:
            if not _agree_on_cause(operation, error).is_gone or copy == lost:
                # All processes raise now, and news of another's error would replace this one's.
                operation.leave()
                raise
            lost = copy
    raise NotFoundError(OUTPACED)


def _agree_on_cause(operation: Operation, error: Exception) -> _Cause:
    """A round after a failed load, since one process may see what the others only hear of."""
    if is_absent(error):
        raise error

    def merge(causes: list[_Cause]) -> _Cause:
        return _Cause(max(c.damage for c in causes), any(c.is_gone for c in causes))

    # A step with absent chunks may be whole, so it must not be passed over as damaged.
    is_damage = isinstance(error, CorruptError) and not isinstance(error, AbsentChunksError)
    seen = _Cause(str(error) if is_damage else "", isinstance(error, NotFoundError))
    return operation.gather("agree", seen, merge)


def _load_copy(
    group: ProcessGroup,
    reading: contextlib.AbstractContextManager[Location | _engine.Source],
    like: Any,
    options: load_api.Options,
) -> Any:
    """Loads one copy of a step, in all of `group` together."""
    with contextlib.ExitStack() as stack:
        # The processes that have found the step must not wait for this one in the load.
        with declining("load", group):
            path = stack.enter_context(reading)
        return load_api.run(path, like, options, collective=group.size > 1)


def _set_aside(place: Resumable, step: int) -> _Fate:
    try:
        path = place.set_aside(step)
    except OSError as error:
        return _Fate(f"It could not be moved aside: {error.strerror or error}.")
    if path is None:
        return _Fate("Another library wrote it, so it stays where it is.", is_foreign=True)
    return _Fate(f"It is now at {_engine.printable(path)}.")
