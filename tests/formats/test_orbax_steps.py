"""Which of Orbax's steps have finished."""

import json
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

import shardkeep as sk
from tests.support.oracle import assert_same

pytestmark = pytest.mark.engine


MARKER, METADATA = "commit_success.txt", "_CHECKPOINT_METADATA"


def tree(step):
    return {"w": np.full(4, step)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    with ocp.CheckpointManager(folder / "v0") as manager:
        for step in 1, 2:
            manager.save(step, args=ocp.args.StandardSave(tree(step)))
    for step in 1, 2:
        v1.save(folder / "v1" / str(step), tree(step))
    return folder


def without_marker(source, run):
    """A copy of a run whose step 2 has no commit marker."""
    shutil.copytree(source, run)
    for marker in (run / "2").rglob(MARKER):
        marker.unlink()
    return run


def drop_commit_time(step):
    fields = json.loads((step / METADATA).read_text())
    del fields["commit_timestamp_nsecs"]
    (step / METADATA).write_text(json.dumps(fields))


def test_on_a_file_system_a_step_needs_no_marker_and_no_commit_time(saved, path):
    run = without_marker(saved / "v0", path)
    drop_commit_time(run / "2")
    with ocp.CheckpointManager(run) as manager:
        assert manager.latest_step() == 2
    with sk.Checkpointer(run) as ckpt:
        assert_same(ckpt.restore_or(tree(0)), (tree(2), 2))
    assert_same(sk.load(run / "2/default"), tree(2))


def test_a_step_that_is_being_written_in_place_has_not_finished(saved, path):
    run = without_marker(saved / "v0", path)
    drop_commit_time(run / "2")
    (run / "2/default/manifest.ocdbt").unlink()
    with sk.Checkpointer(run) as ckpt:
        assert ckpt.steps() == [1]
    with pytest.raises(sk.NotFoundError, match="has not finished"):
        sk.load(run / "2/default")


@pytest.mark.parametrize("has_metadata", [False, True])
def test_in_a_bucket_a_v1_save_needs_its_marker(saved, path, s3, has_metadata):
    run = without_marker(saved / "v1", path)
    assert_same(sk.load(run / "2"), tree(2))
    metadata = (run / "2" / METADATA).read_bytes()
    if not has_metadata:
        (run / "2" / METADATA).unlink()
    with sk.Checkpointer(s3.upload(run, "run"), storage_options=s3.options) as ckpt:
        assert ckpt.steps() == [1]
        for name in "run/2", "run/2/state":
            with pytest.raises(sk.NotFoundError, match="has not finished"):
                s3.load(name)
        s3.request("PUT", f"run/2/{METADATA}", metadata)
        s3.request("PUT", f"run/2/{MARKER}", b"done")
        assert_same(ckpt.restore_or(tree(0)), (tree(2), 2))
