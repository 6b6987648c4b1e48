"""What to tell a user whose run cannot safely resume or save."""

from collections.abc import Sequence
from typing import NamedTuple

from shardkeep import _engine
from shardkeep._errors import abridge


class Finding(NamedTuple):
    """An entry of a run's folder that is no step to resume from, but may hold the run's weights."""

    name: str
    # A clause that says where it is, and what.
    text: str
    # Whether it has no files left.
    is_emptied: bool = False


def to_start_over(run: str) -> str:
    return f"To start over, remove the folder {_engine.printable(run)}."


def to_go_back(step: int) -> str:
    return f"To go on from step {step} instead, call `rollback({step})` first."


def for_step_below(step: int, later: str) -> str:
    return (
        f"step {step} is below {later}, from which a restart would resume. Resume with"
        " `restore_or`, or call `rollback` to go on from an earlier step. To save this one all the"
        " same, pass overwrite=True to the Checkpointer."
    )


def for_unknown_local_steps(run: str) -> str:
    return (
        "Without that file it is not known which local steps count. Call `rollback` with the step"
        f" to go on from, which writes it anew. {to_start_over(run)}"
    )


def for_other_weights(run: str, findings: Sequence[Finding]) -> str:
    lines = [
        f"{_engine.printable(run)} has no step to resume from, but may hold an earlier run:",
        *abridge([finding.text for finding in findings]),
        f"If none of this is the run's own, {_to_ignore(findings)} To resume from a checkpoint,"
        " give it its step's number as its name. To start over, use another folder.",
    ]
    return "\n  ".join(lines)


def for_later_entries(run: str, step: int | None, findings: Sequence[Finding]) -> str:
    start = "from scratch" if step is None else f"from step {step}"
    lines = [
        f"{_engine.printable(run)} would go on {start}, but may have a later step:",
        *abridge([finding.text for finding in findings]),
        "To resume from it, make it readable under its step's number. Otherwise move it away, or"
        f" {_to_ignore(findings)}",
    ]
    return "\n  ".join(lines)


def _to_ignore(findings: Sequence[Finding]) -> str:
    names = [finding.name for finding in findings[:10]]
    return f"pass ignore={names!r} to the Checkpointer."
