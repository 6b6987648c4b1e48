"""Gives the calls that processes make together the same mailbox in each of them.

The calls of one series are numbered in their order. Two things put a process's count out of step,
and it then moves on by itself:

- Other processes made a call that this one did not, and gave it up. This one passes over that
  number, unless its own call has the same signature. Then it may be late, and fails as they did.
  `strays` refuses the next call if that guess could pair two different steps.
- This process has replaced one that died. It passes over all calls that have failed or ended.
"""

import collections
import contextlib
import secrets
import threading
from collections.abc import Mapping

from shardkeep import _jax_private
from shardkeep._distributed import notices, strays
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.kv_store import Coordinator, Mailbox
from shardkeep._distributed.neighbours import Neighbours
from shardkeep._distributed.notices import Notice
from shardkeep._distributed.pings import Responder
from shardkeep._distributed.signature import Signature, short_hash
from shardkeep._distributed.strays import Attendance, FailedCall, FailedCalls
from shardkeep._errors import MismatchError, PeerError

# By the coordinator's address and this process's rank.
_members: dict[tuple[str, int], "Member"] = {}


class Call:
    """One process's part in one call. Making it takes no request, and fixes its place in order."""

    def __init__(self, series: "Series", signature: Signature) -> None:
        self.series = series
        self.signature = signature
        self.number: int | None = None
        # Whether it repeats a call that all processes refuse. It then gets no number.
        self.is_refused = False
        # An earlier exchange has shown that all processes are past the calls up to this number.
        self.settled = series.settled
        self.thread = threading.get_ident()

    def join(self) -> Mailbox:
        """The call's mailbox. It takes a lock, so the main thread should not be the one to ask."""
        self.series.assign_number(self)
        if self.number is None:
            raise strays.refusal()
        return self.series.mailbox(self.number)

    def report(self) -> bytes:
        """What this process sends in the first round about its earlier calls that failed."""
        return self.series.failed.report(self.signature, self.settled)

    def note_meeting(self) -> None:
        """Notes that the first round has ended well, so all processes are in this call."""
        self.series.failed.forget_before(self.number or 0, self.settled)

    def note_failure(self, attendance: Attendance) -> None:
        """Notes that the first round has failed."""
        if self.number is not None:
            self.series.note_failure(
                FailedCall(self.number, self.signature, attendance, self.thread)
            )

    def leave(self) -> None:
        """Says, once, that this process is done with the mailbox."""
        if self.number is not None:
            self.series.leave(self.number)


class Series:
    """The calls of one kind among one group. Each has a numbered folder in `folder`.

    The key `latest` in `record` outlasts them. It has the highest number that the primary left.
    """

    def __init__(
        self,
        member: "Member",
        group: ProcessGroup,
        folder: Mailbox,
        record: Mailbox,
        key: str | None,
    ) -> None:
        """`key` names the series in all processes. One that is within a call has none."""
        self.member = member
        self.group = group
        self._folder = folder
        self._record = record
        self.key = key
        self.failed = FailedCalls()
        # Calls that have no number yet. It has no lock, which a signal handler could find held.
        self._unnumbered: collections.deque[Call] = collections.deque()
        self._numbering = threading.Lock()
        self._recording = threading.Lock()
        self._last = self._recorded = 0
        self._has_caught_up = False

    @property
    def settled(self) -> int:
        return 0 if self.key is None else self.member.settled.get(self.key, 0)

    def note_failure(self, call: FailedCall) -> None:
        # The program does not make the calls of an inner series, so none of those is stray.
        if self.key is not None:
            self.failed.add(call)

    def next_call(self, signature: Signature) -> Call:
        call = Call(self, signature)
        self._unnumbered.append(call)
        return call

    def within(self, mailbox: Mailbox) -> "Series":
        """A new series of the same group, all of whose keys are deleted with `mailbox`."""
        folder = mailbox.child("calls")
        record = mailbox.child("record")
        return Series(self.member, self.group, folder, record, key=None)

    def mailbox(self, number: int) -> Mailbox:
        return self._folder.child(number)

    def assign_number(self, call: Call) -> None:
        """Numbers or refuses `call`, after all that were made before it."""
        with self._numbering:
            while call.number is None and not call.is_refused:
                first = self._unnumbered.popleft()
                if self.failed.refuses(first.signature, first.settled):
                    first.is_refused = True
                    continue
                try:
                    self._pass_over_others(first)
                finally:
                    self._last = first.number = self._last + 1

    def leave(self, number: int) -> None:
        """The last process to leave a call deletes its folder."""
        mailbox = self.mailbox(number)
        with contextlib.suppress(PeerError):
            if self.group.is_primary:
                with self._recording:
                    self._recorded = max(self._recorded, number)
                    self._record.write("latest", b"%d" % self._recorded)
            # If this counted twice, the folder could go while a process still needs it.
            if mailbox.count("left", self.group, retry=False) == self.group.size:
                mailbox.remove()

    def _pass_over_others(self, call: Call) -> None:
        if not self._has_caught_up and self.member.has_rejoined():
            self._catch_up()
        self._has_caught_up = True
        while self._last < call.settled:
            self._last += 1
            self.leave(self._last)
        while (notice := notices.read(self.mailbox(self._last + 1), 1)) and notice.is_given_up:
            theirs = Signature(*notice.signature)
            self.note_failure(FailedCall(self._last + 1, theirs, Attendance.MISSED, call.thread))
            if call.signature.matches(theirs):
                return
            self._last += 1
            self.leave(self._last)

    def _catch_up(self) -> None:
        """Passes over the calls that this process's predecessor made, or that failed without it."""
        calls: dict[int, dict[str, bytes]] = collections.defaultdict(dict)
        for path, value in self._folder.read_all().items():
            folder, _, key = path.partition("/")
            calls[int(folder)][key] = value
        self._recorded = int(self._record.read("latest") or 0)
        self._last = max(self._last, self._recorded)
        rank = self.group.rank
        traces = {notices.entry_key(1), f"from/1/{rank}", f"heartbeats/{rank}"}
        for number, keys in sorted(calls.items()):
            if number > self._last and traces.isdisjoint(keys):
                continue
            self._last = max(self._last, number)
            entries = (Notice.decode(value) for key, value in keys.items() if key[:4] == "log/")
            has_failed = any(notice and notice.is_failure for notice in entries)
            # In a call that ended well, the predecessor may be among those that have left.
            if has_failed or not any(key.startswith("left") for key in keys):
                notice = Notice(f"process {rank} died, and has restarted", rank, has_restarted=True)
                notices.announce(self.mailbox(number), notice)
                self.leave(number)


class Member:
    """What one process keeps about its calls through the coordinator, from its start to its end."""

    def __init__(self, coordinator: Coordinator, rank: int) -> None:
        self.coordinator = coordinator
        self._rank = rank
        self._token = secrets.token_hex(8).encode()
        self._calls = Mailbox(coordinator, "shardkeep")
        # A few keys for each process and each series, which stay for as long as the job runs.
        self.records = Mailbox(coordinator, "shardkeep-records")
        self.pings = self.records.child("liveness")
        self.responder = Responder(coordinator, self.pings, rank)
        self.neighbours = Neighbours(self.records.child("hosts"), rank)
        self._series: dict[tuple[str, ProcessGroup], Series] = {}
        # By a series' key: no call that this process makes from now on has this number, or less.
        self.settled: dict[str, int] = {}
        self._has_rejoined: bool | None = None

    def series(self, name: str, group: ProcessGroup) -> Series:
        if (series := self._series.get((name, group))) is None:
            key = short_hash((name, list(group.ranks)))
            series = Series(self, group, self._calls.child(key), self.records.child(key), key)
        return self._series.setdefault((name, group), series)

    def latest_failures(self, group: ProcessGroup) -> dict[str, int]:
        """For each series within `group`, the number of this thread's latest call that failed."""
        latest = {}
        for series in self._series.copy().values():
            number = series.failed.latest_of(threading.get_ident())
            if number > series.settled and set(series.group.ranks).issubset(group.ranks):
                assert series.key is not None
                latest[series.key] = number
        return latest

    def settle(self, numbers: Mapping[str, int]) -> None:
        """Notes the `latest_failures` of all processes, which an exchange has shared."""
        for key, number in numbers.items():
            self.settled[key] = max(number, self.settled.get(key, 0))

    def has_rejoined(self) -> bool:
        """Whether another process has had this one's rank."""
        if self._has_rejoined is None:
            first = self.records.claim(f"members/{self._rank}", self._token)
            self._has_rejoined = first != self._token
        return self._has_rejoined


def next_call(series: str, group: ProcessGroup, subject: str = "") -> Call:
    """This process's next call in `series`. The nth call gets the same mailbox in every process."""
    member = this_member(group.rank)
    member.responder.start()
    return member.series(series, group).next_call(Signature.of(subject))


def this_member(rank: int) -> Member:
    """This process, whose index in the job is `rank`. It takes no request."""
    if (state := _jax_private.distributed_state()) is None:
        raise MismatchError(
            "JAX has several processes, but no coordinator through which they could make this call"
            " together. Call jax.distributed.initialize() at the start of the program."
        )
    address = state.coordinator_address
    if (member := _members.get((address, rank))) is None:
        # The coordinator is in the process whose `process_id` is 0. TPUs number them otherwise.
        # So its rank is known only in that process, or where ids and ranks seem to agree.
        host = rank if state.process_id == 0 else 0 if state.process_id == rank else None
        coordinator = Coordinator(state.client, address, host, lambda: state.client is not None)
        member = _members.setdefault((address, rank), Member(coordinator, rank))
    member.coordinator.client = state.client
    return member
