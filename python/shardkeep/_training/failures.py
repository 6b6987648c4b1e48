"""Follows an error from the background thread that meets it to the call that raises it."""

import collections
import enum

from shardkeep import _unseen
from shardkeep._errors import is_absent, log
from shardkeep._save.queue import SaveQueue


class FailureState(enum.Enum):
    """How far the oldest error has come. Once it is raised, the next one starts anew."""

    NONE = enum.auto()
    # A process that is alone raises it at its next step. In a job that would leave the others
    # waiting in their next save, so the schedule calls a vote.
    FOUND = enum.auto()
    # A vote picks the step at which the loops raise their errors.
    ANNOUNCED = enum.auto()
    # A process is dead or stuck, so no vote can succeed. The loop raises it without one.
    PEER_ABSENT = enum.auto()


class Failures:
    """The errors that the loop has yet to get. It gets each of them once.

    The error of the `pending` save comes first, and then those that are kept, as from `on_save` or
    a retention policy. A local step that is lost is only a warning, unless the job ends on it.
    """

    def __init__(self, pending: SaveQueue) -> None:
        self._pending = pending
        # Oldest first. Any thread appends, and the loop's thread takes them out.
        self._kept_errors = collections.deque[BaseException]()
        # Errors are numbered as they are raised, since keeping one would keep its arrays alive.
        self._oldest_number = 0
        self._announced_number: int | None = None
        self._lost_step: tuple[int, BaseException] | None = None

    @property
    def state(self) -> FailureState:
        """Any thread may ask."""
        error = self._pending.failure
        if error is None:
            error = next(iter(self._kept_errors.copy()), None)
        if error is None:
            return FailureState.NONE
        if is_absent(error):
            return FailureState.PEER_ABSENT
        if self._announced_number == self._oldest_number:
            return FailureState.ANNOUNCED
        return FailureState.FOUND

    def announce(self) -> bool:
        """Moves from FOUND to ANNOUNCED, and returns whether it did."""
        # The number is read first, so that an error which is raised meanwhile hides no later one.
        number = self._oldest_number
        if self.state is not FailureState.FOUND:
            return False
        self._announced_number = number
        return True

    def raise_save_error(self) -> None:
        """Waits for the pending save and lets go of it, whether or not it has failed."""
        try:
            self._pending.settle()
        except BaseException:
            self._oldest_number += 1
            raise

    def keep_callback_error(self, error: BaseException, origin: str) -> None:
        """Keeps an error for the loop, and logs it in case the program makes no further call."""
        log.error("%s failed. %s: %s", origin, type(error).__name__, error)
        error.add_note(f"{origin} raised this in the background.")
        self._kept_errors.append(error)

    def put_back(self, error: BaseException | None) -> None:
        """Keeps an error that a call had taken to raise, before that call failed by itself."""
        if error is not None:
            self._kept_errors.appendleft(error)

    def raise_kept_error(self) -> None:
        if self._kept_errors:
            self._oldest_number += 1
            raise self._kept_errors.popleft()

    def keep_lost_step(self, step: int, error: BaseException) -> None:
        """Keeps a local save's error, which fails `close` and the exit unless it is forgiven."""
        self._lost_step = step, error
        _unseen.note_swallowed(error)

    def forgive_lost_step(self, *, up_to: int | None = None) -> None:
        """Drops the kept error, unless its step is above `up_to`."""
        if self._lost_step is None:
            return
        step, error = self._lost_step
        if up_to is None or step <= up_to:
            _unseen.note_seen(error)
            self._lost_step = None

    def raise_lost_step(self) -> None:
        if self._lost_step is None:
            return
        step, error = self._lost_step
        self.forgive_lost_step()
        error.add_note(f"Step {step}, the last of this job, has not been saved anywhere.")
        raise error
