"""The log of one call, in which entry n says how round n ended: with a verdict, or a notice.

An entry is set once, by whoever comes first, so all processes read the same log. The primary alone
writes verdicts. Any process may write a notice, which ends the log.
"""

import dataclasses
import json

from shardkeep._distributed.kv_store import Mailbox
from shardkeep._errors import AlreadyExistsError, MismatchError, PeerError, absent

VERDICT = b"V"
_NOTICE = b"N"
# Errors that can be about the whole job, and then keep their class in every process.
_SHARED = {kind.__name__: kind for kind in (AlreadyExistsError, MismatchError)}
_LONGEST_MESSAGE = 4000


class RestartedError(PeerError):
    """A process died in this call. Its replacement is there for the next one."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message, rank)
        self._is_absent = True


@dataclasses.dataclass(frozen=True)
class Notice:
    """Why a call has no further round."""

    message: str
    # The process that is to blame.
    rank: int | None = None
    is_absent: bool = False
    # The name of an error's class, if every process raises that and not `PeerError`.
    shared_class: str = ""
    # False if a process has merely finished. That is an error only for one that wants more rounds.
    is_failure: bool = True
    # Whether the process that is to blame has died, and another has taken its place.
    has_restarted: bool = False
    # The `Signature` of the call in the process that wrote this.
    signature: tuple[str, str] = ("", "")
    # Whether that process gave the call up, and others may not have made it.
    is_given_up: bool = False
    # The least `Attendance` that the call has in each process that was in it.
    attendance: int = 0

    def encode(self) -> bytes:
        fields = dataclasses.asdict(self) | {"message": self.message[:_LONGEST_MESSAGE]}
        return _NOTICE + json.dumps(fields).encode()

    @staticmethod
    def decode(entry: bytes | None) -> "Notice | None":
        """None unless `entry` is a notice."""
        return Notice(**json.loads(entry[1:])) if entry and entry[:1] == _NOTICE else None

    def error(self) -> Exception:
        if self.shared_class:
            return _SHARED[self.shared_class](self.message)
        if self.has_restarted:
            return RestartedError(self.message, self.rank)
        return (absent if self.is_absent else PeerError)(self.message, self.rank)


def entry_key(round: int) -> str:
    return f"log/{round}"


def primary_key(round: int) -> str:
    """What the primary waits for: it is set once all have sent their messages, or by a notice."""
    return f"wake/{round}"


def read(mailbox: Mailbox, round: int) -> Notice | None:
    return Notice.decode(mailbox.read(entry_key(round)))


def announce(mailbox: Mailbox, notice: Notice, round: int = 1) -> None:
    """Ends the log with `notice`, unless it has ended. All entries before `round` are verdicts."""
    ours = notice.encode()
    while (entry := mailbox.claim(entry_key(round), ours)).startswith(VERDICT):
        round += 1
    if entry == ours:
        mailbox.write(primary_key(round), ours)
