"""Calls that only some of a job's processes make."""

import os
import time

import numpy as np
import pytest

import shardkeep as sk
from shardkeep import multihost
from tests.support.jobs import coordinator_keys, spread
from tests.support.oracle import assert_bits, noise

pytestmark = pytest.mark.posed


VALUE = noise((64, 1024))


def assert_shards(array, value):
    for shard in array.addressable_shards:
        assert_bits(np.asarray(shard.data), value[shard.index])


def test_one_process_saves_and_loads_alone(job, tmp_path):
    def work(rank, folder):
        if rank in (0, 2):
            tree = {"w": spread(VALUE, ["x"], processes=[rank]), "own": sk.PerProcess(rank)}
            sk.save(folder / str(rank), tree, processes=[rank])
            assert sk.load(folder / str(rank), tree, processes=[rank])["own"].value == rank
        assert coordinator_keys() == []

    job.run(work, tmp_path)
    assert sk.load(tmp_path / "2")["own"] == [2]
    assert_bits(sk.load(tmp_path / "2")["w"], VALUE)


def test_disjoint_groups_save_at_once_and_load_each_others_checkpoints(job, tmp_path):
    def work(rank, folder):
        team, ours, theirs = ([3, 1], "odd", "even") if rank % 2 else ([0, 2], "even", "odd")
        tree = {
            "cut": spread(VALUE + rank % 2, ["x"], processes=team),
            "whole": spread(VALUE, processes=team),
            "own": sk.PerProcess(rank),
        }
        for _ in range(1 + rank % 2):
            sk.save_async(folder / ours, tree, processes=team, overwrite=True).result()
        assert coordinator_keys() == []
        for broadcast in (False, True):
            got = sk.load(folder / theirs, tree, processes=team, broadcast=broadcast)
            assert_shards(got["cut"], VALUE + (1 - rank % 2))
            assert_shards(got["whole"], VALUE)
        return got["own"].value

    assert job.run(work, tmp_path) == [1, 0, 3, 2]


def test_an_array_with_shards_outside_the_group_is_refused_by_name(job, path):
    def work(rank, path):
        tree = {"fine": np.ones(2), "wide": spread(VALUE, ["x"])}
        sk.save(path, tree)
        if rank in (1, 2):
            with pytest.raises(sk.MismatchError, match=r"wide: .* in process 0, process 3$"):
                sk.save(path, tree, processes=[1, 2], overwrite=True)
        if rank == 3:
            with pytest.raises(sk.MismatchError, match="wide: it has shards in process 0"):
                sk.load(path, tree, processes=[3])

    job.run(work, path)


def test_messages_name_processes_by_their_index_in_the_job(job, path):
    def work(rank, path):
        if rank in (1, 3):
            with pytest.raises(sk.MismatchError, match=r"process 1 has Int\(1\), and process 3"):
                sk.save(path, {"step": rank}, processes=[1, 3])
            with pytest.raises(sk.MismatchError, match="counted from 0 within `processes`"):
                sk.save(path, np.full(2, rank), processes=[1, 3])
        else:
            with pytest.raises(sk.MismatchError, match=f"process {rank} made a call that is only"):
                sk.save(path, 1, processes=[1, 3])

    job.run(work, path)


def test_two_groups_each_keep_a_run(job, tmp_path):
    def train(rank, folder):
        team = [0, 1] if rank < 2 else [2, 3]
        run, saved = folder / str(team[0]), []
        with sk.Checkpointer(run, every_seconds=0.1, keep=sk.Last(1), processes=team) as ckpt:
            step = 0
            while len(saved) < 2:
                time.sleep(0.002 * (1 + rank))
                if ckpt.maybe_save(step, {"w": spread(VALUE, ["x"], processes=team)}):
                    saved.append(step)
                step += 1
        with sk.Checkpointer(run, processes=team) as ckpt:
            got, last = ckpt.restore_or({"w": spread(0 * VALUE, [None, "x"], processes=team)})
        assert_shards(got["w"], VALUE)
        assert coordinator_keys() == []
        assert (last, sorted(os.listdir(run))) == (saved[-1], [str(last), "run.shardkeep"])
        return saved

    first, second, third, fourth = job.run(train, tmp_path)
    assert (first, third) == (second, fourth)


@pytest.mark.parametrize(
    ("processes", "message"),
    [([], "is empty"), (0, "must be a list"), ([0.5], "whole number"), ([0, 1], "no process 1")],
)
def test_processes_that_name_no_group_are_refused(path, processes, message):
    for call in (sk.save, sk.save_async, sk.load):
        with pytest.raises(sk.MismatchError, match=message):
            call(path, 1, processes=processes)


def test_a_pod_without_a_coordinator_is_told_to_start_one(job, path):
    def work(rank, path):
        from jax._src.distributed import global_state

        sk.save(path / "1", {"w": spread(VALUE, ["x"])})
        like = {"w": spread(VALUE, ["x"])}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(global_state, "client", None)
            for call in (
                lambda: sk.save(path / "2", 1),
                lambda: sk.load(path / "1", like),
                lambda: sk.Checkpointer(path).restore_or(like),
                lambda: sk.Checkpointer(path).should_save(2),
                lambda: multihost.sync_global_processes("here"),
                lambda: multihost.broadcast_one_to_all(rank),
            ):
                with pytest.raises(sk.MismatchError, match=r"jax\.distributed\.initialize\(\)"):
                    call()
            assert multihost.is_primary_host(0) == (rank == 0)
            assert_bits(sk.load(path / "1")["w"], VALUE)
            assert_bits(sk.Checkpointer(path).load()["w"], VALUE)
            sk.save(path / f"own {rank}", rank, processes=[rank])

    job.run(work, path)
