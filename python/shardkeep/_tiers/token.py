"""Finds the token that a service of this account has made for itself.

A refusal names the token's file. But the refusal may come from another account's server, so the
file alone decides where the token may go.
"""

import fcntl
import json
import os
import stat
from typing import NamedTuple

from shardkeep import _engine

_LARGEST_FILE = 4096


class OwnToken(NamedTuple):
    secret: str
    # The only IP address and port to which it may be sent.
    address: tuple[str, int]


def read(path: str) -> OwnToken | None:
    """The token in `path`, if that is the private file of a service that now runs on this machine.

    Call this before connecting. A service that ends after this call takes its token with it, but
    a connection that was made before it may lead to an earlier owner of the port.
    """
    try:
        # Opening a device or a pipe could do anything, or never return.
        if not (path.endswith(".token") and _is_private(os.lstat(path))):
            return None
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            if not (_is_private(os.fstat(file.fileno())) and _is_locked(file.fileno())):
                return None
            fields = json.loads(file.read(_LARGEST_FILE))
        # On a shared file system, the same loopback address is another server on each machine.
        if _machine(fields["holder"]) != _machine(_engine.new_holder()):
            return None
        return OwnToken(fields["token"], (fields["ip"], fields["port"]))
    except (AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError):
        return None


def _is_private(status: os.stat_result) -> bool:
    return (
        stat.S_ISREG(status.st_mode)
        and status.st_uid == os.geteuid()
        and not status.st_mode & 0o077
    )


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _machine(holder: str) -> str:
    return holder.partition("-")[0]
