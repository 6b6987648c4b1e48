"""Judges the entries of a run's folder that are no steps to resume from, but may hold weights."""

from collections.abc import Sequence

from shardkeep import _engine
from shardkeep._errors import MismatchError, abridge
from shardkeep._records import Finding


def check_first_start(run: str, findings: Sequence[Finding]) -> None:
    """Raises if there are any, since the run may have saved them."""
    if not findings:
        return
    lines = [
        f"{_engine.printable(run)} has no step to resume from, but may hold an earlier run:",
        *abridge([finding.text for finding in findings]),
        f"If none of this is the run's own, {_to_ignore(findings)} To resume from a checkpoint,"
        " give it its step's number as its name. To start over, use another folder.",
    ]
    raise MismatchError("\n  ".join(lines))


def check_later(run: str, step: int | None, later: Sequence[Finding]) -> list[str]:
    """Raises if one of the entries above `step` may be whole. Returns warnings about the rest."""
    if unread := [finding for finding in later if not finding.is_emptied]:
        start = "from scratch" if step is None else f"from step {step}"
        lines = [
            f"{_engine.printable(run)} would go on {start}, but may have a later step:",
            *abridge([finding.text for finding in unread]),
            "To resume from it, make it readable under its step's number. Otherwise move it away,"
            f" or {_to_ignore(unread)}",
        ]
        raise MismatchError("\n  ".join(lines))
    if step is None:
        # The run has never committed a step, so an empty folder is that of a save that died.
        return []
    return [
        f"Step {emptied.name} has lost its files, so training resumes from step {step}:"
        f" {emptied.text}."
        for emptied in later
    ]


def _to_ignore(findings: Sequence[Finding]) -> str:
    names = [finding.name for finding in findings[:10]]
    return f"pass ignore={names!r} to the Checkpointer."
