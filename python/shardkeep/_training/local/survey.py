"""Puts together what each host holds into the steps that the job has."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from shardkeep import _engine
from shardkeep._records import HeldStep


class SpreadStep(NamedTuple):
    """One save of a step that was committed, and the hosts that have its files now."""

    # Of its folder on each host.
    name: str
    # The hosts with an intact root.
    roots: list[int]
    # The hosts with each share. Without a root the shares are not known, and this is empty.
    holders: dict[int, list[int]]

    @property
    def number(self) -> int:
        return _engine.parse_local_name(self.name).step

    @property
    def is_whole(self) -> bool:
        return bool(self.roots) and all(self.holders.values())


class Survey(NamedTuple):
    """The local steps of one run. Each list has the newest first."""

    # Those that count, whole or not.
    steps: list[SpreadStep]
    # Those of which the run file cannot say whether they count. If the file is missing or damaged,
    # they were saved for the same path. Otherwise the run of which this is a copy has saved them.
    strays: list[SpreadStep]
    # Whether the run file says that there should be a step, and the last one that it has noted.
    expects_steps: bool = False
    noted: int | None = None
    has_run_file: bool = False
    # The names of those that the run has saved under an earlier id, and may remove.
    inherited: Sequence[str] = ()
    # What is wrong with the run file, and with a host's folder.
    damage: str = ""
    outage: str = ""
    # The numbers of the whole steps that have diverged from an earlier one.
    diverged: Sequence[int] = ()

    @classmethod
    def of(
        cls, held: Sequence[Sequence[HeldStep]], run: _engine.RunFile | None, directory_hash: int
    ) -> Self:
        """`held` is by host."""
        committed = _committed(held)
        at_path = [
            step
            for step in committed
            if _engine.parse_local_name(step.name).directory == directory_hash
        ]
        if run is None:
            return cls(steps=[], strays=at_path)
        steps = [step for step in committed if run.admits(step.name)]
        if run.path is None:
            # With a file of version 1, copies of a run share its id, and only their paths differ.
            steps = [step for step in steps if step in at_path] or steps
        names = {step.name for on_host in held for step in on_host}
        return cls(
            steps,
            strays=[step for step in committed if run.is_originals_later_step(step.name)],
            expects_steps=run.has_local_steps,
            noted=run.newest_local_step,
            has_run_file=True,
            inherited=[name for name in names if run.has_inherited(name, directory_hash)],
        )


def _committed(held: Sequence[Sequence[HeldStep]]) -> list[SpreadStep]:
    """Newest first. A root on any host says that all copies were whole."""
    by_name: dict[str, dict[int, HeldStep]] = {}
    for host, steps in enumerate(held):
        for step in steps:
            by_name.setdefault(step.name, {})[host] = step

    def recency(step: SpreadStep) -> tuple[int, float]:
        return step.number, max(part.created or 0 for part in by_name[step.name].values())

    committed = [
        _spread(name, by_host)
        for name, by_host in by_name.items()
        if any(part.has_root for part in by_host.values())
    ]
    return sorted(committed, key=recency, reverse=True)


def _spread(name: str, by_host: dict[int, HeldStep]) -> SpreadStep:
    roots = [host for host, held in by_host.items() if held.all_shares is not None]
    all_shares = by_host[roots[0]].all_shares if roots else None
    holders: dict[int, list[int]] = {share: [] for share in all_shares or ()}
    for host, held in by_host.items():
        for share in held.shares:
            if share in holders and share not in held.damaged_shares:
                holders[share].append(host)
    return SpreadStep(name, roots, holders)
