"""Saves one step to the hosts' own folders, and commits it once its copies are whole."""

import contextlib
import dataclasses
import json
import secrets
import time
from collections.abc import Callable
from typing import Any

from shardkeep import _engine
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import AlreadyExistsError, StorageError, is_absent
from shardkeep._records import Sizes, Transaction
from shardkeep._save import handshake
from shardkeep._save.api import Options, SaveJob, SaveReport
from shardkeep._training.local import placement
from shardkeep._training.local.hosts import Hosts
from shardkeep._training.local.survey import SpreadStep
from shardkeep._training.steps import advice

KIND = "local save"
# The root spreads down a tree, in which this many hosts fetch it from each.
_FAN_OUT = 8
# How long to wait for the draft to come down that tree, before asking the primary's host itself.
_SECONDS_FOR_DRAFT = 10


class LocalSaveJob(SaveJob):
    """Takes these steps, with a round of all processes after each:

    1. Agree on the hosts, and on the step that they hold.
    2. Agree on the tree, and on the name of the new step's folder.
    3. Each process writes its share. The primary then makes a draft of the root.
    4. Each host fetches the draft, and the shares of which it is to hold copies.
    5. Each host turns the draft into the root.

    Only then does any host remove the previous step. So one of the two is always whole. If the new
    step has diverged, the last one that had not stays too.

    If there is a `feeder`, it starts a save to `directory` whose snapshot feeds this one too.
    """

    def __init__(
        self,
        hosts: Hosts,
        step: int,
        tree: Any,
        options: Options,
        feeder: Callable[[SaveJob], None] | None = None,
    ) -> None:
        self._hosts, self._step, self._feeder = hosts, step, feeder
        # The name of the new step's folder, for as long as a failure should remove it.
        self._debris: str | None = None
        self._is_publishing = False
        self._subject = f"local step {step} of {_engine.printable(hosts.directory)}"
        options = dataclasses.replace(options, base=None, progress=False)
        super().__init__(hosts.folder, tree, options, save_id=secrets.token_hex(16))

    def _join(self, group: ProcessGroup) -> Operation:
        return Operation(KIND, group, subject=self._subject)

    def prepare(self) -> None:
        super().prepare()
        self.title = f"The save of {self._subject}"

    def feed(self, *, background: bool, is_working: bool) -> None:
        feeder, self._feeder = self._feeder, None
        if feeder is None:
            super().feed(background=background, is_working=is_working)
        else:
            feeder(self)
            self._seconds["snapshot"] = self._stopwatch.stall()

    def discard(self) -> None:
        if self._save is not None:
            self._save.abort()
        failure = self.operation.failure
        # A process that has died may have committed first.
        may_be_committed = self._is_publishing and failure is not None and is_absent(failure)
        if self._debris is not None and not may_be_committed:
            self._hosts.remove(self._debris)

    def _write_and_commit(self) -> SaveReport:
        save, operation, hosts = self._save, self.operation, self._hosts
        assert save is not None
        started = time.perf_counter()
        hosts.catch_up(operation)
        name = self._debris = handshake.agree(operation, save, self._subject, False, self._name).id
        local, roster = hosts.on_this_host(name), hosts.roster
        hosts.make_room(name)

        begun, operation.phase = time.perf_counter(), "write"
        local.begin()
        compression = self._options.compression
        report = save.write_share(local, compression=compression, memory_limit=self._half_limit)

        def put_draft(reports: list[bytes]) -> bytes:
            draft = save.put_draft(local, reports)
            return json.dumps([*draft, hosts.step_to_spare(name, save.nonfinite_names())]).encode()

        wrote = time.perf_counter()
        fields, shares, spared = json.loads(operation.decide("draft", report.message, put_draft))
        sizes, step = Sizes._make(fields), self._placed(name, shares)
        operation.phase = "copy"
        self._fetch_copies(local, step)

        copied, self._is_publishing = time.perf_counter(), True
        operation.barrier("copy")
        if roster.is_leader:
            local.publish()
        # Other hosts may remove the previous step even if this one never hears the verdict.
        self._debris = None
        operation.decide("commit", b"", lambda _: self._note_commit(name))
        ended = time.perf_counter()
        hosts.finite = next((kept for kept in hosts.kept if kept.number == spared), None)
        hosts.newest = step
        hosts.found = hosts.found._replace(steps=hosts.kept[::-1], strays=[])
        hosts.prune(_engine.parse_local_name(name).run)

        self.fed.wait()
        phases = {"begin": begun - started, "write": wrote - begun, "copy": copied - wrote}
        seconds = self._seconds | phases | {"commit": ended - copied, "total": ended - self._began}
        written = report.written_bytes + (sizes.root_bytes if operation.is_primary else 0)
        return SaveReport(sizes.nbytes, sizes.stored_bytes, written, seconds, is_local=True)

    def _name(self) -> Transaction:
        hosts = self._hosts
        if hosts.newest and hosts.newest.number > self._step:
            if not self._options.overwrite:
                later = f"local step {hosts.newest.number}"
                raise AlreadyExistsError(advice.for_step_below(self._step, later))
            hosts.record.abandon(self._step)
        hosts.warn_if_too_few()
        run = hosts.record.begin_save(self._step, overwrite=self._options.overwrite)
        assert self.save_id is not None
        return Transaction(run.name_for(self._step, hosts.directory_hash, self.save_id), marker="")

    def _note_commit(self, name: str) -> bytes:
        """In the primary, once all hosts have the root and before any removes an earlier step."""
        self._hosts.record.disown_abandoned_steps()
        self._hosts.record.note_local_commit(name)
        return b""

    def _placed(self, name: str, shares: list[int]) -> SpreadStep:
        """The step as it will be. The first holder of each share is the host that wrote it."""
        roster = self._hosts.roster
        targets = placement.copy_targets(roster.slices, self._hosts.replicas)
        writers = {p: number for number, host in enumerate(roster.hosts) for p in host.positions}
        holders = {share: [writers[share], *targets[writers[share]]] for share in shares}
        return SpreadStep(name, list(range(len(roster.hosts))), holders)

    def _fetch_copies(self, local: _engine.LocalStep, step: SpreadStep) -> None:
        """The processes of one host divide its copies among them."""
        roster, monitor = self._hosts.roster, self.operation.monitor
        positions = roster.hosts[roster.host].positions
        wanted = [share for share, hosts in step.holders.items() if roster.host in hosts[1:]]
        own = wanted[positions.index(roster.position) :: len(positions)]
        if roster.is_leader and roster.host > 0:
            self._fetch_draft(local, (roster.host - 1) // _FAN_OUT)
        elif own:
            self._fetch_draft(local, roster.host)
        if own:
            sources = {share: roster.routes(step.holders[share][:1]) for share in own}
            local.copy_shares(sources, monitor)

    def _fetch_draft(self, local: _engine.LocalStep, host: int) -> None:
        """The primary's host has had the draft since the last round, so it needs no wait."""
        roster = self._hosts.roster
        if host != 0:
            with contextlib.suppress(StorageError):
                local.fetch_draft(roster.address(host), _SECONDS_FOR_DRAFT, self.operation.monitor)
                return
        local.fetch_draft(roster.address(0), 0, self.operation.monitor)
