"""What a process knows of the local folders of all hosts, and how it finds out."""

import json
from collections.abc import Collection
from typing import Any

from shardkeep import _engine, _threads
from shardkeep._arguments import Location
from shardkeep._distributed.operation import Operation
from shardkeep._errors import CheckpointError, StorageError, log
from shardkeep._records import HeldStep
from shardkeep._training.local import roster
from shardkeep._training.local.roster import Roster
from shardkeep._training.local.survey import SpreadStep, Survey
from shardkeep._training.steps import run_file


class Hosts:
    """The local steps of one run. One thread at a time changes this, in all processes alike."""

    def __init__(self, folder: Location, directory: Location, replicas: int) -> None:
        self.folder, self.directory, self.replicas = folder, directory, replicas
        self.directory_hash = roster.directory_hash(directory)
        self.run_file = run_file.CachedRunFile(directory)
        self._roster: Roster | None = None
        # The newest step that is whole. It means nothing until `is_known`.
        self.newest: SpreadStep | None = None
        self.is_known = False
        self._has_warned_of_hosts = False

    @property
    def roster(self) -> Roster:
        assert self._roster is not None
        return self._roster

    @property
    def is_serving(self) -> bool:
        return self._roster is not None

    def leave(self) -> None:
        """Stops this process's server."""
        self._roster = None

    def survey(self, operation: Operation, *, create: bool) -> Survey:
        """Looks at every host's folder. With `create`, a run that has no file gets one."""
        self.is_known = False
        run = None
        if operation.is_primary:
            run = _threads.submit(lambda: self.run_file.reload(create=create), "shardkeep-run-file")

        def combine(messages: list[bytes]) -> bytes:
            assert run is not None
            of_leaders = (json.loads(messages[host.positions[0]]) for host in self.roster.hosts)
            held = [[HeldStep._make(step) for step in steps] for steps in of_leaders]
            return Survey.of(held, run.result(), self.run_file.abandoned_from).encode()

        try:
            self._roster = roster.join(operation, self.folder, self.directory, self.replicas)
            own = self._held(inspect=True) if self.roster.is_leader else []
            survey = Survey.decode(operation.decide("survey", json.dumps(own).encode(), combine))
        finally:
            if run is not None:
                run.wait()
        self.newest = next((step for step in survey.steps if step.is_whole), None)
        self.is_known = True
        return survey

    def catch_up(self, operation: Operation, *, create: bool) -> None:
        """Makes a survey, unless all processes already know the same."""
        is_ready = self.is_known and self.is_serving
        known = [self.roster.token, self.newest and self.newest.name] if is_ready else None

        def compare(messages: list[bytes]) -> bytes:
            return b"same" if is_ready and len(set(messages)) == 1 else b""

        if not operation.decide("compare", json.dumps(known).encode(), compare):
            self.survey(operation, create=create)

    def newest_number(self) -> int | None:
        """Asks no other process. Before a survey, it goes by this host's folder."""
        if self.is_known:
            return None if self.newest is None else self.newest.number
        name = self._newest_on_this_host()
        return None if name is None else _engine.parse_local_name(name).step

    def newest_metrics(self) -> dict[str, Any]:
        """Those of the step that `newest_number` gives, which must not be None."""
        if self.is_known and self.is_serving and self.newest is not None:
            return self.open(self.newest, self.directory).source().metrics()
        name = self.newest.name if self.is_known and self.newest else self._newest_on_this_host()
        assert name is not None
        return _engine.Source(self.folder.child(name)).metrics()

    def on_this_host(self, name: str) -> _engine.LocalStep:
        return _engine.LocalStep(self.folder, name, self.roster.token)

    def open(self, step: SpreadStep, directory: Location) -> _engine.SpreadStep:
        """Reads each share from its nearest holder, and last from the same save in `directory`."""
        routes = self.roster.routes
        return self.on_this_host(step.name).open(
            f"local step {step.number} of {_engine.printable(directory)}",
            routes(step.roots),
            {share: routes(hosts) for share, hosts in step.holders.items()},
            directory.child(_engine.step_name(step.number)),
        )

    def prune(self, *, sparing: Collection[str] = ()) -> None:
        """Removes all steps but the newest from this host, also an earlier run's at our path."""
        if not self.roster.is_leader:
            return
        kept = {*sparing, self.newest and self.newest.name}
        for held in self._held(inspect=False):
            if held.name not in kept:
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

    def _newest_on_this_host(self) -> str | None:
        names = [held.name for held in self._held(inspect=False) if held.has_root]
        run = run_file.read(self.directory) if names else None
        return next((name for name in reversed(names) if run and run.admits(name)), None)

    def _held(self, *, inspect: bool) -> list[HeldStep]:
        """A folder that cannot be read counts as lost."""
        try:
            held = _engine.held_steps(self.folder, inspect)
        except StorageError as error:
            log.warning("The local folder cannot be read: %s", error)
            return []
        parse = _engine.parse_local_name
        return [step for step in held if parse(step.name).directory == self.directory_hash]
