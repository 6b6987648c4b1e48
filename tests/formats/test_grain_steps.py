"""A run that Orbax saved with one of Grain's iterators resumes with that iterator as a leaf."""

import grain
import numpy as np
import orbax.checkpoint as real
import pytest

import shardkeep as sk
import shardkeep.orbax as ours
from tests.support.jobs import Job

pytestmark = pytest.mark.engine


def dataset():
    return iter(grain.MapDataset.range(100).to_iter_dataset(grain.ReadOptions(0, 0)))


def loader():
    sampler = grain.samplers.IndexSampler(100, grain.sharding.NoSharding())
    source = grain.sources.RangeDataSource(0, 100, 1)
    return iter(grain.DataLoader(data_source=source, sampler=sampler))


def save_step(ocp, run, batches):
    for _ in range(7):
        next(batches)
    items = {
        "state": ocp.args.StandardSave({"w": np.arange(3)}),
        "data": grain.checkpoint.CheckpointSave(batches),
    }
    with ocp.CheckpointManager(run) as manager:
        manager.save(7, args=ocp.args.Composite(**items))


@pytest.mark.parametrize("ocp", [real, ours], ids=["orbax", "shardkeep"])
@pytest.mark.parametrize("fresh", [dataset, loader])
def test_the_iterator_goes_on_from_orbaxs_step_and_then_from_ours(path, ocp, fresh):
    save_step(ocp, path, fresh())
    for expected in (7, 8):
        batches = fresh()
        with sk.Checkpointer(path) as ckpt:
            state, last = ckpt.restore_or({"state": {"w": np.zeros(3, int)}, "data": batches})
            assert (last, next(batches)) == (expected, expected)
            assert state["state"]["w"].tolist() == [0, 1, 2]
            ckpt.save(last + 1, state)


def test_each_process_has_its_own_state_and_one_that_is_lost_is_an_error(path):
    save_step(real, path, dataset())
    first = (path / "7/data/process_0-of-1.json").rename(path / "7/data/process_0-of-2.json")
    with pytest.raises(sk.CorruptError, match="process_1-of-2"):
        sk.load(path / "7")
    assert sk.load(path / "7", at="state")["w"].tolist() == [0, 1, 2]
    first.with_name("process_1-of-2.json").write_text(first.read_text().replace("7", "9"))
    names = [leaf.name for leaf in sk.describe(path / "7").leaves]
    assert {"data/0/next_index", "data/1/next_index"} <= set(names)


@pytest.mark.processes
def test_each_process_resumes_its_own_iterator(path):
    def save_and_resume(rank, path):
        batches = dataset()
        for _ in range(rank):
            next(batches)
        save_step(ours, path, batches)
        batches = dataset()
        with sk.Checkpointer(path) as ckpt:
            ckpt.restore_or({"state": {"w": np.zeros(3, int)}, "data": sk.PerProcess(batches)})
        return next(batches)

    with Job(2) as job:
        assert job.run(save_and_resume, path) == [7, 8]
