"""The client of `shardkeep serve`, which puts a fast storage tier in front of a durable one."""

import contextlib
import dataclasses
import http.client
import json
import logging
import math
import operator
import os
import random
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any

from shardkeep import _arguments, _engine
from shardkeep._errors import (
    CheckpointError,
    CorruptError,
    MismatchError,
    NotFoundError,
    StorageError,
)

__all__ = ["Client", "Step"]

_log = logging.getLogger("shardkeep")
# Not the global generator, whose sequence a training script may rely on.
_jitter = random.SystemRandom()
_PASSING = {408, 429, 502, 503, 504}
_ERRORS: dict[int, type[CheckpointError]] = {
    400: MismatchError,
    404: NotFoundError,
    409: MismatchError,
    413: MismatchError,
}


@dataclasses.dataclass(frozen=True)
class Step:
    """What the service knows of a step.

    Attributes:
        execution_id: As text, even if it was given as a number.
        step: Its number.
        state: "reserved", "copying", "durable", "evicting", "evicted", "fetching", "damaged",
            "deleting" or "setting_aside".
        path: What `resolve` would answer.
        durable_path: Where it is in the durable tier, once it is there.
        bytes: In its files, once it is finalized.
        leased: Whether a lease keeps it from being evicted.
        delete_after: It will be deleted once this step, or a later one, is durable.
        error: What is wrong with it, or holds it up.
    """

    execution_id: str
    step: int
    state: str
    path: str
    durable_path: str | None
    bytes: int
    leased: bool
    delete_after: int | None
    error: str | None


class Client:
    """Calls the service at `url`. Any thread may use it.

    A step that is not known is a `NotFoundError`, a request that makes no sense a `MismatchError`,
    and a service that cannot be reached or cannot help a `StorageError`.

    Args:
        url: Such as "http://127.0.0.1:8750". Proxies in the environment are not used.
        token: The service's bearer token. By default, `SHARDKEEP_TOKEN` from the environment.
        timeout: Seconds to wait for each answer.
        retries: How often to try again while the service is away or busy. The pauses double up to
            5 s, so that the default outlasts a restart of about half a minute.
    """

    def __init__(
        self, url: str, *, token: str | None = None, timeout: float | None = 60, retries: int = 13
    ) -> None:
        try:
            self._url = urllib.parse.urlsplit(url)
            is_fit = self._url.scheme in ("http", "https") and self._url.port != 0
        except (AttributeError, TypeError, ValueError):
            is_fit = False
        if not is_fit or not self._url.hostname or self._url.username is not None:
            raise MismatchError("the URL of the tier service must be like http://HOST:PORT")
        self._timeout = None if _arguments.seconds(timeout) == math.inf else timeout
        self._retries = _arguments.whole("retries", retries, 0)
        self._headers = {"Content-Type": "application/json"}
        if token := (token or os.environ.get("SHARDKEEP_TOKEN", "")).strip():
            if not (token.isascii() and token.isprintable()):
                raise MismatchError("the token must be printable ASCII")
            self._headers["Authorization"] = f"Bearer {token}"

    def __repr__(self) -> str:
        return f"Client({self._url.geturl()!r})"

    def resolve(self, execution_id: int | str, step: int) -> str:
        """The path to save a new step to, or to read a finalized one from."""
        return str(self._post("resolve", execution_id, step)["path"])

    def finalize(self, execution_id: int | str, step: int) -> None:
        """Says that the step is saved. The service checks that, and copies it in the background."""
        self._post("finalize", execution_id, step)

    @contextlib.contextmanager
    def lease(self, execution_id: int | str, step: int) -> Iterator[str]:
        """The path of a step that exists, which is not evicted for as long as the block runs."""
        answer, ended = self._post("lease", execution_id, step), threading.Event()

        def renew() -> None:
            while answer["seconds"] and not ended.wait(answer["seconds"] / 3):
                with contextlib.suppress(CheckpointError):
                    self._post("lease", execution_id, step)

        threading.Thread(target=renew, name="shardkeep-lease", daemon=True).start()
        try:
            yield answer["path"]
        finally:
            ended.set()

    def prefetch(self, execution_id: int | str, step: int) -> None:
        """Starts to bring an evicted step back to the fast tier. `wait` waits for that."""
        self._post("prefetch", execution_id, step)

    def wait(self, execution_id: int | str, step: int, *, timeout: float | None = 600) -> Step:
        """Waits until a finalized step is durable, and until a prefetch of it has ended."""
        name, step = _text(execution_id), _arguments.whole("step", step, 0)
        began, limit = time.monotonic(), _arguments.seconds(timeout)
        while True:
            found = next((known for known in self.steps(name) if known.step == step), None)
            if found is None or found.state in ("deleting", "setting_aside"):
                raise NotFoundError(f"there is no step {name}/{step}")
            if found.state == "reserved":
                raise MismatchError(f"step {name}/{step} is not finalized")
            if found.error and found.state in ("damaged", "evicted"):
                raise CorruptError(found.error)
            if found.state not in ("copying", "fetching"):
                return found
            if (waited := time.monotonic() - began) > limit:
                cause = f": {found.error}" if found.error else ""
                raise StorageError(
                    f"step {name}/{step} is still {found.state} after {limit:g} s{cause}"
                )
            time.sleep(min(1.0, 0.005 + waited / 10))

    def steps(self, execution_id: int | str | None = None) -> list[Step]:
        """The steps of one execution or of all, ascending, in whatever state."""
        return self._list(execution_id)[0]

    def delete(
        self,
        execution_id: int | str,
        step: int,
        *,
        after: int | None = None,
        keep_files: bool = False,
    ) -> None:
        """Deletes the step from both tiers, leased or not.

        Args:
            execution_id: The run.
            step: The step.
            after: Keep its durable copy until this step of the run, or a later one, is durable.
            keep_files: Only rename its folders, to `<step>.damaged`.
        """
        after = None if after is None else _arguments.whole("after", after, 0)
        self._post("delete", execution_id, step, after=after, keep_files=bool(keep_files))

    def health(self) -> dict[str, Any]:
        """Its "status" is "ok" or "degraded", and its "problems" say why."""
        return dict(self._call("health"))

    def metrics(self) -> str:
        """The service's metrics, in Prometheus's text format."""
        return str(self._call("metrics", decode=bytes.decode))

    def _list(self, execution_id: int | str | None) -> tuple[list[Step], bool]:
        """Also returns whether the service has searched the durable tier, and so lists all."""
        query = {} if execution_id is None else {"execution_id": _text(execution_id)}
        answer = self._call(f"list?{urllib.parse.urlencode(query)}")
        fields = [field.name for field in dataclasses.fields(Step)]
        return [Step(*map(step.get, fields)) for step in answer["steps"]], answer["complete"]

    def _post(self, name: str, execution_id: int | str, step: int, **more: Any) -> Any:
        key = {"execution_id": _text(execution_id), "step": _arguments.whole("step", step, 0)}
        return self._call(name, json.dumps(key | more))

    def _call(
        self, name: str, body: str | None = None, decode: Callable[[bytes], Any] = json.loads
    ) -> Any:
        service = f"the tier service at {_engine.printable(self._url.geturl())}"
        for attempt in range(self._retries + 1):
            if attempt:
                # At random, so that the processes of a job do not all come back together.
                time.sleep(min(5.0, 0.05 * 2 ** min(attempt, 10)) * _jitter.uniform(0.5, 1))
            try:
                status, content = self._send(name, body)
            except (OSError, http.client.HTTPException) as error:
                failure = f"{service} does not answer: {_engine.printable(str(error))}"
            else:
                if status == 200:
                    try:
                        return decode(content)
                    except ValueError:
                        raise StorageError(f"{service} does not answer as Shardkeep does") from None
                if status == 404 and attempt and name == "delete":
                    return None  # It was the answer that was lost.
                if status in _ERRORS:
                    raise _ERRORS[status](_reason(content))
                failure = f"{service} answers {status}: {_reason(content)}"
                if status not in _PASSING:
                    break
            if attempt == 4 < self._retries:
                _log.warning("Still trying, but %s", failure)
        raise StorageError(failure)

    def _send(self, name: str, body: str | None) -> tuple[int, bytes]:
        is_secure = self._url.scheme == "https"
        connect = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        with contextlib.closing(connect(self._url.netloc, timeout=self._timeout)) as connection:
            method, target = "GET" if body is None else "POST", self._url.path.rstrip("/")
            connection.request(method, f"{target}/{name}", body and body.encode(), self._headers)
            response = connection.getresponse()
            return response.status, response.read()


def _text(execution_id: int | str) -> str:
    if isinstance(execution_id, str):
        return execution_id
    if not isinstance(execution_id, bool):
        with contextlib.suppress(TypeError):
            return str(operator.index(execution_id))
    raise MismatchError(f"execution_id must be an integer or a name, not {execution_id!r}")


def _reason(content: bytes) -> str:
    try:
        reason = str(json.loads(content)["error"])
    except (KeyError, TypeError, ValueError):
        reason = content[:200].decode(errors="replace")
    return "\n".join(map(_engine.printable, reason.split("\n")))
