"""What a process that replaces a dead one must know of the votes that it has missed.

If its predecessor died after a vote, the others are waiting in the save that they agreed on, and
will not vote again until that has ended.
"""

import contextlib
import json
from typing import NamedTuple

from shardkeep._distributed.kv_store import Mailbox
from shardkeep._errors import PeerError


class Agreement(NamedTuple):
    """The outcome of a vote."""

    tick: int
    # The value of a `Reason`.
    reasons: int


class Minutes:
    """One loop's record in the coordinator: the latest agreement, and how far its save has come."""

    def __init__(self, mailbox: Mailbox, rank: int) -> None:
        self._mailbox = mailbox
        self._own_key = f"begun/{rank}"

    def note_agreement(self, agreement: Agreement) -> None:
        self._write("agreed", agreement)

    def note_start(self, tick: int) -> None:
        """Records that this process starts a save, which therefore fails if the process dies."""
        self._write(self._own_key, tick)

    def note_end(self, tick: int) -> None:
        """Records that the save has ended, well or not."""
        self._write("ended", tick)

    def open_agreement(self) -> Agreement | None:
        """The agreement on a save that still needs this process, if there is one."""
        found = {key: json.loads(value) for key, value in self._mailbox.read_all().items()}
        if "agreed" not in found:
            return None
        agreement = Agreement._make(found["agreed"])
        is_open = all(found.get(key, -1) < agreement.tick for key in (self._own_key, "ended"))
        return agreement if is_open else None

    def _write(self, key: str, value: object) -> None:
        with contextlib.suppress(PeerError):
            self._mailbox.write(key, json.dumps(value).encode())
