"""The calls to the tier service by which evaluators and retention keep out of each other's way."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

from shardkeep import _engine
from shardkeep._errors import CheckpointError, NotFoundError
from shardkeep._tiers.client import Client, keep_renewing


def hold(client: Client, execution_id: str, step: int) -> Callable[[], None]:
    """Holds a step until the result is called. Raises `NotFoundError` if it is too late."""
    holder = _engine.new_holder()
    pid = os.getpid()

    def ask(name: str) -> Any:
        return client._post(name, execution_id, step, holder=holder)

    answer = ask("hold")
    if not answer["held"]:
        raise NotFoundError(f"there is no step {execution_id}/{step}")
    ended = keep_renewing(lambda: ask("hold"), answer["seconds"])

    def release() -> None:
        # A forked child must not end its parent's hold.
        if os.getpid() == pid:
            ended.set()
            # A hold that cannot be released expires.
            with contextlib.suppress(CheckpointError):
                ask("release")

    return release


def add_metrics(client: Client, execution_id: str, step: int, metrics: dict[str, Any]) -> None:
    encoded = {name: json.loads(_engine.value_to_json(value)) for name, value in metrics.items()}
    client._post("add_metrics", execution_id, step, metrics=encoded)


def retire(client: Client, execution_id: str, step: int, successor: int) -> bool:
    """Has the step deleted once its successor is durable. Returns False if it is held."""
    answer = client._post("delete", execution_id, step, after=successor)
    return answer is None or answer["status"] != "held"
