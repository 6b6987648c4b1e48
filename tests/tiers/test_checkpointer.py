"""A `Checkpointer` that saves and resumes through the tier service."""

import os
import pickle
import shutil

import pytest

import shardkeep as sk
from shardkeep.tiers import Client
from tests.support import old_orbax
from tests.support.jobs import Job, coordinator_keys, spread
from tests.support.oracle import assert_bits, assert_same, flip, largest_pack, noise
from tests.support.tier_service import out_of_reach, tree

pytestmark = pytest.mark.engine


def test_retention_applies_to_both_tiers_and_evicted_steps_load(service):
    client = service.start("--capacity", "0")
    keep = [sk.Last(2), sk.Best(1, "loss")]
    with sk.Checkpointer(12, tiers=service.url, keep=keep, incremental=True) as ckpt:
        assert ckpt.restore_or("fresh") == ("fresh", None)
        for step, loss in enumerate([5, 1, 4, 3, 2]):
            report = ckpt.save(step, tree(0) | {"step": step}, {"loss": loss}).result()
        assert ckpt.steps() == [1, 3, 4]
    assert report.written_bytes < report.nbytes / 10
    service.settles({1: "evicted", 3: "evicted", 4: "durable"}, 12)
    assert sorted(os.listdir(service.durable / "12")) == ["1", "3", "4"]

    with sk.Checkpointer(12, tiers=client) as ckpt:
        assert_same(ckpt.restore_or(tree(9)), (tree(0) | {"step": 4}, 4))
        assert (ckpt.load(1)["step"], ckpt.metrics(1)) == (1, {"loss": 1})
        with pytest.raises(sk.NotFoundError):
            ckpt.load(2)
        with pytest.raises(sk.AlreadyExistsError):
            ckpt.save(1, tree(1)).exception()
            ckpt.wait()
    assert list(service.states(12)) == [1, 3, 4]
    # The durable tier is an ordinary run.
    assert sk.Checkpointer(service.durable / "12").restore_or(tree(9))[1] == 4


def test_retention_spares_the_last_durable_step_for_when_the_fast_tier_is_lost(service):
    client = service.start()
    with sk.Checkpointer("run", tiers=client, keep=sk.Last(1)) as ckpt:
        ckpt.save(0, tree(0)).result()
        client.wait("run", 0)
        with out_of_reach(service.durable):
            for step in (1, 2):
                ckpt.save(step, tree(step))
            assert ckpt.steps() == [2]
            service.kill()
    shutil.rmtree(service.fast)

    with sk.Checkpointer("run", tiers=service.start(), keep=sk.Last(1)) as ckpt:
        with pytest.warns(RuntimeWarning, match="Step 2 is damaged"):
            assert_same(ckpt.restore_or(tree(9)), (tree(0), 0))
        ckpt.save(2, tree(2))
    service.settles({2: "durable"})


def test_resuming_tries_the_durable_copy_and_then_the_step_before(service):
    client = service.start()
    service.save(0)
    # Its job was killed before it could finalize.
    sk.save(client.resolve("run", 1), tree(1))
    client.resolve("run", 2)
    with sk.Checkpointer("run", tiers=client) as ckpt:
        assert ckpt.restore_or(tree(9))[1] == 1
        client.wait("run", 1)
        flip(largest_pack(service.fast / "run/1"), 100)
        with pytest.warns(RuntimeWarning, match="read from the durable tier"):
            assert_same(ckpt.restore_or(tree(9)), (tree(1), 1))
        flip(largest_pack(service.durable / "run/1"), 100)
        with pytest.warns(RuntimeWarning, match="Step 1 is damaged"):
            assert_same(ckpt.restore_or(tree(9)), (tree(0), 0))
        service.settles({0: "durable", 2: "reserved"})
        ckpt.save(1, tree(1))
    assert_same(sk.load(client.wait("run", 1).durable_path), tree(1))
    assert all((tier / "run/1.damaged").is_dir() for tier in (service.fast, service.durable))


def test_many_processes_save_resume_and_fail_together(service):
    def train(rank, url):
        with sk.Checkpointer("run", tiers=url, keep=sk.Last(2), incremental=True) as ckpt:
            assert ckpt.restore_or(0) == (0, None)
            for step in range(4):
                ckpt.save(step, spread(noise((64, 1024), seed=step), ["x"]))
            return ckpt.steps()

    def resume(rank, url):
        with sk.Checkpointer("run", tiers=url) as ckpt:
            got, step = ckpt.restore_or(spread(noise((64, 1024)), [None, "x"]))
        assert_bits(got, noise((64, 1024), seed=step))
        assert coordinator_keys() == []
        return step

    def with_one_refused(rank, url, method):
        client = Client(url, token="wrong" if rank else "secret")
        with sk.Checkpointer("run", tiers=client) as ckpt:
            ckpt.save(4, 0) if method == "save" else ckpt.restore_or(noise((64, 1024)))

    with Job(2) as job:
        service.start("--capacity", "0", "--lease", "0")
        assert job.run(train, service.url) == [[2, 3]] * 2
        service.settles({2: "evicted", 3: "evicted"})
        assert job.run(resume, service.url) == [3, 3]
        service.start("--token", "secret")
        for method in ("save", "restore"):
            errors = job.attempt(with_one_refused, service.url, method)
            assert list(map(type, errors)) == [sk.PeerError, sk.StorageError]
            assert all("token" in str(error) for error in errors)


def test_resuming_looks_at_what_the_durable_tier_holds_now(service):
    client = service.start()
    ckpt = sk.Checkpointer("run", tiers=client)
    for step in (3, 4):
        sk.save(service.durable / f"run/{step}", tree(step))
        assert_same(ckpt.restore_or(tree(9)), (tree(step), step))

    shutil.copytree(old_orbax.GOLDEN / "0.11.5/run/7", service.durable / "named/checkpoint_7")
    for name in ("pickled/1000/params.pkl", "logged/config.pkl"):
        (service.durable / name).parent.mkdir(parents=True)
        (service.durable / name).write_bytes(pickle.dumps(tree(0)))
    for run, message in [("named", "checkpoint_7 is a checkpoint"), ("pickled", "is a pickle")]:
        with pytest.raises(sk.MismatchError, match=message):
            sk.Checkpointer(run, tiers=client).restore_or(0)
    assert sk.Checkpointer("logged", tiers=client, ignore=["*.pkl"]).restore_or(0) == (0, None)


def test_while_the_durable_tier_is_down_a_run_neither_starts_over_nor_goes_back(service, caplog):
    client = service.start("--lease", "0")
    for run, step in [("known", 1), ("evicted", 1), ("evicted", 2)]:
        service.save(step, run)
        client.wait(run, step)
    shutil.rmtree(service.fast / "evicted/2")
    sk.save(service.durable / "unseen/500", tree(500))

    def resume(run):
        return sk.Checkpointer(run, tiers=client).restore_or(tree(9))[1]

    with out_of_reach(service.durable):
        with pytest.raises(sk.StorageError, match=r"does not start from scratch.*mounted"):
            resume("unseen")
        with pytest.raises(sk.StorageError, match=r"step 2 .* out of reach"):
            resume("evicted")
        assert resume("known") == 1
        assert "could not be searched" in caplog.text
    assert [resume(run) for run in ("unseen", "evicted", "new")] == [500, 2, None]


def test_retention_and_overwrites_spare_the_users_files_in_both_tiers(service):
    client = service.start()
    notes = [service.durable / "run/1/eval/samples.txt", service.fast / "run/1/notes.txt"]
    service.save(1)
    client.wait("run", 1)
    for file in notes:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    sk.save(client.resolve("run", 1), tree(5), overwrite=True)
    client.finalize("run", 1)
    assert_same(sk.load(client.wait("run", 1).durable_path), tree(5))
    with sk.Checkpointer("run", tiers=client, keep=sk.Last(1)) as ckpt:
        ckpt.save(2, tree(2))
    service.settles({2: "durable"})
    assert [file.read_text() for file in notes] == ["mine", "mine"]
    assert os.listdir(service.fast / "run/1") == ["notes.txt"]
    assert sorted(os.listdir(service.durable / "run/1")) == ["eval", "notes.txt"]


def test_another_librarys_damaged_step_is_not_renamed(service):
    client, want = service.start(), old_orbax.state()
    for step in (5, 7):
        shutil.copytree(old_orbax.GOLDEN / "0.11.5/run/7", service.durable / f"run/{step}")
    (service.durable / "run/7/default/manifest.ocdbt").write_bytes(b"damaged")
    with sk.Checkpointer("run", tiers=client) as ckpt:
        with pytest.warns(RuntimeWarning, match="stays where it is"):
            assert_same(ckpt.restore_or(want), (want, 5))
        ckpt.save(7, tree(7))
        assert_same(ckpt.restore_or(tree(9)), (tree(7), 7))
    assert sorted(os.listdir(service.durable / "run")) == ["5", "7"]
