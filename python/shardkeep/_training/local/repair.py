"""After a resume, makes again the copies that were lost, or that the load found damaged."""

import functools

from shardkeep import _threads
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._save.job import Job
from shardkeep._training.local import placement
from shardkeep._training.local.hosts import Hosts
from shardkeep._training.local.survey import SpreadStep


class RepairJob(Job[None]):
    """Repairs the newest step, and then the finite one if the hosts keep that too.

    `damaged` has each share of the newest that this process could not read, with the host that it
    asked. The job replaces each file at once, and removes none. So a failure leaves no step worse.
    """

    is_save = False

    def __init__(
        self, hosts: Hosts, damaged: list[tuple[int, int]], group: ProcessGroup, timeout: float
    ) -> None:
        assert hosts.newest is not None
        self._hosts = hosts
        step = hosts.newest
        self._damaged = damaged
        self.title = f"The repair of local step {step.number}"
        operation = Operation("repair of local copies", group, subject=step.name, timeout=timeout)
        super().__init__(operation, _threads.Future())

    def work(self) -> None:
        hosts = self._hosts
        assert hosts.newest is not None
        hosts.newest = self._repair(hosts.newest, self._damaged)
        if hosts.finite is not None:
            hosts.finite = self._repair(hosts.finite, [])

    def _repair(self, step: SpreadStep, damaged: list[tuple[int, int]]) -> SpreadStep:
        """Returns the step as it is then."""
        roster = self._hosts.roster
        copies = self.operation.gather("plan", damaged, functools.partial(self._plan, step))
        own = {share for share, host in copies if host == roster.host}
        if roster.is_leader and (own or roster.host not in step.roots):
            local = self._hosts.on_this_host(step.name)
            monitor = self.operation.monitor
            self.operation.phase = "copy"
            local.begin()
            local.copy_root(roster.routes(step.roots), monitor)
            local.copy_shares({share: roster.routes(step.holders[share]) for share in own}, monitor)
            local.publish()
        self.operation.barrier("end")
        holders = {share: list(hosts) for share, hosts in step.holders.items()}
        for share, host in copies:
            if host not in holders[share]:
                holders[share].append(host)
        return SpreadStep(step.name, list(range(len(roster.hosts))), holders)

    def _plan(
        self, step: SpreadStep, reports: list[list[tuple[int, int]]]
    ) -> list[tuple[int, int]]:
        """Each share to copy, with the host that is to fetch it."""
        hosts = self._hosts
        damaged = {copy for report in reports for copy in report}
        added = placement.replacements(step.holders, hosts.roster.sites, hosts.replicas)
        missing = {(share, host) for share, new in added.items() for host in new}
        return sorted(damaged | missing)
