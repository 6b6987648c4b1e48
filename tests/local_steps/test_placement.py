"""Where copies go, and which addresses a job accepts."""

import collections
import itertools

import pytest

import shardkeep as sk
from shardkeep._training.local import roster
from shardkeep._training.local.placement import copy_targets, replacements


@pytest.mark.parametrize("replicas", [0, 1, 2, 3])
def test_copies_go_to_other_hosts_and_to_other_slices_first(replicas):
    for count in range(1, 7):
        for slices in itertools.product([0, 5, 2], repeat=count):
            for host, targets in enumerate(copy_targets(slices, replicas)):
                assert len({host, *targets}) == 1 + len(targets) == min(1 + replicas, count)
                outside = sum(slices[target] != slices[host] for target in targets)
                assert outside == min(replicas, count - slices.count(slices[host]))


@pytest.mark.parametrize("slice_count", [1, 2, 4, 4096])
@pytest.mark.parametrize("replicas", [1, 3])
def test_equal_slices_give_each_host_as_many_copies(slice_count, replicas):
    targets = copy_targets([host % slice_count for host in range(4096)], replicas)
    loads = collections.Counter(itertools.chain(*targets))
    assert (len(loads), set(loads.values())) == (4096, {replicas})


def test_lost_copies_go_to_the_empty_host_or_else_to_another_slice():
    holders = {0: [0], 1: [2], 2: [2, 3], 3: [3, 0]}
    assert replacements(holders, [0, 0, 0, 0], 1) == {0: [1], 1: [1]}
    assert replacements(holders, [0, 0, 1, 1], 1) == {0: [2], 1: [1]}
    assert replacements({0: [0]}, [0], 1) == {}


def test_loopback_beside_another_address_is_refused():
    roster._check_reachable(["127.0.0.1:1", "[::1]:2"])
    roster._check_reachable(["192.0.2.1:1", "192.0.2.2:1"])
    with pytest.raises(sk.MismatchError, match=r"from 127\.0\.1\.1, where the process at 192\.0"):
        roster._check_reachable(["127.0.1.1:1", "192.0.2.2:1"])
