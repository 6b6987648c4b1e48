"""One call that several processes make together, and in which they fail together.

Processes talk through the coordinator's key-value store and never through devices, so any thread
may do it. `calls` says how their calls are matched, and `rounds` how messages travel.
"""

import contextlib
import dataclasses
import errno
import math
import threading
import time
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

from shardkeep import _engine, _threads
from shardkeep._distributed import at_exit, calls, heartbeat, notices, strays
from shardkeep._distributed.group import ProcessGroup, name_processes
from shardkeep._distributed.heartbeat import Heartbeats, Pace
from shardkeep._distributed.notices import Notice
from shardkeep._distributed.pings import Pinger
from shardkeep._distributed.rounds import Rounds
from shardkeep._distributed.signature import Signature
from shardkeep._distributed.strays import Standing
from shardkeep._errors import AlreadyExistsError, CancelledError, MismatchError, PeerError, log

# A file that has vanished may be the primary's clean-up after a failure not yet heard of here.
_VANISHED = (errno.ENOENT, errno.ESTALE)
_FIRST_LOG_SECONDS = 10.0
# How often the watcher looks whether `timeout` has changed, and with it the pace.
_LONGEST_SLEEP = 0.5
_SECONDS_BETWEEN_CHECKS = 0.05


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
        self.group, self.rank, self.ranks = group, group.rank, group.ranks
        self.is_primary = group.is_primary
        self.kind, self.timeout, self.phase = kind, timeout, "start"
        # The engine's work for this operation. A failure cancels it, and its progress is reported.
        self.monitor = monitor or _engine.Monitor()
        # The first thing that went wrong, in this process or in another.
        self.failure: BaseException | None = None
        self._round = self._stopped = 0
        self._waiting_since: float | None = None
        self._call: calls.Call | None = None
        self._standing = Standing.ATTENDED
        # Set from joining to leaving.
        self._rounds: Rounds | None = None
        # What the others have yet to hear of a failure that was found here.
        self._unannounced: Notice | None = None
        self._joined, self._ended, self._left = _threads.Event(), _threads.Event(), _threads.Event()
        self._watching = threading.Lock()
        # The operations that `inner` has made, and their series by name.
        self._inner: list[Operation] = []
        self._inner_series: dict[str, calls.Series] = {}
        if group.size == 1:
            return
        self._call = call or calls.next_call(kind, group, subject)
        try:
            self._silence = heartbeat.chosen_silence()
            at_exit.register(self._leave_at_exit)
            _threads.start(self._watch, "shardkeep-watch", daemon=True)
        except BaseException as error:
            self._ended.set()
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

    def decide(self, phase: str, message: bytes, rule: Callable[[list[bytes]], bytes]) -> bytes:
        """Sends `message` to the primary, and returns what `rule` makes there of all, by rank."""
        self.phase, self._round = phase, self._round + 1
        self.check()
        if self._call is None:
            return rule([message])
        rounds, round = self._joined_rounds(), self._round
        self.check()
        if rounds is None:
            raise CancelledError
        report = self._call.report() if round == 1 else b""
        try:
            self._waiting_since = time.monotonic()
            rounds.send(round, message, report)
            if not self.is_primary:
                return rounds.receive(round)
            others = rounds.gather(round)
        finally:
            self._waiting_since = None
        self.check()
        if (standing := strays.judge([report, *rounds.remarks])) is not None:
            self._standing = standing
            raise self.shared(strays.refusal())
        try:
            verdict = rule([message, *others])
        except (AlreadyExistsError, MismatchError) as error:
            raise self.shared(error) from None
        rounds.publish(round, verdict)
        return verdict

    def barrier(self, phase: str) -> None:
        self.decide(phase, b"", lambda _: b"")

    def note_different_calls(self) -> None:
        """After the first round has shown that not all processes are in this call.

        The others hear of it with this process's error, if that is the first to be announced.
        """
        self._standing = Standing.MISSED

    @property
    def member(self) -> calls.Member | None:
        """This process's connection to the coordinator, unless it makes the call alone."""
        return None if self._call is None else self._call.series.member

    def wait_for(self, work: _threads.Future[Any], seconds: float = math.inf) -> bool:
        """Returns True once `work` has ended, and False after `seconds` without progress.

        It raises if this operation fails meanwhile.
        """
        done = self._progress()
        deadline = time.monotonic() + seconds
        while not work.wait(_SECONDS_BETWEEN_CHECKS):
            self.check()
            if (progress := self._progress()) != done:
                done = progress
                deadline = time.monotonic() + seconds
            if time.monotonic() > deadline:
                return False
        return True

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
        if (rounds := self._rounds) and getattr(error, "errno", None) in _VANISHED:
            with contextlib.suppress(PeerError):
                rounds.look_for_failure()
        self._fail(error, self._notice_of(error))

    def say_stopped(self) -> int:
        """After a failure: tells the others, once, that this process will write and commit no more.

        Leaving does not say so: a process that exits leaves while its work may still be running.
        Returns how many processes are known to have stopped by then, this one included.
        """
        if not self._stopped and (rounds := self._joined_rounds()):
            self._stopped = 1
            with contextlib.suppress(PeerError):
                self._stopped = rounds.mailbox.count("stopped", retry=False)
        return self._stopped

    def wait_until_alone(self, timeout: float) -> bool:
        """Calls `say_stopped`, waits for all other processes to, and says whether they have."""
        stopped, deadline, pause = self.say_stopped(), time.monotonic() + timeout, 0.01
        with contextlib.suppress(PeerError):
            while stopped < self.group.size and time.monotonic() < deadline:
                time.sleep(pause)
                if (rounds := self._rounds) is None:
                    break
                stopped, pause = int(rounds.mailbox.read("stopped") or 0), min(2 * pause, 0.25)
        return stopped == self.group.size

    def leave(self, error: BaseException | None = None) -> None:
        """Ends this process's part. Calling it again does nothing."""
        try:
            if error is not None:
                self.fail(error)
        finally:
            self._ended.set()
        if self._call is not None:
            self._left.wait()

    def __enter__(self) -> "Operation":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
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
        is_given_up = isinstance(error, KeyboardInterrupt) and self._round == 1
        return Notice(message, self.rank, is_given_up=is_given_up)

    def _note_failure(self, error: BaseException, notice: Notice | None = None) -> None:
        if self.failure is None:
            self._unannounced, self.failure = notice, error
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
            notice = dataclasses.replace(notice, signature=signature, standing=self._standing)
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
            self._joined.set()
            if not self._ended.is_set:
                rounds.start()
                is_listening = True
                self._keep_watch(rounds, Pinger(call.series.member.pings))
        except Exception as error:
            self._note_failure(error, self._notice_of(error))
            if self._rounds is None and call.number is not None:
                self._rounds = Rounds(call.join(), self.group, self._note_failure)
        self._joined.set()
        self._announce(self._rounds)
        self._ended.wait()
        joined, self._rounds = self._rounds, None
        self._announce(joined)
        if joined and is_listening:
            joined.stop()
        if joined:
            self._note_first_round(call, joined)
        call.leave()

    def _note_first_round(self, call: calls.Call, rounds: Rounds) -> None:
        """Tells the call's series whether all processes have met."""
        standing = self._standing
        if rounds.finished:
            call.note_meeting()
            if standing is Standing.ATTENDED:
                return
        else:
            with contextlib.suppress(PeerError):
                if notice := notices.read(rounds.mailbox, 1):
                    standing = max(standing, Standing(notice.standing))
                    if call.signature.is_unrelated_to(Signature(*notice.signature)):
                        standing = max(standing, Standing.MISSED)
        call.note_failure(standing)

    def _keep_watch(self, rounds: Rounds, pinger: Pinger) -> None:
        """Sends heartbeats, and looks for silence and for stalls, until the operation ends."""
        heartbeats = Heartbeats(rounds.mailbox, self.group)
        others = self.ranks[1:] if self.is_primary else self.ranks[:1]
        if self._ended.wait(min(heartbeat.first_pause(self.group), self._pace().interval)):
            return
        heartbeats.beat(self.phase, self._round, 0, None)
        logged_after = 0.0
        while self._sleep_until_next_beat():
            heartbeats.listen()
            if rounds.finished:
                heartbeats.expect(others)
            since = self._waiting_since
            behind = None if since is None else heartbeats.behind(self._round, others)
            heartbeats.beat(self.phase, self._round, self._progress(), behind)
            if dead := heartbeats.silent(self._pace().silence):
                self._blame(dead, f"died or froze in this {self.kind}{heartbeats.where(dead)}")
            elif since is None or behind is None:
                logged_after = 0.0
            elif dead := pinger.silent(heartbeats.unheard(behind), self._pace().silence):
                self._blame(dead, f"died, froze or exited before this {self.kind}")
            elif stuck := self._stuck(rounds, heartbeats, behind, since):
                self._blame(
                    stuck,
                    f"made no progress for {self.timeout:g} s{heartbeats.where(stuck)}, and this"
                    f" {self.kind} timed out in phase {self.phase!r}",
                )
            elif (waited := time.monotonic() - since) > max(
                2 * logged_after, min(_FIRST_LOG_SECONDS, self.timeout / 3)
            ):
                logged_after = waited
                log.warning(
                    "Process %d has waited %.0f s for %s in phase %r of a %s.",
                    self.rank,
                    waited,
                    name_processes(heartbeats.root_cause(behind)),
                    self.phase,
                    self.kind,
                )

    def _progress(self) -> int:
        """The bytes that the engine has dealt with, for this operation and those within it."""
        done, _ = self.monitor.progress()
        return done + sum(operation._progress() for operation in self._inner)

    def _pace(self) -> Pace:
        return Pace.of(self.group.size, self.timeout, self._silence)

    def _sleep_until_next_beat(self) -> bool:
        """Returns whether there is still anything to watch."""
        began = time.monotonic()
        while (left := began + self._pace().interval - time.monotonic()) > 0:
            if self._ended.wait(min(left, _LONGEST_SLEEP)):
                return False
        return self.failure is None

    def _stuck(
        self, rounds: Rounds, heartbeats: Heartbeats, behind: list[int], since: float
    ) -> list[int]:
        stuck = heartbeats.stuck(behind, since, self._pace().patience)
        if stuck and self.is_primary:
            # A process may have sent its message since its last beat.
            return sorted(set(stuck).intersection(rounds.missing(self._round)))
        return stuck

    def _blame(self, ranks: Sequence[int], what: str) -> None:
        message = f"{name_processes(ranks)} {what}"
        notice = Notice(message, ranks[0], is_absent=True, is_given_up=True)
        self._fail(notice.error(), notice)
