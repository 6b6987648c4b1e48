"""Where copies go."""

import collections
import itertools

import pytest

from shardkeep._training.local.placement import Site, copy_targets, replacements


def sites(slices, machines=None):
    """By default, each host is a machine."""
    return list(map(Site, slices, machines or map(str, range(len(slices)))))


@pytest.mark.parametrize("replicas", [0, 1, 2, 3])
def test_copies_go_to_other_hosts_and_to_other_slices_first(replicas):
    for count in range(1, 7):
        for slices in itertools.product([0, 5, 2], repeat=count):
            for host, targets in enumerate(copy_targets(sites(slices), replicas)):
                assert len({host, *targets}) == 1 + len(targets) == min(1 + replicas, count)
                outside = sum(slices[target] != slices[host] for target in targets)
                assert outside == min(replicas, count - slices.count(slices[host]))


@pytest.mark.parametrize("slice_count", [1, 2, 4, 4096])
@pytest.mark.parametrize("replicas", [1, 3])
def test_equal_slices_give_each_host_as_many_copies(slice_count, replicas):
    targets = copy_targets(sites([host % slice_count for host in range(4096)]), replicas)
    loads = collections.Counter(itertools.chain(*targets))
    assert (len(loads), set(loads.values())) == (4096, {replicas})


def test_lost_copies_go_to_the_empty_host_or_else_to_another_slice():
    holders = {0: [0], 1: [2], 2: [2, 3], 3: [3, 0]}
    assert replacements(holders, sites([0, 0, 0, 0]), 1) == {0: [1], 1: [1]}
    assert replacements(holders, sites([0, 0, 1, 1]), 1) == {0: [2], 1: [1]}
    assert replacements({0: [0]}, sites([0]), 1) == {}


@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_a_share_is_on_as_many_machines_as_it_can_be(replicas):
    for count in range(1, 7):
        for machines in itertools.product("abc", repeat=count):
            slices = [int(machine == "c") for machine in machines]
            for layout in ([0] * count, slices):
                for host, targets in enumerate(copy_targets(sites(layout, machines), replicas)):
                    assert len({host, *targets}) == 1 + len(targets) == min(1 + replicas, count)
                    reached = {machines[holder] for holder in [host, *targets]}
                    if len(set(layout)) == 1:
                        assert len(reached) == min(1 + replicas, len(set(machines)))
                    else:
                        assert len(reached) > 1


@pytest.mark.parametrize("slice_count", [1, 2])
@pytest.mark.parametrize("replicas", [1, 3])
def test_equal_machines_give_each_of_their_hosts_as_many_copies(slice_count, replicas):
    machines = [str(host // 8) for host in range(4096)]
    slices = [host * slice_count // 4096 for host in range(4096)]
    targets = copy_targets(sites(slices, machines), replicas)
    loads = collections.Counter(itertools.chain(*targets))
    assert (len(loads), set(loads.values())) == (4096, {replicas})
    for host, others in enumerate(targets):
        assert len({machines[holder] for holder in [host, *others]}) == 1 + replicas


def test_a_small_machines_hosts_share_the_copies_of_a_large_one():
    targets = copy_targets(sites([0] * 12, "a" * 8 + "b" * 4), 1)
    loads = collections.Counter(itertools.chain(*targets))
    assert [loads[host] for host in range(8, 12)] == [2] * 4


def test_a_lost_copy_goes_to_another_machine_before_an_empty_host():
    assert replacements({0: [0], 1: [2, 0]}, sites([0, 0, 0], "aab"), 1) == {0: [2]}
