"""Keeps one process's call from pairing with another's next call, after a call has failed.

Say that process 1 gives up a call, and that process 0 then makes one with the same signature.
Either process 0 is late, or process 1's call was a stray one and process 0 is a turn of the loop
ahead. Nothing tells these apart, and a wrong guess would put shards of two steps in one checkpoint.

So each process remembers the calls that failed in their first round, and reports them in the first
round of the next. If a process has missed one, the next call runs only if it repeats none of them,
and has the same subject everywhere. That ends the doubt. So does an exchange of `multihost`, by
which the program shows that all processes are at the same point.
"""

import enum
import json
from collections.abc import Sequence
from typing import NamedTuple

from shardkeep._distributed.signature import Signature
from shardkeep._errors import MismatchError


class Attendance(enum.IntEnum):
    """What a process knows of a call that failed in its first round."""

    # It was there, but others may not have been.
    ATTENDED = 0
    # It came after the call was given up, or found the others in another call.
    MISSED = 1
    # All processes know that it cannot be repeated, so each refuses that by itself.
    REFUSED = 2


class FailedCall(NamedTuple):
    number: int
    signature: Signature
    attendance: Attendance
    # An exchange says nothing about the calls of other threads.
    thread: int


class FailedCalls:
    """The failed calls of a series. Any thread may use it, since each change is atomic.

    `settled` is the highest number that an exchange had settled when the call in question was made.
    """

    def __init__(self) -> None:
        self._calls: set[FailedCall] = set()

    def add(self, call: FailedCall) -> None:
        self._calls.add(call)

    def refuses(self, signature: Signature, settled: int) -> bool:
        return any(
            call.attendance is Attendance.REFUSED and signature.matches(call.signature)
            for call in self._after(settled)
        )

    def report(self, signature: Signature, settled: int) -> bytes:
        """What `judge` needs to know of this process. It is empty unless a call has failed."""
        if not (calls := self._after(settled)):
            return b""
        has_missed = any(call.attendance is not Attendance.ATTENDED for call in calls)
        repeats = any(signature.matches(call.signature) for call in calls)
        return json.dumps([has_missed, repeats, signature.subject]).encode()

    def forget_before(self, number: int, settled: int) -> None:
        """Forgets the earlier failures, once all processes have met in the call `number`."""
        for call in self._calls.copy():
            # Processes learn of a meeting at different times, but must begin to accept together.
            is_binding = call.attendance is Attendance.REFUSED and call.number > settled
            if call.number < number and not is_binding:
                self._calls.discard(call)

    def latest_of(self, thread: int) -> int:
        """The highest number among a thread's calls, or 0."""
        return max((call.number for call in self._calls.copy() if call.thread == thread), default=0)

    def _after(self, number: int) -> list[FailedCall]:
        return [call for call in self._calls.copy() if call.number > number]


def judge(reports: Sequence[bytes]) -> Attendance | None:
    """None if the processes are surely in the same call, and otherwise what each is to remember."""
    if not (given := [json.loads(report) for report in reports if report]):
        return None
    have_missed, repeat, subjects = zip(*given, strict=True)
    if not any(have_missed):
        return None
    if any(repeat):
        return Attendance.REFUSED
    return Attendance.MISSED if len(set(subjects) - {""}) > 1 else None


def refusal() -> MismatchError:
    return MismatchError(
        "the processes may be at different steps, since an earlier call failed that not all of them"
        " had made. To go on, bring them to the same step, and have this thread call"
        " shardkeep.multihost.assert_equal(step) in all of them."
    )
