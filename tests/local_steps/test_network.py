"""Which address and port a process serves on, between two hosts that each have a network stack."""

import os
import socket
from unittest import mock

import pytest

import shardkeep as sk
from shardkeep._training.local import network, roster
from tests.local_steps.runs import state_at, train
from tests.support import namespaces
from tests.support.jobs import Job, Launch


@pytest.fixture(scope="module")
def job():
    """As under Slurm on Debian, the coordinator is at 127.0.1.1 for its own host."""
    with namespaces.two_hosts() as (first, second):
        launches = [Launch(first, "127.0.1.1", "0.0.0.0"), Launch(second, "192.0.2.1", "0.0.0.0")]
        with Job(2, devices=1, launches=launches) as job:
            yield job


def train_with(rank, run, until, variables, coordinators):
    """In a job: trains, and returns the step that it resumed from, and its server's address."""
    addresses = []
    join = roster.join

    def watched_join(*arguments):
        joined = join(*arguments)
        addresses.append(joined.server.address)
        return joined

    def look_up(name, port, **options):
        if coordinators is None or name not in ("127.0.1.1", "192.0.2.1"):
            return real_look_up(name, port, **options)
        return [route for ip in coordinators for route in real_look_up(ip, port, **options)]

    real_look_up = socket.getaddrinfo
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(roster, "join", watched_join),
        mock.patch("socket.getaddrinfo", look_up),
    ):
        outcome = train(rank, run, until)
    assert not outcome.warnings
    return outcome.resumed_from, addresses[-1]


def servers(job, run, coordinators=None, **variables):
    """Where both hosts listen, once each has had to fetch its part from the other."""
    run = run.on(0, 1)
    job.run(train_with, run, 2, variables, coordinators)
    run.wipe(0)
    outcomes = job.run(train_with, run, 0, variables, coordinators)
    assert [resumed_from for resumed_from, _ in outcomes] == [2, 2]
    assert run.shares(0) == [0, 1]
    return [address for _, address in outcomes]


def ips(addresses):
    return [address.rpartition(":")[0] for address in addresses]


def test_the_coordinators_name_may_mean_loopback_on_its_own_host(job, run):
    assert ips(servers(job, run)) == ["192.0.2.1", "192.0.2.2"]


@pytest.mark.parametrize("interface", ["ib0", "bond0, ib*, eth0", "198.51.100.0/24"])
def test_the_interface_can_be_chosen(job, run, interface):
    found = servers(job, run, SHARDKEEP_INTERFACE=interface)
    assert ips(found) == ["198.51.100.1", "198.51.100.2"]


def test_a_link_local_address_is_the_last_choice_and_works(job, run):
    found = servers(job, run, ["fe80::1%eth0", "198.51.100.1"])
    assert ips(found) == ["198.51.100.1", "198.51.100.2"]
    assert ips(servers(job, run, ["fe80::1%eth0"])) == ["[fe80::1%10]", "[fe80::2%20]"]


def test_one_port_serves_job_after_job_and_resume_after_resume(job, run):
    def resume_twice(rank, run):
        with mock.patch.dict(os.environ, SHARDKEEP_PORTS="20000"), run.open(rank) as ckpt:
            return [ckpt.restore_or(state_at(0, rank))[1] for _ in range(2)]

    assert servers(job, run, SHARDKEEP_PORTS="20000") == ["192.0.2.1:20000", "192.0.2.2:20000"]
    assert job.run(resume_twice, run.on(0, 1)) == [[2, 2]] * 2


def test_a_port_that_is_taken_is_passed_over(job, run):
    def train_beside_a_server(rank, run, ports):
        with (
            socket.create_server((f"192.0.2.{rank + 1}", 20010)),
            mock.patch.object(network, "_SECONDS_FOR_PORT", 0),
        ):
            return train_with(rank, run, 2, {"SHARDKEEP_PORTS": ports}, None)[1]

    found = job.run(train_beside_a_server, run.on(0, 1), "20010-20012")
    assert found == ["192.0.2.1:20011", "192.0.2.2:20011"]
    for error in job.attempt(train_beside_a_server, run.on(0, 1), "20010"):
        assert "all ports from 20010 to 20010 are in use on 192.0.2." in str(error)


def test_a_missing_interface_is_an_error_that_lists_the_others(job, run):
    for error in job.attempt(train_with, run.on(0, 1), 2, {"SHARDKEEP_INTERFACE": "ib"}, None):
        assert "SHARDKEEP_INTERFACE is 'ib'" in str(error)
        assert "ib0 (198.51.100." in str(error)


@pytest.mark.parametrize("ports", ["0", "65536", "9-8", "1-2-3", "-5", "http", "1,2"])
def test_a_bad_range_of_ports_is_refused_at_once(run, monkeypatch, ports):
    monkeypatch.setenv("SHARDKEEP_PORTS", ports)
    with pytest.raises(sk.MismatchError, match="SHARDKEEP_PORTS must be a port"):
        run.open()


@pytest.mark.parametrize(
    ("addresses", "message"),
    [
        (["127.0.1.1:1", "192.0.2.2:1"], r"on 127\.0\.1\.1, where the process at 192\.0\.2\.2"),
        (["192.0.2.1:1", "[fe80::2%3]:1"], r"on fe80::2%3, where the process at 192\.0\.2\.1"),
        (["127.0.0.1:1", "[::1]:2"], "several machines"),
    ],
)
def test_addresses_that_another_machine_cannot_reach_are_refused(addresses, message):
    with pytest.raises(sk.MismatchError, match=f"{message}.*Set SHARDKEEP_INTERFACE"):
        network.check_reachable(addresses, ["one", "other"])
