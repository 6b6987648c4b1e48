"""Calls and attends the votes of one training loop, in a thread of its own.

Between votes it sends no request: it waits for a key that any process sets to call the next one.
"""

import contextlib
import threading
from collections.abc import Callable

from shardkeep import _jax_private, _threads
from shardkeep._distributed import at_exit, calls, notices
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.kv_store import Mailbox
from shardkeep._distributed.operation import Operation
from shardkeep._distributed.signature import Signature
from shardkeep._errors import CheckpointError, MismatchError, PeerError
from shardkeep._training.minutes import Agreement, Minutes

# The key that calls a vote, and its two values.
_SUMMONS = "summons"
_VOTE = b"vote"
_CLOSED = b"closed"
# How often it asks `has_news`, which takes no request.
_POLL_SECONDS = 0.02
_SECONDS_TO_CLOSE = 30.0


class Voter:
    """Runs from `start` until this or another process closes its voter.

    It calls a vote whenever `has_news` says so. A vote begins with a roll call, so that no loop is
    held for a process that is late or dead. Then `cast` takes the operation through the vote
    itself. `on_failure` gets the error of a vote that has failed.
    """

    def __init__(
        self,
        run: str,
        group: ProcessGroup,
        timeout: float,
        *,
        has_news: Callable[[], bool],
        cast: Callable[[Operation], None],
        on_failure: Callable[[CheckpointError], None],
    ) -> None:
        self._group = group
        self._timeout = timeout
        self._has_news = has_news
        self._cast = cast
        self._on_failure = on_failure
        # This call lasts for as long as the loop, and the votes are a series within its mailbox.
        self._call = calls.next_call(f"schedule of {run}", group)
        self._open_vote: Operation | None = None
        self._thread: int | None = None
        self._has_started = False
        self._closed = _threads.Event()
        self._stopped = _threads.Event()
        self._joined = _threads.Event()
        # Only a job whose processes can be replaced keeps minutes.
        self.minutes: Minutes | None = None
        self._open_agreement: Agreement | None = None

    def start(self) -> Agreement | None:
        """Returns the `open_agreement` that this process has inherited, if any."""
        at_exit.register(self.close)
        _threads.start(self._serve, "shardkeep-voter", daemon=True)
        self._has_started = True
        if _jax_private.is_recoverable():
            self._joined.wait()
        return self._open_agreement

    def close(self) -> None:
        """Ends the votes in all processes: no step is left that this one could save with them."""
        self._closed.set()
        # The garbage collector may close a `Checkpointer` in any thread.
        if self._has_started and self._thread != threading.get_ident():
            if (vote := self._open_vote) is not None:
                vote.shared(MismatchError("closed"))
            self._stopped.wait(_SECONDS_TO_CLOSE)

    def _serve(self) -> None:
        self._thread = threading.get_ident()
        try:
            with contextlib.suppress(PeerError):
                mailbox = self._call.join()
                if _jax_private.is_recoverable():
                    self.minutes = Minutes(mailbox.child("minutes"), self._group.rank)
                    if self._call.series.member.has_rejoined():
                        self._open_agreement = self.minutes.open_agreement()
                self._joined.set()
                self._attend_all(self._call.series.within(mailbox))
                notice = notices.Notice("closed", signature=self._call.signature, is_given_up=True)
                notices.announce(mailbox, notice)
        finally:
            self._joined.set()
            self._call.leave()
            self._stopped.set()
            at_exit.unregister(self.close)

    def _attend_all(self, votes: calls.Series) -> None:
        while True:
            was_closed = self._closed.is_set
            call = votes.next_call(Signature("vote", ""))
            if self._await_summons(call.join()) == _CLOSED:
                return
            has_one_closed = not self._attend(call)
            # If this process closed during the vote, the others may not have heard that in time.
            if was_closed or (has_one_closed and not self._closed.is_set):
                return

    def _await_summons(self, mailbox: Mailbox) -> bytes:
        if self._closed.is_set:
            return mailbox.claim(_SUMMONS, _CLOSED)
        summons = _threads.submit(lambda: mailbox.wait(_SUMMONS), "shardkeep-summons", daemon=True)
        while not summons.wait(_POLL_SECONDS):
            if self._closed.is_set or self._has_news():
                mailbox.claim(_SUMMONS, _CLOSED if self._closed.is_set else _VOTE)
                break
        return summons.result()

    def _attend(self, call: calls.Call) -> bool:
        """Returns False if a process has closed."""
        kind = "vote on the next save"
        try:
            with Operation(kind, self._group, call=call, timeout=self._timeout) as vote:
                self._open_vote = vote
                if self._closed.is_set:
                    raise vote.shared(MismatchError("closed"))
                vote.barrier("roll call")
                self._cast(vote)
        except MismatchError:
            return False
        except notices.RestartedError:
            # The program did not call this vote, and the next one has the new process.
            pass
        except PeerError as error:
            self._on_failure(error)
        finally:
            self._open_vote = None
        return True
