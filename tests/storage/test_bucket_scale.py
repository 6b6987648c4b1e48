"""Many processes on one bucket: how many requests they send, and a service that refuses most."""

import threading
import time

import numpy as np
import pytest

import shardkeep as sk
from tests.support import proxy as faults
from tests.support.jobs import Job
from tests.support.large_job import save_replicated
from tests.support.oracle import assert_bits, noise

pytestmark = [pytest.mark.engine, pytest.mark.stress]


@pytest.fixture
def proxy(s3):
    with faults.Proxy(s3.endpoint) as proxy:
        yield proxy


def admitting(per_second):
    """A rule that throttles all but so many requests a second. `refused` lists the others."""
    lock = threading.Lock()

    def rule(proxy, request):
        with lock:
            is_admitted = time.monotonic() >= rule.next_time
            if is_admitted:
                rule.next_time = time.monotonic() + 1 / per_second
            else:
                rule.refused.append(request.path)
        return (faults.forward if is_admitted else faults.throttle)(proxy, request)

    rule.next_time, rule.refused = 0, []
    return rule


@pytest.mark.processes
def test_eight_processes_save_through_20_requests_a_second(s3, proxy):
    def save(rank, url, options):
        tree = sk.PerProcess(noise((9 << 18,), seed=rank))
        sk.save(url, tree, compression="none", storage_options=options)

    proxy.rule = admitting(20)
    with Job(8, devices=1) as job:
        job.run(save, s3 / "a", s3.behind(proxy).using(retry_timeout=10).options)
    assert proxy.rule.refused
    for rank, loaded in enumerate(s3.load("a")):
        assert_bits(loaded, noise((9 << 18,), seed=rank))


def test_a_commit_does_not_use_up_the_allowance_that_its_root_needs(s3, proxy):
    def rule(proxy, request):
        """Throttles a PUT of the root unless the request before it was throttled too."""
        is_root = request.method == "PUT" and request.path.endswith("root.shardkeep")
        rule.has_refused = is_root and not rule.has_refused
        return (faults.throttle if rule.has_refused else faults.forward)(proxy, request)

    proxy.rule, rule.has_refused = rule, False
    s3.behind(proxy).using(retry_timeout=1).save("a", 7)
    assert s3.load("a") == 7


def test_requests_back_off_together_and_wait_for_as_long_as_others_succeed(s3, proxy):
    for step in range(60):
        s3.save(f"run/{step}", step)
    # The listing asks for 32 steps at a time, and takes three times as long as one may be refused.
    proxy.rule = admitting(20)
    options = s3.behind(proxy).using(retry_timeout=1).options
    assert sk.Checkpointer(s3 / "run", storage_options=options).steps() == list(range(60))
    refused = len(proxy.rule.refused)
    assert refused < 3 * (len(proxy.log) - refused)


def test_replicated_data_of_4096_processes_takes_few_more_requests_than_its_bytes_need(s3, proxy):
    value = np.arange(32 << 20, dtype=np.uint32)
    save_replicated(s3.behind(proxy), "a", value, 4096, played=128)
    # Four writers send a pack each, in one part. The first 64 processes each check the storage.
    uploads = [request for request in proxy.log if request.path.endswith(".pack")]
    assert [request.body >> 20 for request in uploads] == [32] * 4
    assert len(proxy.log) <= 2 * 64 + 20
    proxy.log.clear()
    assert_bits(s3.behind(proxy).load("a"), value)
    assert len(proxy.log) <= 2.5 * value.nbytes / (8 << 20)
