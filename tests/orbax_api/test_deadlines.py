"""Waits for code that is not our own."""

import concurrent.futures

import pytest

import shardkeep.orbax as ours

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("stage", ["future", "finalize"])
def test_a_save_does_not_wait_for_ever_for_a_handler(path, stage):
    class Stuck(ours.AsyncCheckpointHandler):
        async def async_save(self, directory, args):
            return [never if stage == "future" else ours.future.NoopFuture()]

        def finalize(self, directory):
            never.result()

        def save(self, directory, args): ...

        def restore(self, directory, args): ...

    @ours.args.register_with_handler(Stuck, for_save=True, for_restore=True)
    class Arguments(ours.args.CheckpointArgs):
        pass

    never = concurrent.futures.Future()
    checkpointer = ours.AsyncCheckpointer(Stuck(), timeout_secs=1)
    checkpointer.save(path, args=Arguments())
    with pytest.raises(TimeoutError, match="raise `timeout_secs`"):
        checkpointer.wait_until_finished()
    never.set_result(None)
    assert not path.exists()
