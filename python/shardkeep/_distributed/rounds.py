"""The rounds of one call: every process sends the primary a message, and gets its verdict back.

Nobody polls. A process writes its message, adds one to the round's count, and waits for the round's
entry in the log: three requests. Whoever completes the count wakes the primary, which reads all
messages with one request.

Nothing can interrupt a blocking get, so a thread of its own, the listener, makes it. Setting the
key ends that wait, which happens when the process leaves the call, and at the latest at exit.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable

from shardkeep import _threads
from shardkeep._distributed import notices
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.kv_store import RETRY_SECONDS, Mailbox
from shardkeep._distributed.notices import VERDICT, Notice, entry_key, primary_key
from shardkeep._errors import CancelledError, PeerError

# Longer messages go in parts, since one request to the coordinator is limited. So is its reply
# with all of a round's messages.
_PART = 2 << 20
_LARGEST_REPLY = 1 << 30
_HEADER = 8
_ALL_SENT = b"all sent"
_REMARKS = "remarks/"
# Most calls end right after a verdict, so the next wait starts only if this much time passes.
_LINGER_SECONDS = 0.2


class Rounds:
    """One thread at a time takes this through its rounds, and any may `interrupt` or `announce`.

    A listener's thread does the waiting, so that signals reach the main thread. It also runs
    between rounds, and hands a failure of another process to `on_failure` as soon as there is one.
    """

    def __init__(
        self, mailbox: Mailbox, group: ProcessGroup, on_failure: Callable[[Exception], None]
    ) -> None:
        self.mailbox = mailbox
        self._group = group
        self._on_failure = on_failure
        # How many rounds are known to have a verdict.
        self.finished = 0
        # In the primary: the remarks that came with the messages that it last gathered.
        self.remarks: list[bytes] = []
        # What the listener has heard, in order. None interrupts a wait.
        self._heard: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._nudges: queue.SimpleQueue[None] = queue.SimpleQueue()
        # Guards the next two. The main thread never takes it.
        self._lock = threading.Lock()
        self._is_stopping = False
        self._awaited_key: str | None = None
        self._stopped = _threads.Event()

    def start(self) -> None:
        """Starts the listener's thread. Like `stop`, this is not for the main thread to call."""
        threading.Thread(target=self._listen, name="shardkeep-listen", daemon=True).start()

    def send(self, round: int, message: bytes, remark: bytes = b"") -> None:
        """Adds this process's message to a round. The primary's own does not travel.

        A `remark` is rare, and takes a request of its own.
        """
        if round > 1:
            self._nudges.put(None)
        if not self._group.is_primary:
            if remark:
                self.mailbox.write(f"from/{round}/{_REMARKS}{self._group.rank}", remark)
            key = f"from/{round}/{self._group.rank}"
            room = _LARGEST_REPLY // self._group.size
            self.mailbox.write(key, self._split(key, message, min(room, _PART)))
        if self.mailbox.count(f"sent/{round}", self._group, retry=True) >= self._group.size:
            self.mailbox.write(primary_key(round), _ALL_SENT)

    def gather(self, round: int) -> list[bytes]:
        """In the primary: the other processes' messages, by rank."""
        self._next_heard()
        pause = 0.01
        while True:
            found = self.mailbox.child(f"from/{round}").read_all()
            if notice := notices.read(self.mailbox, round):
                self._end_with(notice)
            self.remarks = [found.pop(key) for key in list(found) if key.startswith(_REMARKS)]
            if len(found) == self._group.size - 1:
                ranks = self._group.ranks[1:]
                return [self._join(f"from/{round}/{rank}", found[str(rank)]) for rank in ranks]
            # A request that was sent again has counted twice, so the count was complete too soon.
            time.sleep(pause)
            pause = min(2 * pause, 0.5)

    def missing(self, round: int) -> list[int]:
        """In the primary: the processes that have sent no message in a round."""
        found = self.mailbox.child(f"from/{round}").read_all()
        return [rank for rank in self._group.ranks[1:] if str(rank) not in found]

    def publish(self, round: int, verdict: bytes) -> None:
        """In the primary: ends a round, unless a failure has ended it meanwhile."""
        key = entry_key(round)
        entry = self.mailbox.claim(key, VERDICT + self._split(key, verdict, _PART))
        if notice := Notice.decode(entry):
            self._end_with(notice)
        self.finished = round

    def receive(self, round: int) -> bytes:
        """In the other processes: a round's verdict."""
        entry = self._next_heard()
        self.finished = round
        return self._join(entry_key(round), entry.removeprefix(VERDICT))

    def interrupt(self) -> None:
        """Makes the wait in `gather` or `receive` raise `CancelledError`."""
        self._heard.put(None)

    def announce(self, notice: Notice) -> None:
        notices.announce(self.mailbox, notice, self.finished + 1)

    def look_for_failure(self) -> None:
        """Asks at once, where the listener might hear a moment too late."""
        notice = notices.read(self.mailbox, self.finished + 1)
        if notice and notice.is_failure:
            self._on_failure(notice.error())

    def stop(self) -> None:
        """Ends the listener's thread, which must have started."""
        with self._lock:
            self._is_stopping = True
            key = self._awaited_key
        self._nudges.put(None)
        with contextlib.suppress(PeerError):
            if key is not None:
                rank = self._group.rank
                notice = Notice(f"process {rank} has left this call", rank, is_failure=False)
                self.mailbox.claim(key, notice.encode())
        # It ends within this time even if the coordinator does not answer.
        self._stopped.wait(2 * RETRY_SECONDS)

    def _next_heard(self) -> bytes:
        if (entry := self._heard.get()) is None:
            raise CancelledError
        if notice := Notice.decode(entry):
            self._end_with(notice)
        return entry

    def _end_with(self, notice: Notice) -> None:
        self._on_failure(notice.error())
        raise CancelledError

    def _listen(self) -> None:
        key_of = primary_key if self._group.is_primary else entry_key
        round = 1
        try:
            while self._await(key_of(round)):
                entry = self.mailbox.wait(key_of(round))
                self._await(None)
                notice = Notice.decode(entry)
                if notice and notice.is_failure:
                    self._on_failure(notice.error())
                self._heard.put(entry)
                if notice:
                    return
                with contextlib.suppress(queue.Empty):
                    self._nudges.get(timeout=_LINGER_SECONDS)
                round += 1
        except Exception as error:
            self._await(None)
            self._on_failure(error)
        finally:
            self._stopped.set()

    def _await(self, key: str | None) -> bool:
        """Notes the key that `stop` would have to set, and returns whether to go on."""
        with self._lock:
            self._awaited_key = None if self._is_stopping else key
            return not self._is_stopping

    def _split(self, key: str, message: bytes, room: int) -> bytes:
        """Writes what does not fit in `room`, and returns the value for `key`."""
        starts = range(room, len(message), _PART)
        for part, start in enumerate(starts):
            self.mailbox.write(f"parts/{key}/{part}", message[start : start + _PART])
        return len(starts).to_bytes(_HEADER, "little") + message[:room]

    def _join(self, key: str, value: bytes) -> bytes:
        parts = range(int.from_bytes(value[:_HEADER], "little"))
        rest = (self.mailbox.read(f"parts/{key}/{part}") or b"" for part in parts)
        return b"".join([value[_HEADER:], *rest])
