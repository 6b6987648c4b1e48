"""The calls that the tier service answers."""

import contextlib
import dataclasses
import json
import operator
import time
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardkeep import _arguments, _threads
from shardkeep._errors import (
    CheckpointError,
    CorruptError,
    MismatchError,
    NotFoundError,
    StorageError,
)
from shardkeep._tiers.connection import Connection


@dataclasses.dataclass(frozen=True)
class Step:
    """What the service knows of a step.

    Attributes:
        execution_id: Its run, as text, even if that was given as a number.
        step: Its number.
        state: "reserved", "copying", "durable", "evicting", "evicted", "fetching", "damaged",
            "deleting" or "setting_aside".
        path: What `resolve` would answer.
        durable_path: Where it is in the durable tier, once it is there.
        bytes: The size of its files, once it is finalized.
        leased: Whether a lease keeps it from being evicted.
        delete_after: It will be deleted once this step, or a later one, is durable.
        error: What is wrong with it, or holds it up.
        held: Whether a follower keeps retention from deleting it.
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
    held: bool


class Client:
    """Calls the service at `url`. Any thread may use it.

    Every call is safe to repeat. Besides the errors that each lists, it raises `MismatchError` for
    an id or a step that is not valid, and `StorageError` if the service cannot be reached or
    cannot help.

    Args:
        url: Such as "http://127.0.0.1:8750". Proxies in the environment are not used.
        token: The service's bearer token. By default, `SHARDKEEP_TOKEN` from the environment.
            If the service has made its own, a client of the same account finds that.
        timeout: Seconds to wait for each answer.
        retries: How often to try again while the service is away or busy. The pauses double up to
            5 s, so that the default outlasts a restart of about half a minute.

    Raises:
        MismatchError: An argument is not valid. Making a client sends no request.

    Example:
        ```python
        client = Client("http://127.0.0.1:8750")
        sk.save(client.resolve("run-7", 100), state)
        client.finalize("run-7", 100)
        with client.lease("run-7", 100) as path:
            state = sk.load(path)
        ```
    """

    def __init__(
        self, url: str, *, token: str | None = None, timeout: float | None = 60, retries: int = 13
    ) -> None:
        self._connection = Connection(url, token=token, timeout=timeout, retries=retries)

    def __repr__(self) -> str:
        return f"Client({self._connection.url!r})"

    def resolve(self, execution_id: int | str, step: int) -> str:
        """Reserves a new step, or starts a lease on a known one.

        Args:
            execution_id: The run: an integer, or a name of letters, digits, `_`, `-` and `.`.
            step: The step's number.

        Returns:
            The path to save the step to, or to read it from. All callers get the same.
        """
        return str(self._post("resolve", execution_id, step)["path"])

    def finalize(self, execution_id: int | str, step: int) -> None:
        """Says that a step is saved. The service checks that, and copies it in the background.

        Args:
            execution_id: The run.
            step: The step's number.

        Raises:
            NotFoundError: The service knows no such step.
            MismatchError: The step is not complete, or holds links.
        """
        self._post("finalize", execution_id, step)

    @contextlib.contextmanager
    def lease(self, execution_id: int | str, step: int) -> Iterator[str]:
        """Keeps a step from being evicted for as long as the `with` block runs.

        Args:
            execution_id: The run.
            step: The step's number.

        Yields:
            The path to read the step from.

        Raises:
            NotFoundError: The service knows no such step.
        """
        answer = self._post("lease", execution_id, step)
        ended = keep_renewing(lambda: self._post("lease", execution_id, step), answer["seconds"])
        try:
            yield answer["path"]
        finally:
            ended.set()

    def prefetch(self, execution_id: int | str, step: int) -> None:
        """Starts to bring an evicted step back to the fast tier. `wait` waits for that.

        Args:
            execution_id: The run.
            step: The step's number.

        Raises:
            NotFoundError: The service knows no such step.
            MismatchError: The step is not finalized.
        """
        self._post("prefetch", execution_id, step)

    def wait(self, execution_id: int | str, step: int, *, timeout: float | None = 600) -> Step:
        """Waits until a finalized step is durable, and until a prefetch of it has ended.

        Args:
            execution_id: The run.
            step: The step's number.
            timeout: Seconds to wait, or None for no limit.

        Returns:
            What the service then knows of the step.

        Raises:
            NotFoundError: The service knows no such step.
            MismatchError: The step is not finalized.
            CorruptError: The step is damaged, so it could not be copied.
            StorageError: The time is up. The message says what holds the step up.
        """
        name = execution_name(execution_id)
        step = _arguments.whole("step", step, 0)
        limit = _arguments.seconds(timeout)
        began = time.monotonic()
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
        """Lists steps, in whatever state they are.

        Args:
            execution_id: The run, or None for all runs.

        Returns:
            The steps, ascending within each run.
        """
        return _steps_in(self._get("list", execution_id))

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
            step: The step's number.
            after: Keep its durable copy until this step of the run, or a later one, is durable.
                With this, a step that a follower holds is not deleted at all.
            keep_files: Only rename its folders, to `<step>.damaged`.

        Raises:
            NotFoundError: The service knows no such step.
            MismatchError: Both `after` and `keep_files` are given.
        """
        after = None if after is None else _arguments.whole("after", after, 0)
        self._post("delete", execution_id, step, after=after, keep_files=bool(keep_files))

    def health(self) -> dict[str, Any]:
        """Asks how the service is doing.

        Returns:
            A dict whose "status" is "ok" or "degraded", and whose "problems" say why. It also has
            "durable", "pending_copies", "fast_bytes" and "capacity".
        """
        return dict(self._connection.call("health"))

    def metrics(self) -> str:
        """Reads the service's counters and gauges.

        Returns:
            The metrics, in Prometheus's text format.
        """
        return str(self._connection.call("metrics", decode=bytes.decode))

    def _get(self, name: str, execution_id: int | str | None) -> Any:
        query = {} if execution_id is None else {"execution_id": execution_name(execution_id)}
        return self._connection.call(f"{name}?{urllib.parse.urlencode(query)}")

    def _post(self, name: str, execution_id: int | str, step: int, **more: Any) -> Any:
        key = {
            "execution_id": execution_name(execution_id),
            "step": _arguments.whole("step", step, 0),
        }
        return self._connection.call(name, json.dumps(key | more))


def keep_renewing(renew: Callable[[], object], seconds: float) -> _threads.Event:
    """Renews something that lasts for `seconds`, in the background, until the result is set."""
    ended = _threads.Event()

    def work() -> None:
        while not ended.wait(seconds / 3):
            with contextlib.suppress(CheckpointError):
                renew()

    try:
        if seconds:
            _threads.try_start(work, "shardkeep-lease", daemon=True)
    except BaseException:
        # The thread may have started, and nobody else could end it.
        ended.set()
        raise
    return ended


class Listing(NamedTuple):
    """What the service found when it searched for the steps of one run."""

    steps: list[Step]
    # False if the service has lost its database, and has not yet searched the durable tier.
    is_complete: bool
    # For a run without steps, why its folder in the durable tier does not look like a new run's.
    not_fresh: str | None
    # Why the durable tier could not be searched.
    outage: str | None
    # Entries that may be a later step or, in a run without steps, any other weights.
    findings: list[dict[str, Any]]


def search(client: Client, execution_id: int | str) -> Listing:
    """Has the service look at the run's folder in the durable tier now, and then list its steps."""
    answer = client._get("search", execution_id)
    return Listing(
        steps=_steps_in(answer),
        is_complete=answer["complete"],
        not_fresh=answer["not_fresh"],
        outage=answer["outage"],
        findings=answer["findings"],
    )


def _steps_in(answer: Any) -> list[Step]:
    names = [field.name for field in dataclasses.fields(Step)]
    return [Step(**{name: step[name] for name in names}) for step in answer["steps"]]


def execution_name(execution_id: int | str) -> str:
    """An id as the text by which the service knows it."""
    if isinstance(execution_id, str):
        return execution_id
    if not isinstance(execution_id, bool):
        with contextlib.suppress(TypeError):
            return str(operator.index(execution_id))
    raise MismatchError(f"execution_id must be an integer or a name, not {execution_id!r}")
