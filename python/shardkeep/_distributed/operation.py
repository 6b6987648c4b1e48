"""One call that several processes make together, and in which they fail together.

Processes talk through the coordinator's key-value store and never through devices, so any thread
may do it. `calls` says how their calls are matched, `rounds` how messages travel, and `watchdog`
how a dead process is noticed.
"""

import contextlib
import dataclasses
import errno
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from shardkeep import _engine, _threads
from shardkeep._distributed import at_exit, calls, heartbeat, messages, notices, strays
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.notices import Notice
from shardkeep._distributed.pings import Pinger
from shardkeep._distributed.rounds import Rounds
from shardkeep._distributed.signature import Signature
from shardkeep._distributed.strays import Attendance
from shardkeep._distributed.watchdog import Watchdog
from shardkeep._errors import AlreadyExistsError, CancelledError, MismatchError, PeerError

# A file may vanish because the primary cleans up after a failure that this process has yet to hear.
_VANISHED = (errno.ENOENT, errno.ESTALE)
_SECONDS_BETWEEN_CHECKS = 0.05

V = TypeVar("V")
R = TypeVar("R")


class Operation:
    """Joins on creation. Ends with `leave`, or as a context manager, in any thread.

    One thread at a time takes it through its rounds, and any thread may `fail` it. Among several
    processes a watcher's thread runs beside them. It finds the call's mailbox, sends heartbeats,
    and leaves the mailbox, so that a signal to the main thread cannot cut any of these short.

    Operations with another `kind` or `group` are counted apart, and may overlap freely. `subject`
    is the path or name that the call is about. A caller that keeps a series of its own passes the
    `call`.
    """

    def __init__(
        self,
        kind: str,
        group: ProcessGroup,
        *,
        subject: str = "",
        call: calls.Call | None = None,
        timeout: float = math.inf,
        monitor: _engine.Monitor | None = None,
    ) -> None:
        self.kind = kind
        self.group = group
        self.rank = group.rank
        self.ranks = group.ranks
        self.is_primary = group.is_primary
        self.timeout = timeout
        self.phase = "start"
        # The engine's work for this operation. A failure cancels it, and its progress is reported.
        self.monitor = monitor or _engine.Monitor()
        # Bytes that have arrived from the Hub. They count as progress too.
        self.downloaded = 0
        # The first thing that went wrong, in this process or in another.
        self.failure: BaseException | None = None
        self.round = 0
        # How many processes had stopped when this one did. It is 0 until then.
        self._stopped = 0
        # When this process began to wait for others, while it does.
        self.waiting_since: float | None = None
        self._call: calls.Call | None = None
        self._attendance = Attendance.ATTENDED
        # Set from joining to leaving.
        self._rounds: Rounds | None = None
        # What the others have yet to hear of a failure that was found here.
        self._unannounced: Notice | None = None
        self._joined = _threads.Event()
        self.ended = _threads.Event()
        self._left = _threads.Event()
        self._watching = threading.Lock()
        # The operations that `inner` has made, and their series by name.
        self._inner: list[Operation] = []
        self._inner_series: dict[str, calls.Series] = {}
        if group.size == 1:
            return
        self._call = call or calls.next_call(kind, group, subject)
        try:
            self.silence = heartbeat.chosen_silence()
            at_exit.register(self._leave_at_exit)
            _threads.start(self._watch, "shardkeep-watch", daemon=True)
        except BaseException as error:
            self.ended.set()
            self._note_failure(error, self._notice_of(error))
            self._watch()
            raise

    def inner(self, kind: str, name: str) -> "Operation":
        """An operation of the same group that is a part of this one, and fails if this does.

        Those of each `name` are counted from the start of this one. So a process that fails before
        it gets to one keeps no other waiting, and is not out of step afterwards.
        """
        call = None
        if self._call is not None:
            if (rounds := self._joined_rounds()) is None:
                raise CancelledError
            series = self._call.series.within(rounds.mailbox.child(f"inner/{name.encode().hex()}"))
            call = self._inner_series.setdefault(name, series).next_call(Signature.of())
        self._inner.append(operation := Operation(kind, self.group, call=call))
        if self.failure is not None:
            operation._note_failure(self.failure)
        return operation

    def gather(self, phase: str, value: V, rule: Callable[[list[V]], R]) -> R:
        """One round: each process sends a `value`, and gets what the primary's `rule` makes of all.

        The rule sees the values in the order of the ranks. `messages` says which types can travel.
        """

        def judge(sent: list[bytes]) -> bytes:
            return messages.encode(rule([messages.decode(message) for message in sent]))

        verdict: R = messages.decode(self.decide(phase, messages.encode(value), judge))
        return verdict

    def from_primary(self, phase: str, answer: Callable[[], R]) -> R:
        """One round: once all processes have come, the primary calls `answer` for them all."""
        return self.gather(phase, None, lambda _: answer())

    def barrier(self, phase: str) -> None:
        self.decide(phase, b"", lambda _: b"")

    def decide(self, phase: str, message: bytes, rule: Callable[[list[bytes]], bytes]) -> bytes:
        """The round of bytes on which `gather` and `barrier` are built."""
        self.phase = phase
        self.round += 1
        self.check()
        if self._call is None:
            return rule([message])
        verdict = self._exchange(self._call, message, rule)
        self._call.series.member.neighbours.count(self.group)
        return verdict

    def _exchange(
        self, call: calls.Call, message: bytes, rule: Callable[[list[bytes]], bytes]
    ) -> bytes:
        round = self.round
        rounds = self._joined_rounds()
        self.check()
        if rounds is None:
            raise CancelledError
        report = call.report() if round == 1 else b""
        try:
            self.waiting_since = time.monotonic()
            rounds.send(round, message, report)
            if not self.is_primary:
                return rounds.receive(round)
            others = rounds.gather(round)
        finally:
            self.waiting_since = None
        self.check()
        if (attendance := strays.judge([report, *rounds.remarks])) is not None:
            self._attendance = attendance
            raise self.shared(strays.refusal())
        try:
            verdict = rule([message, *others])
        except (AlreadyExistsError, MismatchError) as error:
            raise self.shared(error) from None
        rounds.publish(round, verdict)
        return verdict

    def note_different_calls(self) -> None:
        """After the first round has shown that not all processes are in this call.

        The others hear of it with this process's error, if that is the first to be announced.
        """
        self._attendance = Attendance.MISSED

    @property
    def member(self) -> calls.Member | None:
        """This process's connection to the coordinator, unless it makes the call alone."""
        return None if self._call is None else self._call.series.member

    def wait_for(self, work: _threads.Future[Any], seconds: float = math.inf) -> bool:
        """Returns True once `work` has ended, and False after `seconds` without progress.

        It raises if this operation fails meanwhile.
        """
        done = self.progress()
        deadline = time.monotonic() + seconds
        while not work.wait(_SECONDS_BETWEEN_CHECKS):
            self.check()
            if (progress := self.progress()) != done:
                done = progress
                deadline = time.monotonic() + seconds
            if time.monotonic() > deadline:
                return False
        return True

    def progress(self) -> int:
        """The bytes that the engine has dealt with, for this operation and those within it."""
        done, _ = self.monitor.progress()
        return done + self.downloaded + sum(operation.progress() for operation in self._inner)

    def check(self) -> None:
        """Raises if this or another process has failed."""
        if self.failure is not None:
            raise CancelledError

    def shared(self, error: AlreadyExistsError | MismatchError) -> Exception:
        """Fails with an error that every process raises as it is."""
        self._fail(error, Notice(str(error), shared_class=type(error).__name__))
        return error

    def fail(self, error: BaseException) -> None:
        """Stops this process's work, and tells the others why. Only the first failure counts."""
        if getattr(error, "errno", None) in _VANISHED:
            self.look_for_failure()
        self._fail(error, self._notice_of(error))

    def look_for_failure(self) -> None:
        """Asks at once whether another process has failed, after an error that this may explain."""
        if rounds := self._rounds:
            with contextlib.suppress(PeerError):
                rounds.look_for_failure()

    def say_stopped(self) -> int:
        """After a failure: tells the others, once, that this process will write and commit no more.

        Leaving does not say so: a process that exits leaves while its work may still be running.
        Returns how many processes are known to have stopped by then, this one included.
        """
        if not self._stopped and (rounds := self._joined_rounds()):
            self._stopped = 1
            with contextlib.suppress(PeerError):
                self._stopped = rounds.mailbox.count("stopped", self.group, retry=False)
        return self._stopped

    def wait_until_alone(self, timeout: float) -> bool:
        """Calls `say_stopped`, waits for all other processes to, and says whether they have."""
        stopped = self.say_stopped()
        deadline = time.monotonic() + timeout
        pause = 0.01
        with contextlib.suppress(PeerError):
            while stopped < self.group.size and time.monotonic() < deadline:
                time.sleep(pause)
                if (rounds := self._rounds) is None:
                    break
                stopped = int(rounds.mailbox.read("stopped") or 0)
                pause = min(2 * pause, 0.25)
        return stopped == self.group.size

    def leave(self, error: BaseException | None = None) -> None:
        """Ends this process's part. Calling it again does nothing."""
        try:
            if error is not None:
                self.fail(error)
        finally:
            self.ended.set()
        if self._call is not None:
            self._left.wait()

    def __enter__(self) -> "Operation":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.leave(error)
        failure, self.failure = self.failure, CancelledError()
        # Whatever went wrong here after the first failure is only its consequence.
        if isinstance(error, Exception) and failure is not None and failure is not error:
            raise failure from None

    def _leave_at_exit(self) -> None:
        self.leave(SystemExit("the process is exiting"))

    def _joined_rounds(self) -> Rounds | None:
        if self._call is not None:
            self._joined.wait()
        return self._rounds

    def _notice_of(self, error: BaseException) -> Notice:
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        message = f"process {self.rank} failed in this {self.kind}. {cause}"
        # Ctrl-C is how a user ends a call that the other processes are not going to make.
        is_given_up = isinstance(error, KeyboardInterrupt) and self.round == 1
        return Notice(message, self.rank, is_given_up=is_given_up)

    def _note_failure(self, error: BaseException, notice: Notice | None = None) -> None:
        if self.failure is None:
            self._unannounced = notice
            self.failure = error
            self.monitor.cancel()
        if rounds := self._rounds:
            rounds.interrupt()
        for operation in self._inner:
            operation._note_failure(error)

    def _fail(self, error: BaseException, notice: Notice) -> None:
        """Returns once the others can hear of the failure, so that clean-up cannot mislead them."""
        self._note_failure(error, notice)
        self._announce(self._joined_rounds())

    def _announce(self, rounds: Rounds | None) -> None:
        if rounds and self._call and (notice := self._unannounced):
            signature = self._call.signature
            notice = dataclasses.replace(notice, signature=signature, attendance=self._attendance)
            with contextlib.suppress(PeerError):
                rounds.announce(notice)
            self._unannounced = None

    def _watch(self) -> None:
        """The watcher's thread. If it is in doubt whether that has started, this runs twice."""
        with self._watching:
            if self._left.is_set or self._call is None:
                return
            try:
                self._take_part(self._call)
            finally:
                self._joined.set()
                self._left.set()
                at_exit.unregister(self._leave_at_exit)

    def _take_part(self, call: calls.Call) -> None:
        is_listening = False
        try:
            self._rounds = rounds = Rounds(call.join(), self.group, self._note_failure)
            call.series.member.neighbours.announce()
            self._joined.set()
            if not self.ended.is_set:
                rounds.start()
                is_listening = True
                if notice := Watchdog(self, rounds, Pinger(call.series.member.pings)).run():
                    self._fail(notice.error(), notice)
        except Exception as error:
            self._note_failure(error, self._notice_of(error))
            if self._rounds is None and call.number is not None:
                self._rounds = Rounds(call.join(), self.group, self._note_failure)
        self._joined.set()
        self._announce(self._rounds)
        self.ended.wait()
        joined, self._rounds = self._rounds, None
        self._announce(joined)
        if joined and is_listening:
            joined.stop()
        if joined:
            self._note_first_round(call, joined)
        call.leave()

    def _note_first_round(self, call: calls.Call, rounds: Rounds) -> None:
        """Tells the call's series whether all processes have met."""
        attendance = self._attendance
        if rounds.finished:
            call.note_meeting()
            if attendance is Attendance.ATTENDED:
                return
        else:
            with contextlib.suppress(PeerError):
                if notice := notices.read(rounds.mailbox, 1):
                    attendance = max(attendance, Attendance(notice.attendance))
                    if call.signature.is_unrelated_to(Signature(*notice.signature)):
                        attendance = max(attendance, Attendance.MISSED)
        call.note_failure(attendance)


def decline(kind: str, group: ProcessGroup, error: BaseException) -> None:
    """In place of an operation: tells the processes that do start it why this one will not."""
    operation = Operation(kind, group)
    try:
        operation.fail(error)
        # The primary of a save waits to hear this before it cleans up.
        operation.say_stopped()
    finally:
        operation.leave()


@contextlib.contextmanager
def declining(kind: str, group: ProcessGroup) -> Iterator[None]:
    """Surrounds what prepares an operation, and declines the operation if that raises."""
    try:
        yield
    except BaseException as error:
        decline(kind, group, error)
        raise
