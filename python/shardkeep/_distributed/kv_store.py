"""A folder of keys in the key-value store of JAX's coordinator. Most methods are one request."""

import dataclasses
import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

from shardkeep import _jax_versions
from shardkeep._distributed.group import ProcessGroup
from shardkeep._errors import absent

T = TypeVar("T")

# How long a request is tried again, and the status codes after which that can help.
RETRY_SECONDS = 5.0
_PASSING = (
    "ABORTED",
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "INTERNAL",
    "RESOURCE_EXHAUSTED",
    "UNAVAILABLE",
    "UNKNOWN",
)
# The coordinator keeps a wait that has timed out until its key is set, so waits must be long.
_WAIT_MILLISECONDS = 24 * 3600 * 1000
# The program's own random numbers must not depend on how often a request failed.
_random = random.SystemRandom()


@dataclasses.dataclass(eq=False)
class Coordinator:
    """This process's connection to JAX's coordinator."""

    client: Any
    address: str
    # The rank of the process that runs the coordinator, if that is known.
    host: int | None
    # False after `jax.distributed.shutdown`.
    is_connected: Callable[[], bool] = lambda: True
    # After a request has given up, others try only once, until one succeeds.
    seems_down: bool = False

    def request(self, send: Callable[[], T], *, expect: str = "", retry: bool = True) -> T | None:
        """What `send` returns, or None for the status code `expect`. Else it raises `PeerError`."""
        deadline = None
        pause = 0.02
        while True:
            try:
                result = send()
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                if expect and cause.startswith(expect):
                    return None
                deadline = deadline or time.monotonic() + RETRY_SECONDS
                can_retry = retry and not self.seems_down and cause.startswith(_PASSING)
                if not (can_retry and self.is_connected()) or time.monotonic() > deadline:
                    self.seems_down = self.seems_down or can_retry
                    message = f"JAX's coordinator at {self.address} does not answer: {cause}"
                    raise absent(message, self.host) from None
                time.sleep(pause * _random.uniform(0.5, 1))
                pause = min(2 * pause, 1.0)
            else:
                self.seems_down = False
                return result


class Mailbox:
    """The keys under one folder. A coordinator that stays out of reach raises `PeerError`."""

    def __init__(self, coordinator: Coordinator, folder: str) -> None:
        self._coordinator = coordinator
        self._folder = folder
        self._request = coordinator.request

    @property
    def _client(self) -> Any:
        return self._coordinator.client

    def child(self, name: object) -> "Mailbox":
        return Mailbox(self._coordinator, self._key(name))

    def write(self, key: str, value: bytes) -> None:
        """Sets or replaces a value."""
        self._request(lambda: self._client.key_value_set_bytes(self._key(key), value, True))

    def claim(self, key: str, value: bytes) -> bytes:
        """Sets a value unless the key has one, and returns the one that it then has."""

        def send() -> bytes:
            self._client.key_value_set_bytes(self._key(key), value, False)
            return value

        return self._request(send, expect="ALREADY_EXISTS") or self.read(key) or value

    def read(self, key: str) -> bytes | None:
        get = self._client.key_value_try_get_bytes
        return self._request(lambda: bytes(get(self._key(key))), expect="NOT_FOUND")

    def wait(self, key: str) -> bytes:
        """Returns the value once there is one.

        Nothing interrupts this, not even the deletion of the folder. So the main thread must not
        call it, and whoever ends the wait early does so by setting the key.
        """

        def send() -> bytes:
            return bytes(
                self._client.blocking_key_value_get_bytes(self._key(key), _WAIT_MILLISECONDS)
            )

        while (value := self._request(send, expect="DEADLINE_EXCEEDED")) is None:
            pass
        return value

    def read_all(self) -> dict[str, bytes]:
        """Every value in this folder and below it, by the rest of its key."""
        found = self._request(lambda: self._client.key_value_dir_get_bytes(self._key("")))
        return {key.removeprefix(self._key("")): value for key, value in found or ()}

    def count(self, key: str, group: ProcessGroup, *, retry: bool) -> int:
        """Counts this process of `group`, and returns how many are known to have been counted.

        The last gets the group's size, which `key` then holds. With `retry` a process may count
        more than once.
        """
        if not _jax_versions.has_counters(self._client):
            return self._count_in_pairs(key, group)
        send = self._client.key_value_increment
        return int(self._request(lambda: send(self._key(key), 1), retry=retry) or 0)

    def _count_in_pairs(self, key: str, group: ProcessGroup) -> int:
        """Counts on a coordinator that has no counters, in about three requests for each process.

        Processes meet in pairs, as in a tournament, at a key that both claim. The later one goes on
        to the next level for the two of them. So exactly one gets to the top, and that is the last.
        """
        for level in range((group.size - 1).bit_length()):
            seat = group.position >> level
            has_partner = (seat ^ 1) << level < group.size
            mark = b"%d" % seat
            if has_partner and self.claim(f"{key}/{level}/{seat // 2}", mark) == mark:
                return 1
        self.write(key, b"%d" % group.size)
        return group.size

    def remove(self) -> None:
        """Deletes the folder."""
        self._request(lambda: self._client.key_value_delete(self._key("")))

    def _key(self, name: object) -> str:
        return f"{self._folder}/{name}"
