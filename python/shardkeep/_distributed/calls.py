"""Gives the calls that processes make together the same mailbox in each of them.

The calls of one series are numbered in their order. Two things put a process's count out of step,
and it then moves on by itself:

- Other processes made a call that this one did not, and gave it up. This one passes over that
  number, unless its own call has the same signature. Then it is merely late, and fails as they did.
- This process has replaced one that died. It passes over all calls that have failed or ended.
"""

import collections
import contextlib
import hashlib
import inspect
import os
import secrets
import threading
from typing import NamedTuple

from shardkeep import _jax_private
from shardkeep._distributed import notices
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.kv_store import Coordinator, Mailbox
from shardkeep._distributed.notices import Notice
from shardkeep._errors import MismatchError, PeerError

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# By the coordinator's address and this process's rank.
_members: dict[tuple[str, int], "Member"] = {}


class Signature(NamedTuple):
    """What tells one call from the next in its series, as far as one process can see."""

    # A hash of the program's lines that led to the call.
    site: str
    # A hash of its path or name. It is empty if that is not known, and then matches any.
    subject: str

    @classmethod
    def of(cls, subject: str = "") -> "Signature":
        """The signature of the call that this thread is making."""
        lines, frame = [], inspect.currentframe()
        while frame is not None:
            if not frame.f_code.co_filename.startswith(_PACKAGE):
                lines.append((frame.f_code.co_name, frame.f_lineno))
            frame = frame.f_back
        return cls(_hash(lines), subject and _hash(subject))

    def matches(self, other: "Signature") -> bool:
        subjects = {self.subject, other.subject} - {""}
        return self.site == other.site and len(subjects) <= 1


class Call:
    """One process's part in one call. Making it takes no request, and fixes its place in order."""

    def __init__(self, series: "Series", signature: Signature) -> None:
        self.series, self.signature = series, signature
        self.number: int | None = None

    def join(self) -> Mailbox:
        """The call's mailbox. It takes a lock, so the main thread should not be the one to ask."""
        return self.series.mailbox(self.series.number(self))

    def leave(self) -> None:
        """Says, once, that this process is done with the mailbox."""
        if self.number is not None:
            self.series.leave(self.number)


class Series:
    """The calls of one kind among one group. Each has a numbered folder in `folder`.

    The key `latest` in `record` outlasts them. It has the highest number that the primary left.
    """

    def __init__(
        self, member: "Member", group: ProcessGroup, folder: Mailbox, record: Mailbox
    ) -> None:
        self.member, self.group, self._folder, self._record = member, group, folder, record
        # Calls that have no number yet. It has no lock, which a signal handler could find held.
        self._unnumbered: collections.deque[Call] = collections.deque()
        self._numbering, self._recording = threading.Lock(), threading.Lock()
        self._last = self._recorded = 0
        self._has_caught_up = False

    def next_call(self, signature: Signature) -> Call:
        call = Call(self, signature)
        self._unnumbered.append(call)
        return call

    def within(self, mailbox: Mailbox) -> "Series":
        """A new series of the same group, all of whose keys are deleted with `mailbox`."""
        return Series(self.member, self.group, mailbox.child("calls"), mailbox.child("record"))

    def mailbox(self, number: int) -> Mailbox:
        return self._folder.child(number)

    def number(self, call: Call) -> int:
        """Numbers `call`, after all that were made before it."""
        with self._numbering:
            while call.number is None:
                first = self._unnumbered.popleft()
                try:
                    self._pass_over_others(first.signature)
                finally:
                    self._last = first.number = self._last + 1
            return call.number

    def leave(self, number: int) -> None:
        """The last process to leave a call deletes its folder."""
        mailbox = self.mailbox(number)
        with contextlib.suppress(PeerError):
            if self.group.is_primary:
                with self._recording:
                    self._recorded = max(self._recorded, number)
                    self._record.write("latest", b"%d" % self._recorded)
            # If this counted twice, the folder could go while a process still needs it.
            if mailbox.count("left", retry=False) == self.group.size:
                mailbox.remove()

    def _pass_over_others(self, signature: Signature) -> None:
        if not self._has_caught_up and self.member.has_rejoined():
            self._catch_up()
        self._has_caught_up = True
        while (notice := notices.read(self.mailbox(self._last + 1), 1)) and notice.given_up:
            if signature.matches(Signature(*notice.given_up)):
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
        self._last, rank = max(self._last, self._recorded), self.group.rank
        traces = {notices.entry_key(1), f"from/1/{rank}", f"heartbeats/{rank}"}
        for number, keys in sorted(calls.items()):
            if number > self._last and traces.isdisjoint(keys):
                continue
            self._last = max(self._last, number)
            entries = (Notice.decode(value) for key, value in keys.items() if key[:4] == "log/")
            has_failed = any(notice and notice.is_failure for notice in entries)
            # In a call that ended well, the predecessor may be among those that have left.
            if has_failed or "left" not in keys:
                notice = Notice(f"process {rank} died, and has restarted", rank, is_absent=True)
                notices.announce(self.mailbox(number), notice)
                self.leave(number)


class Member:
    """One process's standing with the coordinator, from its start to its end."""

    def __init__(self, coordinator: Coordinator, rank: int) -> None:
        self.coordinator, self._rank = coordinator, rank
        self._token = secrets.token_hex(8).encode()
        self._calls = Mailbox(coordinator, "shardkeep")
        # A key for each process and each series, which stays for as long as the job runs.
        self._records = Mailbox(coordinator, "shardkeep-records")
        self._series: dict[tuple[str, ProcessGroup], Series] = {}
        self._has_rejoined: bool | None = None

    def series(self, name: str, group: ProcessGroup) -> Series:
        if (series := self._series.get((name, group))) is None:
            key = _hash((name, list(group.ranks)))
            series = Series(self, group, self._calls.child(key), self._records.child(key))
        return self._series.setdefault((name, group), series)

    def has_rejoined(self) -> bool:
        """Whether another process has had this one's rank."""
        if self._has_rejoined is None:
            first = self._records.claim(f"members/{self._rank}", self._token)
            self._has_rejoined = first != self._token
        return self._has_rejoined


def next_call(series: str, group: ProcessGroup, subject: str = "") -> Call:
    """This process's next call in `series`. The nth call gets the same mailbox in every process."""
    if (state := _jax_private.distributed_state()) is None:
        raise MismatchError(
            "JAX has several processes, but no coordinator through which they could make this call"
            " together. Call jax.distributed.initialize() at the start of the program."
        )
    member = _member(state.coordinator_address, group.rank)
    member.coordinator.client = state.client
    return member.series(series, group).next_call(Signature.of(subject))


def _member(address: str, rank: int) -> Member:
    if (member := _members.get((address, rank))) is not None:
        return member
    state = _jax_private.distributed_state()
    # The coordinator is in the process whose `process_id` is 0. TPUs number processes otherwise.
    host = rank if state.process_id == 0 else 0 if state.process_id == rank else None
    coordinator = Coordinator(state.client, address, host, lambda: state.client is not None)
    return _members.setdefault((address, rank), Member(coordinator, rank))


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
