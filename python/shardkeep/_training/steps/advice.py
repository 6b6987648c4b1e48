"""What to tell a user whose run cannot safely resume or save."""

from shardkeep import _engine


def to_start_over(run: str) -> str:
    return f"To start over, remove the folder {_engine.printable(run)}."


def to_go_on_from(run: str, step: int | None) -> str:
    """How to give up the later steps, or for None all steps."""
    if step is None:
        return to_start_over(run)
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
