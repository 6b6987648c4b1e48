"""Looks for the notice of JAX's preemption service, where JAX cannot be asked to pick a step.

JAX picks one behind a barrier of the whole job. If a process is dead, a thread that asks for that
step waits three minutes, and holds the GIL. A loop must outlive the death of a process outside its
group, or in a recoverable job. So there its primary looks for the bare notice, and calls a vote.
"""

import contextlib
import math
import time

from shardkeep import _jax_private
from shardkeep._distributed import calls
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.signature import short_hash
from shardkeep._errors import PeerError

_SECONDS_BETWEEN_LOOKS = 1.0


def can_jax_pick_a_step(group: ProcessGroup) -> bool:
    return group.is_whole_job and not _jax_private.is_recoverable()


class NoticeWatch:
    """For the primary of one run, in a job that has a coordinator."""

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
        """After the save for a preemption has been committed."""
        with contextlib.suppress(PeerError):
            self._records.write(self._answered_key, b"answered")
