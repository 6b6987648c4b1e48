"""Finds where processes disagree."""

from collections.abc import Sequence

from shardkeep._errors import abridge


def first_differing(values: Sequence[object]) -> int | None:
    """The position of the first value that differs from `values[0]`, if any does."""
    return next((i for i, value in enumerate(values) if value != values[0]), None)


def differences(accounts: dict[int, dict[str, str]]) -> list[str]:
    """A line for each node that two processes describe differently.

    `accounts` has each process's descriptions by its rank. Their keys are the nodes' names, and
    anything after a tab in a key only tells equal names apart.
    """
    (first, ours), (other, theirs) = accounts.items()

    def brief(account: str | None) -> str:
        return "nothing" if account is None else account[:120]

    return abridge(
        [
            f"{key.partition(chr(9))[0]}: process {first} has {brief(ours.get(key))},"
            f" and process {other} has {brief(theirs.get(key))}"
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        ]
    )
