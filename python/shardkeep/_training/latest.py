"""Loads a run's latest step, while another job may be saving and deleting steps."""

from collections.abc import Callable, Sequence
from typing import Any

from shardkeep import _arguments, _engine
from shardkeep._distributed.operation import Operation
from shardkeep._errors import NotFoundError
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

    def find_latest(lost: StepCopy | None) -> StepCopy | None:
        if not (steps := list_steps()):
            return None
        if lost is not None:
            # Without a hold, a run that saves faster than this loads would always be ahead.
            holder.take(steps[-1])
        return StepCopy(steps[-1].number)

    def choose(lost: StepCopy | None) -> StepCopy | None:
        return operation.from_primary("choose", lambda: find_latest(lost))

    kind = "load of the latest step"
    timeout = _arguments.seconds(options.timeout)
    with Operation(kind, group, subject=place.name, timeout=timeout) as operation:
        try:
            loaded = resume.load_chosen(operation, choose, place.reading, like, options)
        finally:
            holder.release()
    if loaded is None:
        raise NotFoundError(f"{_engine.printable(place.name)} has no steps")
    return loaded.tree
