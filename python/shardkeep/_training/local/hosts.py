"""What a process knows of the local folders of all hosts, and how it finds out."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from shardkeep import _engine
from shardkeep._arguments import Location
from shardkeep._distributed.compare import first_differing
from shardkeep._distributed.operation import Operation
from shardkeep._errors import (
    CheckpointError,
    CorruptError,
    NotFoundError,
    PeerError,
    StorageError,
    is_absent,
    log,
)
from shardkeep._records import HeldStep
from shardkeep._training.divergence import CountedStep, Judge
from shardkeep._training.local import network, roster
from shardkeep._training.local.roster import Roster
from shardkeep._training.local.survey import SpreadStep, Survey
from shardkeep._training.steps import run_file
from shardkeep._training.steps.folder import FolderPlace
from shardkeep._training.steps.summaries import UNREADABLE

# How often a survey looks at a folder again, because another job has replaced a step in it.
_MOST_LOOKS = 20


class Hosts:
    """The local steps of one run. One thread at a time changes this, in all processes alike."""

    def __init__(self, folder: Location, place: FolderPlace, replicas: int) -> None:
        # A mistake in these shows now, and not at the first save.
        network.settings()
        self.folder = folder
        self.directory = place.location
        self.replicas = replicas
        self.directory_hash = roster.directory_hash(place.location)
        self.record = place.record
        self.record.has_hosts = True
        self._roster: Roster | None = None
        # What the last survey found.
        self.found = Survey([], [])
        # The newest step that is whole. It means nothing until `is_known`.
        self.newest: SpreadStep | None = None
        # If that has diverged, the last one that had not. It stays too.
        self.finite: SpreadStep | None = None
        self.is_known = False
        self._judge = Judge()
        # By its name, the nonfinite leaves of a step that was saved or judged lately.
        self._nonfinite: dict[str, frozenset[str]] = {}
        self._opened: _engine.SpreadStep | None = None
        self._has_warned_of_hosts = False

    @property
    def roster(self) -> Roster:
        assert self._roster is not None
        return self._roster

    @property
    def is_serving(self) -> bool:
        return self._roster is not None

    @property
    def kept(self) -> list[SpreadStep]:
        """The steps that the hosts keep, ascending: `finite` and `newest`, where they exist."""
        return [step for step in (self.finite, self.newest) if step is not None]

    def leave(self) -> None:
        """Stops this process's server."""
        self._roster = None

    def survey(self, operation: Operation) -> None:
        """Looks at every host's folder. It changes no step, and not the run file."""
        self.is_known = False
        run = None
        damage = ""
        if operation.is_primary:
            # First, so that it cannot name a step that was saved after the look at the hosts.
            try:
                run = self.record.reload()
            except CorruptError as error:
                damage = str(error)

        def combine(reports: list[tuple[list[HeldStep], str]]) -> tuple[Survey, int | None]:
            by_host = [reports[host.positions[0]] for host in self.roster.hosts]
            outage = max(outage for _, outage in by_host)
            survey = Survey.of([held for held, _ in by_host], run, self.directory_hash)
            found = survey._replace(damage=damage, outage=outage, diverged=self._diverged(survey))
            return found, self.record.abandoned_from

        runs = [] if run is None else run.ids
        self._roster = roster.join(
            operation, self.folder, self.directory, self.replicas, runs, self._stop_server
        )
        own = self._inspect() if self.roster.is_leader else ([], "")
        self.found, abandoned_from = operation.gather("survey", own, combine)
        self.go_on_below(abandoned_from)
        self.is_known = True

    def go_on_below(self, limit: int | None) -> None:
        """Makes `newest` the last whole step that the survey found, of those below `limit`."""
        whole = (step for step in self.found.steps if step.is_whole)
        below = [step for step in whole if limit is None or step.number < limit]
        self.newest = next(iter(below), None)
        finite = next((step for step in below if step.number not in self.found.diverged), None)
        self.finite = None if finite is self.newest else finite

    def step_to_spare(self, name: str, nonfinite: Collection[str]) -> int | None:
        """In the primary: the step that must outlast a new save, because that has diverged."""
        number = _engine.parse_local_name(name).step
        earlier = [step.name for step in self.kept if step.number < number]
        self._nonfinite = {old: self._nonfinite[old] for old in earlier if old in self._nonfinite}
        self._nonfinite[name] = frozenset(nonfinite)
        if not nonfinite:
            return None
        divergence = self._judge.diverged(self._counted([*earlier, name], self.kept)).get(number)
        return None if divergence is None else divergence.finite_step

    def catch_up(self, operation: Operation) -> None:
        """Makes a survey, unless all processes already know the same."""
        is_ready = self.is_known and self.is_serving
        known = [self.roster.token, *(step.name for step in self.kept)] if is_ready else None
        is_same = operation.gather("compare", known, lambda states: first_differing(states) is None)
        if not (is_ready and is_same):
            self.survey(operation)

    def numbers(self) -> list[int]:
        """The numbers of the steps that are kept, ascending.

        This asks no other process. Before a survey, it goes by this host's folder.
        """
        return list(self.names())

    def names(self) -> dict[int, str]:
        """The folder's name for each step that `numbers` lists."""
        return {_engine.parse_local_name(name).step: name for name in self._kept_names()}

    def counted_steps(self) -> list[CountedStep]:
        """The steps that are kept, with their nonfinite leaves."""
        return self._counted(self._kept_names(), self.kept if self.is_known else ())

    def nonfinite_in(self, name: str) -> frozenset[str]:
        """The nonfinite leaves of a step that the last survey found."""
        return self._read_nonfinite(name, self.found.steps)

    def metrics(self, number: int) -> dict[str, Any]:
        """The metrics of a step that `numbers` lists."""
        names = self.names()
        if number not in names:
            raise NotFoundError(f"local step {number} has just been replaced")
        return self._source(names[number], self.kept if self.is_known else ()).metrics()

    def on_this_host(self, name: str) -> _engine.LocalStep:
        return _engine.LocalStep(self.folder, name, self.roster.token)

    def _open(self, step: SpreadStep, directory: Location) -> _engine.SpreadStep:
        """Reads each share from its nearest holder, and last from the same save in `directory`."""
        routes = self.roster.routes
        return self.on_this_host(step.name).open(
            f"local step {step.number} of {_engine.printable(directory)}",
            routes(step.roots),
            {share: routes(hosts) for share, hosts in step.holders.items()},
            directory.child(_engine.step_name(step.number)),
        )

    @contextlib.contextmanager
    def reading(
        self, step: SpreadStep, directory: Location | None = None
    ) -> Iterator[_engine.Source]:
        """Surrounds a load. It raises `NotFoundError` if another job replaces the step meanwhile.

        `directory` is the run's, with other storage options.
        """
        try:
            self._opened = self._open(step, directory or self.directory)
            yield self._opened.source()
        except (CorruptError, PeerError, StorageError) as error:
            if is_absent(error) or not self.is_gone(step):
                raise
            raise NotFoundError(
                f"local step {step.number} was deleted or replaced while it was being read"
            ) from None

    def damage_found(self, step: SpreadStep) -> list[tuple[int, int]]:
        """Each share of the step last read in which this process found damage, with its host."""
        assert self._opened is not None
        order = self.roster.nearest_first
        return [(share, order(step.holders[share])[n]) for share, n in self._opened.damaged()]

    def is_gone(self, step: SpreadStep) -> bool:
        """Whether this host has removed a step that it had. A step's root goes first."""
        return self.roster.host in step.roots and step.name not in self._committed_here()

    def make_room(self, name: str) -> None:
        """Removes old steps before the save of `name`, but no committed one above `newest`."""
        newest = -1 if self.newest is None else self.newest.number
        later = [step.name for step in self.found.steps if step.number > newest]
        self.prune(_engine.parse_local_name(name).run, sparing=[name, *later])

    def prune(self, run: int, *, sparing: Collection[str] = ()) -> None:
        """Removes all of a run's steps from this host but those that are `kept`."""
        if not self.roster.is_leader:
            return
        kept = {*sparing, *(step.name for step in self.kept)}
        for held in self._held():
            is_own = _engine.parse_local_name(held.name).run == run
            if held.name not in kept and (is_own or held.name in self.found.inherited):
                self.remove(held.name)

    def remove(self, name: str) -> None:
        try:
            self.on_this_host(name).remove()
        except CheckpointError as error:
            log.warning("An old local step could not be removed: %s", error)

    def warn_if_too_few(self) -> None:
        count = len(self.roster.hosts)
        if count <= self.replicas and not self._has_warned_of_hosts:
            self._has_warned_of_hosts = True
            log.warning(
                "replicas=%d needs %d hosts, and the job has %d, so local steps get %d copies on"
                " other hosts. Processes that share a local folder count as one host.",
                self.replicas,
                self.replicas + 1,
                count,
                count - 1,
            )

    def _stop_server(self) -> None:
        if self._roster is not None:
            self._roster = dataclasses.replace(self._roster, server=None)

    def _kept_names(self) -> list[str]:
        if self.is_known:
            return [step.name for step in self.kept]
        committed = self._committed_here()
        run = run_file.read(self.directory) if committed else None
        admitted = (name for name in committed if run and run.admits(name))
        names = {_engine.parse_local_name(name).step: name for name in admitted}
        if len(names) < 2:
            return list(names.values())
        newest = max(names)
        divergence = self._judge.diverged(self._counted(names.values(), ())).get(newest)
        numbers = [newest] if divergence is None else [divergence.finite_step, newest]
        return [names[number] for number in numbers]

    def _diverged(self, survey: Survey) -> list[int]:
        # Of two saves of one step, the later counts.
        whole = {step.number: step for step in reversed(survey.steps) if step.is_whole}
        if len(whole) < 2:
            return []
        names = [step.name for step in whole.values()]
        return list(self._judge.diverged(self._counted(names, list(whole.values()))))

    def _counted(self, names: Iterable[str], spread: Collection[SpreadStep]) -> list[CountedStep]:
        """Leaves out a step whose root is gone or damaged."""
        steps = []
        for name in names:
            parts = _engine.parse_local_name(name)
            read = functools.partial(self._reading_root, name, spread)
            with contextlib.suppress(*UNREADABLE):
                nonfinite = self._read_nonfinite(name, spread)
                steps.append(CountedStep(parts.step, parts.save_id, nonfinite, read))
        return steps

    def _read_nonfinite(self, name: str, spread: Collection[SpreadStep]) -> frozenset[str]:
        if (known := self._nonfinite.get(name)) is not None:
            return known
        leaves = _engine.list_leaves(self._source(name, spread))
        return frozenset(leaf.name for leaf in leaves if leaf.nonfinite)

    @contextlib.contextmanager
    def _reading_root(self, name: str, spread: Collection[SpreadStep]) -> Iterator[_engine.Source]:
        yield self._source(name, spread)

    def _source(self, name: str, spread: Collection[SpreadStep]) -> _engine.Source:
        """Opens a step to read its root, which may come from another host if `spread` has it."""
        step = next((step for step in spread if step.name == name), None)
        if step is not None and self.is_serving:
            return self._open(step, self.directory).source()
        return _engine.Source(self.folder.child(name))

    def _committed_here(self) -> list[str]:
        return [held.name for held in self._held() if held.has_root]

    def _held(self) -> list[HeldStep]:
        """The steps of all runs, by their names alone."""
        try:
            return _engine.held_steps(self.folder, False)
        except StorageError as error:
            log.warning("The local folder cannot be read: %s", error)
            return []

    def _inspect(self) -> tuple[list[HeldStep], str]:
        """The steps on this host that may be this run's, or else why its folder cannot be read.

        Another job may replace a step during the look, which would then show neither of the two.
        """

        def look(*, inspect: bool) -> list[HeldStep]:
            return _engine.held_steps(self.folder, inspect, (self.directory_hash, self.roster.runs))

        try:
            for _ in range(_MOST_LOOKS):
                held = look(inspect=True)
                committed = {step.name for step in held if step.has_root}
                if committed == {step.name for step in look(inspect=False) if step.has_root}:
                    break
        except StorageError as error:
            log.warning("The local folder cannot be read: %s", error)
            return [], str(error)
        return held, ""
