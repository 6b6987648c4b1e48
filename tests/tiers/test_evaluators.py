"""Holds and added metrics in the care of the tier service."""

import shutil

import pytest

import shardkeep as sk
from tests.support.tier_service import out_of_reach, tree, until

pytestmark = pytest.mark.engine


def test_added_metrics_follow_their_step_between_the_tiers(service):
    client = service.start("--lease", "0")
    ckpt, expected = sk.Checkpointer("run", tiers=client), {}

    def add(name):
        expected[name] = len(expected)
        ckpt.add_metrics(1, {name: expected[name]})
        assert ckpt.metrics(1) == expected

    def durable_metrics():
        return sk.describe(service.durable / "run/1").metrics

    service.save(0, "other")
    client.wait("other", 0)
    with out_of_reach(service.durable):
        service.save(1)
        add("before the copy")
    service.settles({1: "durable"})
    copied = service.metric("copied_bytes_total")
    add("in both tiers")
    assert (durable_metrics(), service.metric("copied_bytes_total")) == (expected, copied)
    with out_of_reach(service.durable):
        add("during an outage")
    until(lambda: durable_metrics() == expected)
    service.settles({1: "durable"})

    shutil.rmtree(service.fast / "run/1")
    add("once it is evicted")
    assert (service.states(), durable_metrics()) == ({1: "evicted"}, expected)
    client.prefetch("run", 1)
    assert sk.describe(client.wait("run", 1).path).metrics == expected
    assert service.states() == {1: "durable"}
    ckpt.delete(1)
    until(lambda: not [*service.fast.glob("run/*"), *service.durable.glob("run/*")])


def test_a_hold_outlasts_a_restart_and_expires_if_it_is_not_renewed(service):
    service.start()
    service.save(1)
    # As from a follower on another host.
    holder = f"{1:016x}-1-{0:016x}"
    assert service.client._post("hold", "run", 1, holder=holder)["held"]
    client = service.start("--lease", "1")
    with sk.Checkpointer("run", tiers=client, keep=sk.Last(1)) as ckpt:
        ckpt.save(2, tree(2))
        client.delete("run", 1, after=2)
        assert ckpt.steps() == [1, 2]
        client._post("hold", "run", 1, holder=holder)
        until(lambda: not client.steps("run")[0].held)
        ckpt.save(3, tree(3))
        assert ckpt.steps() == [3]
