"""The tier service, when it is killed or a tier or its database fails."""

import os
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest
from orbax.checkpoint import v1 as ocp

import shardkeep as sk
from tests.support import proxy, scripts
from tests.support.oracle import assert_same, flip, largest_pack, noise
from tests.support.paths import DATA
from tests.support.tier_service import out_of_reach, tree, until

pytestmark = [pytest.mark.engine, pytest.mark.stress]


def test_kill_9_at_many_moments_loses_nothing(service):
    def large(step):
        return noise((1024, 1024), seed=step)

    client, kept = service.start("--capacity", "10MB", "--lease", "0"), []
    for step in range(16):
        sk.save(client.resolve("run", step), large(step), compression="none")
        if step % 4 == 3:
            client.delete("run", kept.pop(1), after=step)
        if kept:
            client.prefetch("run", kept[0])
        client.finalize("run", step)
        kept.append(step)
        # From before the copy begins to after the evictions that follow it.
        time.sleep(0.001 * (1.5**step - 1) / 2)
        service.kill()
        roots = [*service.fast.glob("run/*/root.shardkeep"), *service.durable.glob("run/*/root*")]
        for root in roots:
            if root.parent.name.isdigit():
                assert_same(sk.load(root.parent), large(int(root.parent.name)))
        assert {str(step) for step in kept} <= {root.parent.name for root in roots}
        client = service.start()

    service.start("--capacity", "0", "--lease", "0")
    service.settles(dict.fromkeys(kept, "evicted"))
    assert os.listdir(service.fast / "run") == []
    assert set(os.listdir(service.durable / "run")) == set(map(str, kept))
    for step in kept:
        assert not list(service.durable.glob(f"run/{step}/.*"))
        assert_same(sk.load(service.client.resolve("run", step)), large(step))


def test_while_the_durable_tier_is_down_nothing_is_evicted(service):
    service.start("--lease", "0")
    service.save(0)
    service.client.wait("run", 0)
    with out_of_reach(service.durable):
        client = service.start("--capacity", "0", "--lease", "0")
        service.save(1)
        until(lambda: all(step.error for step in client.steps()))
        assert service.states() == {0: "durable", 1: "copying"}
        assert_same(sk.load(client.resolve("run", 0)), tree(0))
        health = client.health()
        assert (health["status"], health["durable"]) == ("degraded", "down")
        assert (health["pending_copies"], service.metric("durable_up")) == (1, 0)
        with pytest.raises(sk.StorageError, match=r"still copying.*mounted"):
            client.wait("run", 1, timeout=0.01)
    service.settles({0: "evicted", 1: "evicted"})
    until(lambda: client.health()["status"] == "ok")
    assert_same(sk.load(client.resolve("run", 1)), tree(1))
    assert "the durable tier is down" in service.log.read_text()


def test_a_durable_copy_that_has_gone_is_made_again_before_eviction(service):
    service.start("--lease", "0")
    service.save(0)
    largest_pack(Path(service.client.wait("run", 0).durable_path)).unlink()
    service.start("--capacity", "0")
    service.settles({0: "evicted"})
    assert_same(sk.load(service.durable / "run/0"), tree(0))


def test_damage_is_never_copied_in_either_direction(service):
    client = service.start("--capacity", "0", "--lease", "0")
    service.save(0)
    sk.save(path := Path(client.resolve("run", 1)), tree(1))
    flip(largest_pack(path), 100)
    client.finalize("run", 1)
    service.settles({0: "evicted", 1: "damaged"})
    assert os.listdir(service.durable / "run") == ["0"]
    flip(largest_pack(service.durable / "run/0"), 100)
    client.prefetch("run", 0)
    for step in (0, 1):
        with pytest.raises(sk.CorruptError, match="checksum"):
            client.wait("run", step)
    assert os.listdir(service.fast / "run") == ["1"]
    assert len(client.health()["problems"]) == 2


def test_without_its_database_it_finds_the_steps_again(service):
    service.start("--capacity", "300kB", "--lease", "0")
    for step in range(2):
        service.save(step)
    service.settles({0: "evicted", 1: "durable"})
    service.lose_database()
    # A step that was not copied yet, a part of a copy, and things that are not the service's.
    sk.save(service.fast / "run/2", tree(2))
    shutil.copytree(service.fast / "run/2", service.durable / "run/3")
    (service.durable / "run/3/root.shardkeep").unlink()
    strangers = [tier / name for tier in (service.fast, service.durable) for name in ("a", "b/1/x")]
    for file in [*strangers, service.durable / "run/3.incomplete"]:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()

    client = service.start("--lease", "0")
    assert [step.step for step in client.steps()] == [0, 1, 2]
    service.settles({0: "evicted", 1: "durable", 2: "durable"})
    for step in range(3):
        assert_same(sk.load(client.resolve("run", step)), tree(step))
    assert sorted(os.listdir(service.durable / "run")) == ["0", "1", "2"]
    assert all(file.exists() for file in strangers)


def test_steps_that_it_could_not_look_for_are_neither_denied_nor_overwritten(service):
    sk.save(service.durable / "run/0", tree(5))
    sk.save(service.durable / "run/1", tree(1))
    service.durable.rename(away := service.durable.with_name("away"))
    service.durable.touch()
    client = service.start()
    with pytest.raises(sk.StorageError, match="may not know all steps"):
        sk.Checkpointer("run", tiers=client).restore_or(tree(0))
    service.save(0)
    service.kill()
    service.durable.unlink()
    away.rename(service.durable)
    service.start()
    service.settles({0: "durable", 1: "evicted"})
    assert_same(sk.load(service.durable / "run/0"), tree(0))
    assert_same(sk.load(service.durable / "run/0.replaced"), tree(5))


def test_a_database_of_schema_version_1_opens(service):
    shutil.copy(DATA / "tier_state_v1.db", service.state)
    for step, tier in [(0, service.durable), (1, service.fast)]:
        sk.save(tier / f"run/{step}", tree(step))
    (service.durable / ".shardkeep-tier").touch()
    service.start()
    service.settles({0: "evicted", 1: "durable", 2: "reserved"})
    assert [step.delete_after for step in service.client.steps()] == [9, None, None]
    assert_same(sk.load(service.durable / "run/1"), tree(1))


def test_it_refuses_to_start_where_it_would_do_harm(service):
    def refused(why):
        command = service.command()
        done = subprocess.run(
            command, env=scripts.ENVIRONMENT, capture_output=True, text=True, timeout=100
        )
        assert done.returncode != 0
        assert why in done.stderr

    service.start()
    refused("in use by another service")
    service.kill()
    for pragma, why in [
        ("user_version = 99", "Upgrade"),
        ("application_id = 1", "another program"),
    ]:
        with closing(sqlite3.connect(service.state)) as database:
            database.execute(f"PRAGMA {pragma}")
        refused(why)
    service.state.write_text("notes " * 100)
    refused("is no database")
    assert service.state.read_text() == "notes " * 100
    (service.durable / "link").symlink_to(service.fast)
    service.durable = service.durable / "link/inside"
    refused("neither inside the other")


def test_a_bucket_as_the_durable_tier_through_an_outage_and_a_lost_database(service, s3):
    with proxy.Proxy(s3.endpoint) as gate:
        options = s3.behind(gate).using(retry_timeout=0.1).options
        flags = [f"--storage-option={name}={value}" for name, value in options.items()]
        service.durable = s3.url
        client = service.start("--capacity", "0", "--lease", "0", *flags)
        settings = {"keep": sk.Last(2), "storage_options": s3.options, "incremental": True}
        with sk.Checkpointer("run", tiers=client, **settings) as ckpt:
            for step in range(3):
                ckpt.save(step, tree(step))
        service.settles({1: "evicted", 2: "evicted"})

        gate.rule = proxy.fail
        # Nested, and with a file of several parts.
        nested = {"a": {"b": noise((5000, 1024))}}
        ocp.save(client.resolve("other", 0), nested)
        client.finalize("other", 0)
        until(lambda: client.health()["durable"] == "down")
        assert service.states("other") == {0: "copying"}
        gate.rule = proxy.forward
        service.settles({0: "evicted"}, "other")
        written = [request.target for request in gate.log if request.method == "PUT"]
        assert written[-1].endswith("/other/0/commit_success.txt")

        service.lose_database()
        client = service.start("--lease", "0", *flags)
        client.prefetch("other", 0)
        assert_same(sk.load(client.wait("other", 0).path), nested)
        client.delete("other", 0)
        s3.request("DELETE", f"run/2/{next(n for n in s3.names('run/2') if n.endswith('.pack'))}")
        ckpt = sk.Checkpointer("run", tiers=client, **settings)
        with ckpt, pytest.warns(RuntimeWarning, match="Step 2 is damaged"):
            assert_same(ckpt.restore_or(tree(9)), (tree(1), 1))
        until(lambda: len(client.steps()) == 1)
        folders = {name.rpartition("/")[0] for name in s3.names()}
        assert folders == {"", "run/1", "run/2.damaged"}
