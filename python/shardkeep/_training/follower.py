"""Follows a run that another job is saving, and holds each step while it is in use."""

import collections
import time
from collections.abc import Callable, Iterator, Sequence

from shardkeep import _arguments
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import CheckpointError, NotFoundError, log
from shardkeep._training.steps.place import Followed, SavedStep

# The pause between two looks at the run grows with the wait, between these two.
_SHORTEST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0
# A follower that is behind lists a long run about this often in all, and not once for each step.
_LISTINGS = 16


class Holder:
    """Holds one step at a time against retention, as far as this process is allowed to."""

    def __init__(self, place: Followed) -> None:
        self._place = place
        self._release: Callable[[], None] | None = None
        self._has_warned = False

    @property
    def is_holding(self) -> bool:
        return self._release is not None

    def take(self, step: SavedStep) -> bool:
        """Returns False if the step is gone, or on its way out."""
        self.release()
        try:
            self._release = self._place.hold(step)
        except NotFoundError:
            return False
        except CheckpointError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "Step %d cannot be held, so retention may delete it while it is in use: %s",
                    step.number,
                    error,
                )
        return True

    def release(self) -> None:
        release = self._release
        self._release = None
        if release is not None:
            release()


class Follower:
    """One pass through a run's steps. The primary looks at the run, and tells the other processes.

    Each look is a round of all processes, so a step stays held until all have finished with it.
    """

    def __init__(
        self,
        place: Followed,
        list_steps: Callable[[], Sequence[SavedStep]],
        group: ProcessGroup,
        peer_timeout: float | None,
    ) -> None:
        self._name = place.name
        self._list_steps = list_steps
        self._group = group
        self._peer_timeout = _arguments.seconds(peer_timeout)
        self._holder = Holder(place)
        # In the primary: the next steps, by the last listing.
        self._ahead = collections.deque[SavedStep]()

    def steps(self, after: int, timeout: float) -> Iterator[int]:
        try:
            while (step := self._wait_for_next(after, timeout)) is not None:
                yield step
                after = step
        finally:
            self._holder.release()

    def _wait_for_next(self, after: int, timeout: float) -> int | None:
        began = time.monotonic()

        def look() -> tuple[int | None, bool]:
            # Only a look that began after the time was up may end the wait.
            is_late = time.monotonic() - began >= timeout
            self._holder.release()
            return self._take_next(after), is_late

        while True:
            with Operation(
                "follow", self._group, subject=self._name, timeout=self._peer_timeout
            ) as operation:
                step, is_late = operation.from_primary("look", look)
            if step is not None or is_late:
                return step
            waited = time.monotonic() - began
            pause = min(_SHORTEST_PAUSE + waited / 10, _LONGEST_PAUSE, timeout - waited)
            time.sleep(max(0, pause))

    def _take_next(self, after: int) -> int | None:
        """Holds the lowest step above `after`, and returns its number."""
        if self._ahead:
            step = self._ahead.popleft()
            # The listing is old, so only a hold shows that the step is still there.
            if self._holder.take(step) and self._holder.is_holding:
                return step.number
            self._ahead.clear()
        steps = self._list_steps()
        later = [step for step in steps if step.number > after]
        for position, step in enumerate(later):
            if self._holder.take(step):
                self._ahead.extend(later[position + 1 :][: len(steps) // _LISTINGS])
                return step.number
        return None
