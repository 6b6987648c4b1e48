"""Loads a run's latest step, while another job may be saving and deleting steps."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from shardkeep import _arguments, _engine
from shardkeep._distributed.operation import Operation
from shardkeep._errors import CorruptError, NotFoundError, PeerError
from shardkeep._load import api as load_api
from shardkeep._training import resume
from shardkeep._training.follower import Holder
from shardkeep._training.steps.place import Place, SavedStep, StepCopy


def load_latest(
    place: Place,
    list_steps: Callable[[], Sequence[SavedStep]],
    like: Any,
    options: load_api.Options,
) -> Any:
    """Starts again whenever the step is deleted during the load. The primary chooses for all."""
    group = load_api.callers(like, options)
    holder = Holder(place)
    # The step that the last attempt did not find.
    lost: int | None = None

    def choose() -> int | None:
        steps = list_steps()
        if steps and lost is not None:
            # Otherwise a run that saves faster than this loads would always be ahead.
            holder.take(steps[-1])
        return steps[-1].number if steps else None

    timeout = _arguments.seconds(options.timeout)
    with (
        Operation(
            "load of the latest step", group, subject=place.name, timeout=timeout
        ) as operation,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(holder.release)
        attempts = 0
        while (step := operation.from_primary("choose", choose)) is not None:
            attempts += 1
            try:
                return resume.load_copy(group, place.reading(StepCopy(step)), like, options)
            except (CorruptError, NotFoundError, PeerError) as error:
                if not resume.agree_on_cause(operation, error).is_gone or step == lost:
                    raise
                if attempts == resume.MOST_ATTEMPTS:
                    raise NotFoundError(resume.OUTPACED) from error
                lost = step
    raise NotFoundError(f"{_engine.printable(place.name)} has no steps")
