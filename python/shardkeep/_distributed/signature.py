"""What tells one call from another, as far as one process can see."""

import hashlib
import inspect
from typing import NamedTuple

from shardkeep._errors import is_own_frame


class Signature(NamedTuple):
    """Two turns of a loop may have the same signature."""

    # A hash of the program's lines that led to the call.
    site: str
    # A hash of its path or name. It is empty if that is not known, and then matches any.
    subject: str

    @classmethod
    def of(cls, subject: str = "") -> "Signature":
        """The signature of the call that this thread is making."""
        lines = []
        frame = inspect.currentframe()
        while frame is not None:
            if not is_own_frame(frame):
                lines.append((frame.f_code.co_name, frame.f_lineno))
            frame = frame.f_back
        return cls(short_hash(lines), subject and short_hash(subject))

    def matches(self, other: "Signature") -> bool:
        return self.site == other.site and not self._has_other_subject(other)

    def is_unrelated_to(self, other: "Signature") -> bool:
        """Processes may make one call from other lines, or with other paths, but hardly both."""
        return self.site != other.site and self._has_other_subject(other)

    def _has_other_subject(self, other: "Signature") -> bool:
        return len({self.subject, other.subject} - {""}) > 1


def short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
