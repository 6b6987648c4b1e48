"""Follows an order to stop the job, from SIGTERM or JAX's notice to the end of the loop."""

import contextlib
import enum
import math
import time

from shardkeep import _engine, _jax_private
from shardkeep._distributed import calls
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.signature import short_hash
from shardkeep._errors import PeerError, log
from shardkeep._training import sigterm

_SECONDS_BETWEEN_LOOKS = 1.0


class _State(enum.Enum):
    """What the loop has made of a preemption. It never goes back up this list."""

    # No step has been saved for one.
    TRAINING = enum.auto()
    # A step has been, but the loop has not read `preempted`. It may never do so, and so another
    # SIGTERM ends the process.
    SAVED = enum.auto()
    # The same, after the loop has gone on to another step and has been warned.
    IGNORED = enum.auto()
    # The loop knows. If it goes on all the same, each further SIGTERM gets a save.
    SEEN = enum.auto()


class Preemption:
    """Hears that the job is to stop. The schedule then picks a step, and the loop saves it."""

    # JAX hears of SIGTERM too, and its notice follows a few steps later. One save answers both,
    # even if the notice reaches another `Checkpointer`. So this holds for the whole process.
    has_answered_sigterm = False

    def __init__(self, *, handles_sigterm: bool) -> None:
        self._handles_sigterm = handles_sigterm
        self._state = _State.TRAINING
        # Whether a request to stop is waiting for the schedule to pick its step. One may come in
        # any state, and the signal handler sets this without a lock.
        self.is_requested = False
        # From a signal to its save, no save yields to training. Time is short.
        self._urgency: _engine.Urgency | None = None
        self._has_loop = False
        # After JAX's notice, either JAX picks the step, or the primary's watch calls for a vote.
        self._can_jax_pick = True
        self._notice_watch: _NoticeWatch | None = None

    def listen(self) -> None:
        if self._handles_sigterm:
            sigterm.listen(self._on_signal)

    def start(self, run: str, group: ProcessGroup) -> None:
        """At the loop's first step."""
        self.listen()
        self._can_jax_pick = group.is_whole_job and not _jax_private.is_recoverable()
        if not self._can_jax_pick and group.is_primary and _jax_private.distributed_state():
            self._notice_watch = _NoticeWatch(run, group)
        self._has_loop = True

    def ask_jax(self, tick: int) -> bool:
        """Returns whether JAX has picked this tick. A notice without a pick becomes a request."""
        if Preemption.has_answered_sigterm:
            return False
        if self._can_jax_pick:
            return _jax_private.reached_preemption(tick)
        if self._notice_watch is not None and self._notice_watch.has_news():
            self.is_requested = True
        return False

    def note_saved(self) -> None:
        """After the step for a preemption has been committed. JAX may now hear of the signal."""
        self._urgency = None
        if self._state is _State.TRAINING:
            self._state = _State.SAVED
        if self._notice_watch is not None:
            self._notice_watch.note_answer()
        sigterm.tell_jax()

    def note_next_step(self) -> None:
        """When the loop goes on to a step that it has not saved."""
        if self._state is _State.SAVED:
            self._state = _State.IGNORED
            log.warning(
                "The job was told to stop and has saved, but the loop goes on. End it when"
                " `ckpt.preempted` is true. Another SIGTERM will not be held back for a save."
            )

    def tell_loop(self) -> bool:
        """Returns whether the loop should end."""
        if self._state is _State.TRAINING:
            return False
        self._state = _State.SEEN
        return True

    def note_close(self) -> None:
        """A request that came too late for any step still counts as a preemption."""
        if self.is_requested:
            self._state = _State.SEEN

    def stop_listening(self) -> None:
        sigterm.ignore(self._on_signal)
        self._urgency = None

    def _on_signal(self) -> sigterm.Answer:
        self.is_requested = True
        self._urgency = _engine.Urgency()
        if self._state in (_State.SAVED, _State.IGNORED):
            return sigterm.Answer.NOTHING
        # No loop may ever come to save, while other code is waiting for JAX's notice.
        return sigterm.Answer.TIME_TO_SAVE if self._has_loop else sigterm.Answer.TIME


class _NoticeWatch:
    """Looks for the notice of JAX's preemption service, where JAX cannot be asked to pick a step.

    JAX picks one behind a barrier of the whole job. If a process is dead, a thread that asks for
    that step waits three minutes, and holds the GIL. A loop must outlive the death of a process
    outside its group, or in a recoverable job. So there its primary looks for the bare notice.
    """

    def __init__(self, run: str, group: ProcessGroup) -> None:
        self._records = calls.this_member(group.rank).records
        # The notice stays for as long as the job runs. This key keeps it from stopping a process
        # that replaces the one that answered it.
        self._answered_key = f"preempted/{short_hash((run, list(group.ranks)))}"
        # By the monotonic clock.
        self._next_look = 0.0

    def has_news(self) -> bool:
        """True once, after the notice has come. Most calls take no request."""
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        if not _jax_private.has_preemption_notice():
            return False
        self._next_look = math.inf
        with contextlib.suppress(PeerError):
            return self._records.read(self._answered_key) is None
        return True

    def note_answer(self) -> None:
        with contextlib.suppress(PeerError):
            self._records.write(self._answered_key, b"answered")
