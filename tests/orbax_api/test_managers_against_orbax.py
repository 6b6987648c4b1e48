"""Random runs give the same answers with Orbax's managers, with ours, and with both in turn."""

import itertools
import time

import orbax.checkpoint as real
import pytest
from jax._src import distributed

import shardkeep.orbax as ocp
from tests.orbax_api import runs
from tests.orbax_api.trees import seeds
from tests.support.jobs import Job

pytestmark = pytest.mark.slow


KINDS = {"v0": runs.V0, "v1": runs.V1}
_barriers = itertools.count()


def barrier():
    if (client := distributed.global_state.client) is not None:
        client.wait_at_barrier(f"run {next(_barriers)}", 120_000)


def traces(rank, seed, api, folder, calls):
    """What Orbax answers, and what the two answer when each continues the other's run."""
    plays = {"real": [real] * 3, "mixed": [ocp, real, ocp]}
    return [
        runs.play(seed, KINDS[api], folder / name, libraries, calls=calls, barrier=barrier)
        for name, libraries in plays.items()
    ]


def assert_agree(expected, found):
    for position, (theirs, ours) in enumerate(zip(expected, found, strict=True)):
        assert ours == theirs, expected[:position]


@pytest.mark.parametrize("api", KINDS)
@pytest.mark.parametrize("seed", seeds(2))
def test_in_one_process(tmp_path, api, seed):
    assert_agree(*traces(0, seed, api, tmp_path, calls=10))


@pytest.fixture(scope="module")
def pair():
    with Job(2) as job:
        yield job


@pytest.mark.processes
@pytest.mark.parametrize("api", KINDS)
@pytest.mark.parametrize("seed", seeds(1))
def test_in_two_processes(pair, tmp_path, api, seed):
    for expected, found in pair.run(traces, seed, api, tmp_path, 6):
        assert_agree(expected, found)


@pytest.mark.processes
def test_a_failure_in_one_process_deletes_nothing(pair, path):
    def train(rank, path):
        class Fragile:
            async def save(self, directory):
                async def finish():
                    if rank == 1:
                        raise OSError("the disk is full")

                return finish()

            async def load(self, directory): ...

        policy = ocp.checkpoint_managers.LatestN(1)
        with ocp.v1.training.Checkpointer(path, preservation_policy=policy) as run:
            run.save(1, runs.state(1))
            with pytest.raises(Exception, match="disk is full"):
                run.save_checkpointables(2, {"state": runs.state(2), "data": Fragile()})
            return run.latest.step, run.load()["n"]

    assert pair.run(train, path) == [(1, 1)] * 2


@pytest.mark.processes
def test_processes_agree_on_whether_a_cancelled_step_exists(pair, path):
    def train(rank, path):
        found = []
        with ocp.CheckpointManager(path) as run:
            for step in range(12):
                run.save(step, args=ocp.args.StandardSave(runs.state(step)))
                # This varies how far the save has come. Any outcome will do.
                time.sleep(0.004 * step)
                run.cancel()
                barrier()
                found.append((step in run.all_steps(), (path / str(step)).exists()))
        return found

    first, second = pair.run(train, path)
    assert first == second == [(exists, exists) for _, exists in first]
