"""Sends requests to the tier service, and tries again while it is away or busy."""

import contextlib
import json
import math
import os
import random
import time
import urllib.parse
from collections.abc import Callable
from typing import Any

from shardkeep import _arguments, _engine
from shardkeep._errors import CheckpointError, MismatchError, NotFoundError, StorageError, log
from shardkeep._tiers import token as own_token

# Not the global generator, whose sequence a training script may rely on.
_jitter = random.SystemRandom()
_TRANSIENT = {408, 429, 502, 503, 504}
_ERRORS: dict[int, type[CheckpointError]] = {
    400: MismatchError,
    404: NotFoundError,
    409: MismatchError,
    413: MismatchError,
}
_RETRIES_BEFORE_WARNING = 4
_UNAUTHORIZED = 401
# The endpoints that need a token even on loopback.
_GUARDED = ("delete", "add_metrics")


class Connection:
    """Calls one service. Each request has a socket of its own, so any thread may use it."""

    def __init__(self, url: str, *, token: str | None, timeout: float | None, retries: int) -> None:
        try:
            self._url = urllib.parse.urlsplit(url)
            is_fit = self._url.scheme in ("http", "https") and self._url.port != 0
        except (AttributeError, TypeError, ValueError):
            is_fit = False
        if not is_fit or not self._url.hostname or self._url.username is not None:
            raise MismatchError("the URL of the tier service must be like http://HOST:PORT")
        self.url = self._url.geturl()
        self._timeout = _arguments.seconds(timeout)
        self._may_find_token = not token
        # Where the service last said that it keeps its own token.
        self._token_file: str | None = None
        self._retries = _arguments.whole("retries", retries, 0)
        self._headers = {"Content-Type": "application/json"}
        if token := (token or os.environ.get("SHARDKEEP_TOKEN", "")).strip():
            if not (token.isascii() and token.isprintable()):
                raise MismatchError("the token must be printable ASCII")
            self._headers["Authorization"] = f"Bearer {token}"

    def call(
        self, name: str, body: str | None = None, decode: Callable[[bytes], Any] = json.loads
    ) -> Any:
        """The answer of the endpoint `name`: to a POST if there is a `body`, or else to a GET."""
        service = f"the tier service at {_engine.printable(self.url)}"
        for attempt in range(self._retries + 1):
            if attempt:
                # At random, so that the processes of a job do not all come back together.
                time.sleep(min(5.0, 0.05 * 2 ** min(attempt, 10)) * _jitter.uniform(0.5, 1))
            try:
                status, content = self._ask(name, body)
            except OSError as error:
                failure = f"{service} does not answer: {_engine.printable(str(error))}"
            else:
                if status == 200:
                    try:
                        return decode(content)
                    except ValueError:
                        raise StorageError(f"{service} does not answer as Shardkeep does") from None
                if status == 404 and attempt and name == "delete":
                    return None  # An earlier attempt deleted the step, and its answer was lost.
                if status in _ERRORS:
                    raise _ERRORS[status](_reason(content))
                failure = f"{service} answers {status}: {_reason(content)}"
                if status not in _TRANSIENT:
                    break
            if attempt == _RETRIES_BEFORE_WARNING and attempt < self._retries:
                log.warning("Still trying, but %s", failure)
        raise StorageError(failure)

    def _ask(self, name: str, body: str | None) -> tuple[int, bytes]:
        """Sends a request, with the service's own token if it needs that and we can read it."""
        if name not in _GUARDED or not self._may_find_token:
            return self._send(name, body, None)
        known = self._read_token()
        status, content = self._send(name, body, known)
        if status == _UNAUTHORIZED:
            self._token_file = _token_file(content)
            found = self._read_token()
            if found not in (None, known):
                return self._send(name, body, found)
        return status, content

    def _read_token(self) -> own_token.OwnToken | None:
        path = self._token_file
        return None if path is None else own_token.read(path)

    def _send(
        self, name: str, body: str | None, token: own_token.OwnToken | None
    ) -> tuple[int, bytes]:
        # This import is slow, so programs that use no tiers are spared it.
        import http.client

        is_secure = self._url.scheme == "https"
        connect = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        method = "GET" if body is None else "POST"
        target = f"{self._url.path.rstrip('/')}/{name}"
        timeout = None if self._timeout == math.inf else self._timeout
        deadline = time.monotonic() + self._timeout
        try:
            with contextlib.closing(connect(self._url.netloc, timeout=timeout)) as connection:
                connection.connect()
                headers = dict(self._headers)
                if token is not None and connection.sock.getpeername()[:2] == token.address:
                    headers["Authorization"] = f"Bearer {token.secret}"
                connection.request(method, target, body and body.encode(), headers)
                with connection.getresponse() as response:
                    parts = []
                    # The socket's timeout starts again with each byte that arrives.
                    while part := response.read1():
                        if time.monotonic() > deadline:
                            raise TimeoutError("timed out")
                        parts.append(part)
                    if response.length:
                        raise ConnectionError("the answer is cut short")
                    return response.status, b"".join(parts)
        except http.client.HTTPException as error:
            raise ConnectionError(str(error)) from error


def _token_file(refusal: bytes) -> str | None:
    try:
        return str(json.loads(refusal)["token_file"])
    except (KeyError, TypeError, ValueError):
        return None


def _reason(content: bytes) -> str:
    try:
        reason = str(json.loads(content)["error"])
    except (KeyError, TypeError, ValueError):
        reason = content[:200].decode(errors="replace")
    return "\n".join(map(_engine.printable, reason.split("\n")))
