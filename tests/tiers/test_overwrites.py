"""The tier service, when files change behind its records."""

import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

import shardkeep as sk
from tests.support.oracle import assert_same, flip, largest_pack
from tests.support.tier_service import out_of_reach, tree, until

pytestmark = pytest.mark.engine


def test_a_save_that_lands_after_an_eviction_is_copied(service):
    service.start("--lease", "0")
    service.save(0)
    path = service.client.resolve("run", 0)
    client = service.start("--capacity", "0", "--lease", "0")
    service.settles({0: "evicted"})
    sk.save(path, tree(1), overwrite=True)
    client.finalize("run", 0)
    assert_same(sk.load(client.wait("run", 0).durable_path), tree(1))


@pytest.mark.parametrize("finalizes", [True, False])
def test_a_prefetched_copy_never_replaces_a_later_save(service, finalizes):
    service.start("--capacity", "0", "--lease", "0")
    service.save(0)
    service.settles({0: "evicted"})
    client = service.start("--lease", "0")
    path = client.resolve("run", 0)
    client.prefetch("run", 0)
    client.wait("run", 0)
    sk.save(path, tree(1), overwrite=True)
    if finalizes:
        client.finalize("run", 0)
        assert_same(sk.load(client.resolve("run", 0)), tree(1))
    client = service.start("--capacity", "0", "--lease", "0")
    service.settles({0: "evicted"})
    assert_same(sk.load(client.resolve("run", 0)), tree(1))


@pytest.mark.parametrize("prefix", ["", ".shardkeep_"])
def test_a_step_is_not_evicted_while_it_is_saved_anew(service, prefix):
    service.start("--lease", "0")
    for step in range(2):
        service.save(step)
    service.settles({0: "durable", 1: "durable"})
    (draft := service.fast / f"run/{prefix}0.orbax-checkpoint-tmp/d").mkdir(parents=True)
    (draft / "0").touch()
    os.utime(draft / "0", (time.time() + 1,) * 2)
    client = service.start("--capacity", "0")
    until(lambda: client.steps()[0].leased or client.steps()[0].state == "evicted")
    service.settles({0: "durable", 1: "evicted"})
    assert draft.exists()


def test_a_step_that_a_purge_has_thinned_resolves_to_the_durable_tier(service):
    client = service.start()
    service.save(0)
    largest_pack(Path(client.wait("run", 0).path)).unlink()
    assert_same(sk.load(client.resolve("run", 0)), tree(0))
    client.prefetch("run", 0)
    assert client.wait("run", 0).path == f"{service.fast}/run/0"
    assert_same(sk.load(service.fast / "run/0"), tree(0))


def test_expiry_leaves_a_whole_checkpoint_that_cannot_be_copied(service):
    sk.save(path := Path(service.start().resolve("run", 0)), tree(0))
    (path / "link").symlink_to(service.log)
    service.kill()
    with closing(sqlite3.connect(service.state)) as database, database:
        database.execute("UPDATE steps SET leased_until = 0")
    service.start()
    service.settles({})
    assert_same(sk.load(path), tree(0))


def test_a_step_that_comes_back_to_the_fast_tier_is_copied(service):
    client = service.start()
    service.save(0)
    client.wait("run", 0)
    with out_of_reach(service.durable):
        service.save(1)
        client = service.start()
        (service.fast / "run").rename(service.fast / ".away")
        client.resolve("run", 1)
        assert service.states()[1] == "damaged"
        (service.fast / ".away").rename(service.fast / "run")
    service.settles({0: "durable", 1: "durable"})


def test_without_its_database_it_prefers_a_sound_durable_copy(service):
    service.start("--lease", "0")
    service.save(0)
    flip(largest_pack(Path(service.client.wait("run", 0).path)), 100)
    service.lose_database()
    client = service.start()
    service.settles({0: "evicted"})
    assert_same(sk.load(client.resolve("run", 0)), tree(0))


def test_without_its_database_it_does_not_take_a_mount_point_for_the_tier(service):
    service.start("--capacity", "0", "--lease", "0")
    service.save(0)
    service.settles({0: "evicted"})
    service.lose_database()
    with out_of_reach(service.durable):
        with pytest.raises(sk.StorageError, match="mounted"):
            sk.Checkpointer("run", tiers=service.start()).restore_or(tree(9))
        service.save(1)
    service.settles({0: "evicted", 1: "evicted"})
