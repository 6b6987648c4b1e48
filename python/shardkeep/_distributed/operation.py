"""One call that several processes make together, and in which they fail together.

Processes talk through the coordinator's key-value store and never through devices, so any thread
may do it. The calls of one kind are matched by their order. In each round every process sends one
message to the primary, and reads one back.
"""

import contextlib
import errno
import json
import math
import threading
import time
from collections.abc import Callable, Sequence
from types import TracebackType

from shardkeep import _engine, _threads
from shardkeep._distributed.group import ProcessGroup, name_processes
from shardkeep._distributed.heartbeat import Heartbeats
from shardkeep._distributed.kv_store import Mailbox, next_mailbox
from shardkeep._errors import (
    AlreadyExistsError,
    CancelledError,
    MismatchError,
    PeerError,
    absent,
    log,
)

# Errors that can be about the whole job, and then keep their class in every process.
_SHARED = {kind.__name__: kind for kind in (AlreadyExistsError, MismatchError)}
# A file that has vanished may be the primary's clean-up after a failure not yet heard of here.
_VANISHED = (errno.ENOENT, errno.ESTALE)
_WATCH_SECONDS = 0.5
_FIRST_LOG_SECONDS = 10.0
_LONGEST_CAUSE = 4000


class Operation:
    """Joins on creation. Ends with `leave`, or as a context manager, in any thread.

    One thread at a time takes it through its rounds, and any thread may `fail` it. Among several
    processes a watcher's thread runs beside them, to send heartbeats and to hear of failures.
    Operations with another `kind`, `group` or `series` are counted apart, and may overlap freely.
    """

    def __init__(
        self,
        kind: str,
        group: ProcessGroup,
        *,
        series: str = "",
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
        self._round = 0
        # While this process waits: since when, and for whom.
        self._waiting: tuple[float, Sequence[int]] | None = None
        self._mailbox: Mailbox | None = None
        self._ended, self._watching = _threads.Event(), threading.Lock()
        if len(self.ranks) > 1:
            self._mailbox = mailbox = next_mailbox(kind, series, list(self.ranks))
            try:
                _threads.start(lambda: self._watch(mailbox), "shardkeep-watch", daemon=True)
            except BaseException as error:
                self.leave(error)
                raise

    def decide(self, phase: str, message: bytes, rule: Callable[[list[bytes]], bytes]) -> bytes:
        """Sends `message` to the primary, and returns what `rule` makes there of all, by rank."""
        self.phase, self._round = phase, self._round + 1
        self.check()
        if len(self.ranks) == 1:
            return rule([message])
        if self._mailbox is None:
            raise CancelledError
        inbox, outbox = f"{self._round}/from", f"{self._round}/verdict"
        if not self.is_primary:
            self._mailbox.post(f"{inbox}/{self.rank}", message)
            return self._await(self._mailbox, {self.ranks[0]: outbox})[0]
        others = self._await(self._mailbox, {rank: f"{inbox}/{rank}" for rank in self.ranks[1:]})
        self._hear(self._mailbox)
        self.check()
        try:
            verdict = rule([message, *others])
        except (AlreadyExistsError, MismatchError) as error:
            raise self.shared(error) from None
        self._mailbox.post(outbox, verdict)
        return verdict

    def barrier(self, phase: str) -> None:
        self.decide(phase, b"", lambda _: b"")

    def check(self) -> None:
        """Raises if this or another process has failed."""
        if self.failure is not None:
            raise CancelledError

    def shared(self, error: AlreadyExistsError | MismatchError) -> Exception:
        """Fails with an error that every process raises as it is."""
        self._fail(error, {"class": type(error).__name__, "message": str(error)})
        return error

    def fail(self, error: BaseException) -> None:
        """Stops this process's work, and tells the others why. Only the first failure counts."""
        if (mailbox := self._mailbox) and getattr(error, "errno", None) in _VANISHED:
            with contextlib.suppress(PeerError):
                self._hear(mailbox)
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        message = f"process {self.rank} failed in this {self.kind}. {cause}"
        self._fail(error, {"rank": self.rank, "message": message})

    def wait_until_alone(self, timeout: float) -> bool:
        """After a failure: waits for the other processes to leave, and says whether all have."""
        if self._mailbox is None:
            return False
        deadline = time.monotonic() + timeout
        with contextlib.suppress(PeerError):
            while self._mailbox.count_left() < len(self.ranks) - 1:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.02)
            return True
        return False

    def leave(self, error: BaseException | None = None) -> None:
        """Ends this process's part. Calling it again does nothing."""
        if error is not None:
            self.fail(error)
        self._ended.set()
        with self._watching, contextlib.suppress(PeerError):
            mailbox, self._mailbox = self._mailbox, None
            if mailbox is not None:
                mailbox.leave(len(self.ranks))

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

    def _fail(self, error: BaseException, notice: dict[str, int | str] | None) -> None:
        if self.failure is not None:
            return
        self.failure = error
        self.monitor.cancel()
        if notice is not None and (mailbox := self._mailbox):
            notice["message"] = str(notice["message"])[:_LONGEST_CAUSE]
            with contextlib.suppress(PeerError):
                mailbox.claim("failure", json.dumps(notice).encode())

    def _hear(self, mailbox: Mailbox) -> None:
        """Takes on a failure that another process has announced."""
        if self.failure is None and (note := mailbox.read("failure")):
            notice = json.loads(note)
            shared = _SHARED.get(notice.get("class"))
            message = notice["message"]
            kind = absent if notice.get("absent") else PeerError
            self._fail(shared(message) if shared else kind(message, notice["rank"]), None)

    def _await(self, mailbox: Mailbox, keys: dict[int, str]) -> list[bytes]:
        """The messages under `keys`, which are by the rank that will post them."""
        began, ranks, messages = time.monotonic(), list(keys), list[bytes]()
        try:
            for key in keys.values():
                while (message := mailbox.peek(key)) is None:
                    self._waiting = began, ranks[len(messages) :]
                    self.check()
                    # A short wait ends at once, and a long one does not load the coordinator.
                    time.sleep(min(0.25, max(0.0005, (time.monotonic() - began) / 20)))
                messages.append(message)
        finally:
            self._waiting = None
        return messages

    def _watch(self, mailbox: Mailbox) -> None:
        """The watcher's thread. `leave` waits for its lock, so that no heartbeat comes later."""
        with self._watching:
            try:
                if not self._ended.is_set:
                    self._keep_watch(mailbox)
            except PeerError as error:
                self._fail(error, None)

    def _keep_watch(self, mailbox: Mailbox) -> None:
        """Sends heartbeats, and looks for failures and for silence, until the operation ends."""
        heartbeats = Heartbeats(mailbox, self.rank, self.ranks)
        heartbeats.beat(self.phase, self._round, 0, None)
        pause, logged_after = 0.05, 0.0
        while not self._ended.wait(pause) and self.failure is None:
            pause = min(2 * pause, _WATCH_SECONDS)
            self._hear(mailbox)
            heartbeats.listen()
            waiting, (done, _) = self._waiting, self.monitor.progress()
            behind = heartbeats.behind(self._round, waiting[1]) if waiting else []
            heartbeats.beat(self.phase, self._round, done, behind if waiting else None)
            if dead := heartbeats.silent():
                self._blame(dead, f"died or froze in this {self.kind}{heartbeats.where(dead)}")
            elif waiting is None:
                logged_after = 0.0
            elif stuck := heartbeats.stuck(behind, waiting[0], self.timeout):
                self._blame(
                    stuck,
                    f"made no progress for {self.timeout:g} s{heartbeats.where(stuck)}, and this"
                    f" {self.kind} timed out in phase {self.phase!r}",
                )
            elif (waited := time.monotonic() - waiting[0]) > max(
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

    def _blame(self, ranks: list[int], what: str) -> None:
        message = f"{name_processes(ranks)} {what}"
        notice: dict[str, int | str] = {"rank": ranks[0], "message": message, "absent": True}
        self._fail(absent(message, ranks[0]), notice)
