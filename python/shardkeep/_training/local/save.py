"""Saves one step to the hosts' own folders, and commits it once its copies are whole."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection

from shardkeep import _engine
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import AlreadyExistsError, CorruptError, StorageError, is_absent
from shardkeep._records import ProcessReport, Sizes, Transaction
from shardkeep._save import handshake
from shardkeep._save.native import NativeDestination, Options
from shardkeep._training.local import placement
from shardkeep._training.local.hosts import Hosts
from shardkeep._training.local.survey import SpreadStep
from shardkeep._training.steps import advice

KIND = "local save"
# The root spreads down a tree, in which this many hosts fetch it from each.
_FAN_OUT = 8
# How long to wait for the draft to come down that tree, before asking the primary's host itself.
_SECONDS_FOR_DRAFT = 10


class HostsDestination(NativeDestination):
    """A save to the hosts takes these steps, with a round of all processes after each:

    1. Agree on the hosts, and on the step that they hold.
    2. Agree on the tree, and on the name of the new step's folder.
    3. Each process writes its share. The primary then makes a draft of the root.
    4. Each host fetches the draft, and the shares of which it is to hold copies.
    5. Each host turns the draft into the root.

    Only then does any host remove the previous step. So one of the two is always whole. If the new
    step has diverged, the last one that had not stays too.
    """

    is_local = True
    name: str

    def __init__(
        self,
        hosts: Hosts,
        step: int,
        options: Options,
        note_commit: Callable[[int, Collection[str]], None],
    ) -> None:
        super().__init__(hosts.folder, dataclasses.replace(options, base=None, progress=False))
        self.name = f"local step {step} of {_engine.printable(hosts.directory)}"
        self._hosts = hosts
        self._step = step
        # The primary calls this with the step and its nonfinite leaves.
        self._note_commit = note_commit
        # The name of the new step's folder, for as long as a failure should remove it.
        self._debris: str | None = None
        self._is_publishing = False

    def join(self, group: ProcessGroup) -> Operation:
        return Operation(KIND, group, subject=self.name)

    def begin(self) -> None:
        self._hosts.catch_up(self.operation)
        self._folder = handshake.agree(self.operation, self._save, self.name, False, self._claim).id
        self._debris = self._folder
        self._local = self._hosts.on_this_host(self._folder)
        self._hosts.make_room(self._folder)

    def write(self) -> ProcessReport:
        """Returns once this host has its copies and the root."""
        operation = self.operation
        self._local.begin()
        report = self._write_to(self._local)

        self.phases.enter("copy")
        draft = operation.gather("draft", report.message, self._put_draft)
        self._sizes, shares, self._spared = draft
        self._spread = self._placed(self._folder, shares)
        operation.phase = "copy"
        try:
            self._fetch_copies(self._local, self._spread)
        except (CorruptError, StorageError):
            # A process that has failed removes its files, and may stop its server too.
            operation.look_for_failure()
            raise

        self.phases.enter("commit")
        self._is_publishing = True
        operation.barrier("copy")
        if self._hosts.roster.is_leader:
            self._local.publish()
        # Other hosts may remove the previous step even if this one never hears the verdict.
        self._debris = None
        return report._replace(message=b"")

    def commit(self, reports: list[bytes]) -> Sizes:
        """By now all hosts have the root, and none has removed an earlier step."""
        self._hosts.record.disown_abandoned_steps()
        self._hosts.record.note_local_commit(self._folder)
        return self._sizes

    def after_commit(self) -> None:
        hosts = self._hosts
        hosts.finite = next((kept for kept in hosts.kept if kept.number == self._spared), None)
        hosts.newest = self._spread
        hosts.found = hosts.found._replace(steps=hosts.kept[::-1], strays=[])
        hosts.prune(_engine.parse_local_name(self._folder).run)
        if self.operation.is_primary:
            self._note_commit(self._step, self._save.nonfinite_names())

    def abort(self) -> None:
        self._save.abort()
        failure = self.operation.failure
        # A process that has died may have committed first.
        may_be_committed = self._is_publishing and failure is not None and is_absent(failure)
        if self._debris is not None and not may_be_committed:
            self._hosts.remove(self._debris)

    def _claim(self) -> Transaction:
        """In the primary: records the save in the run, and names the new step's folder."""
        hosts = self._hosts
        if hosts.newest and hosts.newest.number > self._step:
            if not self.options.overwrite:
                later = f"local step {hosts.newest.number}"
                raise AlreadyExistsError(advice.for_step_below(self._step, later))
            hosts.record.abandon(self._step)
        hosts.warn_if_too_few()
        run = hosts.record.begin_save(self._step, overwrite=self.options.overwrite)
        return Transaction(run.name_for(self._step, hosts.directory_hash, self._id), marker="")

    def _put_draft(self, reports: list[bytes]) -> tuple[Sizes, list[int], int | None]:
        """Returns the sizes, the shares that have data, and an earlier step that is to stay."""
        sizes, shares = self._save.put_draft(self._local, reports)
        spared = self._hosts.step_to_spare(self._folder, self._save.nonfinite_names())
        return sizes, shares, spared

    def _placed(self, name: str, shares: list[int]) -> SpreadStep:
        """The step as it will be. The first holder of each share is the host that wrote it."""
        roster = self._hosts.roster
        targets = placement.copy_targets(roster.sites, self._hosts.replicas)
        writers = {p: number for number, host in enumerate(roster.hosts) for p in host.positions}
        holders = {share: [writers[share], *targets[writers[share]]] for share in shares}
        return SpreadStep(name, list(range(len(roster.hosts))), holders)

    def _fetch_copies(self, local: _engine.LocalStep, step: SpreadStep) -> None:
        """The processes of one host divide its copies among them."""
        roster = self._hosts.roster
        positions = roster.hosts[roster.host].positions
        wanted = [share for share, hosts in step.holders.items() if roster.host in hosts[1:]]
        own = wanted[positions.index(roster.position) :: len(positions)]
        if roster.is_leader and roster.host > 0:
            self._fetch_draft(local, (roster.host - 1) // _FAN_OUT)
        elif own:
            self._fetch_draft(local, roster.host)
        if own:
            sources = {share: roster.routes(step.holders[share][:1]) for share in own}
            local.copy_shares(sources, self.operation.monitor)

    def _fetch_draft(self, local: _engine.LocalStep, host: int) -> None:
        """The primary's host has had the draft since the last round, so it needs no wait."""
        roster = self._hosts.roster
        if host != 0:
            with contextlib.suppress(StorageError):
                local.fetch_draft(roster.address(host), _SECONDS_FOR_DRAFT, self.operation.monitor)
                return
        local.fetch_draft(roster.address(0), 0, self.operation.monitor)
