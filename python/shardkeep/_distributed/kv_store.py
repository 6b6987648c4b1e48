"""A folder of messages in the key-value store of JAX's coordinator."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

from shardkeep import _jax_private
from shardkeep._errors import MismatchError, absent

# Longer messages go in parts, since one request to the coordinator is limited.
_PART = 2 << 20
_HEADER = 8

# Numbers the calls in each series. It needs no lock, which a signal handler could find held.
_calls: dict[str, Iterator[int]] = {}


class Mailbox:
    """The keys of one operation. A lost connection to the coordinator raises `PeerError`."""

    def __init__(self, client: Any, folder: str) -> None:
        self._client, self._folder = client, folder

    def post(self, key: str, message: bytes) -> None:
        """Sets `key`, which nobody has set. It appears once the whole message is there."""
        with _reaching():
            starts = range(_PART, len(message), _PART)
            for part, start in enumerate(starts):
                self._set(f"{key}.{part}", message[start : start + _PART])
            self._set(key, len(starts).to_bytes(_HEADER, "little") + message[:_PART])

    def peek(self, key: str) -> bytes | None:
        """The message that was posted under `key`, if any."""
        first = self.read(key)
        if first is None:
            return None
        parts = range(int.from_bytes(first[:_HEADER], "little"))
        return b"".join([first[_HEADER:], *(self.read(f"{key}.{part}") or b"" for part in parts)])

    def write(self, key: str, note: bytes) -> None:
        """Sets or replaces a short note."""
        with _reaching():
            self._set(key, note, allow_overwrite=True)

    def claim(self, key: str, note: bytes) -> None:
        """Sets a short note, unless another process has."""
        with _reaching(tolerate="ALREADY_EXISTS"):
            self._set(key, note)

    def read(self, key: str) -> bytes | None:
        with _reaching(tolerate="NOT_FOUND"):
            return bytes(self._client.key_value_try_get_bytes(f"{self._folder}/{key}"))
        return None

    def read_all(self, group: str) -> dict[str, bytes]:
        """The notes under `group/`, by the rest of their keys."""
        with _reaching():
            notes = self._client.key_value_dir_get_bytes(f"{self._folder}/{group}/")
        return {key.rpartition("/")[2]: note for key, note in notes}

    def leave(self, members: int) -> None:
        """Says that this process is done here. The last of the `members` removes the folder."""
        with _reaching():
            if self._client.key_value_increment(f"{self._folder}/left", 1) == members:
                self._client.key_value_delete(f"{self._folder}/")

    def count_left(self) -> int:
        """How many processes have called `leave`."""
        return int(self.read("left") or 0)

    def _set(self, key: str, value: bytes, allow_overwrite: bool = False) -> None:
        self._client.key_value_set_bytes(f"{self._folder}/{key}", value, allow_overwrite)


def next_mailbox(*series: object) -> Mailbox:
    """The mailbox for this process's next call in `series`.

    The nth call gets the same one in every process.
    """
    if (state := _jax_private.distributed_state()) is None:
        raise MismatchError(
            "JAX has several processes, but no coordinator through which they could make this call"
            " together. Call jax.distributed.initialize() at the start of the program."
        )
    name = hashlib.sha256(ascii(series).encode()).hexdigest()[:16]
    number = next(_calls.setdefault(name, itertools.count(1)))
    return Mailbox(state.client, f"shardkeep/{name}/{number}")


@contextlib.contextmanager
def _reaching(tolerate: str | None = None) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if tolerate is None or not str(error).startswith(tolerate):
            cause = str(error).partition("\n")[0]
            raise absent(f"JAX's coordinator in process 0 does not answer: {cause}", 0) from None
