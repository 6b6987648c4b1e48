"""Puts together what each host holds into the steps that the job has."""

import json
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
    """The local steps of one run."""

    # Those that count, whole or not, newest first.
    steps: list[SpreadStep]
    # Whether the run's file says that there should be one.
    expects_steps: bool
    # Whether hosts have steps of an earlier run at the same path.
    has_earlier_run: bool

    @classmethod
    def of(
        cls, held: Sequence[Sequence[HeldStep]], run: _engine.RunFile | None, below: int | None
    ) -> Self:
        """`held` is by host. Steps from `below` up are left out."""
        by_name: dict[str, dict[int, HeldStep]] = {}
        for host, steps in enumerate(held):
            for step in steps:
                by_name.setdefault(step.name, {})[host] = step
        # A root on any host says that all copies were whole.
        committed = [name for name, on in by_name.items() if any(s.has_root for s in on.values())]

        def recency(step: SpreadStep) -> tuple[int, float]:
            return step.number, max(held.created or 0 for held in by_name[step.name].values())

        found = [_spread(name, by_name[name]) for name in committed if run and run.admits(name)]
        found = [step for step in found if below is None or step.number < below]
        runs = {_engine.parse_local_name(name).run for name in committed}
        has_earlier_run = bool(runs - {run and run.id})
        found.sort(key=recency, reverse=True)
        return cls(found, bool(run and run.has_local_steps), has_earlier_run)

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, message: bytes) -> Self:
        steps, expects_steps, has_earlier_run = json.loads(message)
        decoded = [
            SpreadStep(name, roots, {int(share): hosts for share, hosts in holders.items()})
            for name, roots, holders in steps
        ]
        return cls(decoded, expects_steps, has_earlier_run)


def _spread(name: str, by_host: dict[int, HeldStep]) -> SpreadStep:
    roots = [host for host, held in by_host.items() if held.all_shares is not None]
    all_shares = by_host[roots[0]].all_shares if roots else None
    holders: dict[int, list[int]] = {share: [] for share in all_shares or ()}
    for host, held in by_host.items():
        for share in held.shares:
            if share in holders and share not in held.damaged_shares:
                holders[share].append(host)
    return SpreadStep(name, roots, holders)
