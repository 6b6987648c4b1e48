"""Saves under the real Orbax that replace a checkpoint, fail or are cancelled."""

import contextlib
import io
import json
import os
import threading
import time
import unittest.mock

import jax
import orbax.checkpoint as ocp
import pytest
import tensorstore
from etils import epath
from orbax.checkpoint._src.futures.future import CommitFuture
from orbax.checkpoint.experimental import v1

import shardkeep as sk
import shardkeep.orbax
from shardkeep import _engine
from shardkeep.orbax import _paths
from tests.orbax_api.under.common import (
    OVERWRITE,
    V1_LOAD,
    V1_SAVE,
    assert_is_state,
    by_plain_orbax,
    state,
)
from tests.support import scripts

pytestmark = pytest.mark.processes


class FailingHandler(ocp.PyTreeCheckpointHandler):
    """Fails in one process, at one point of a save."""

    def __init__(self, point, culprit):
        super().__init__()
        self.point = point if jax.process_index() == culprit else None

    def fail_at(self, point):
        if point == self.point:
            raise OSError("the disk is full")

    def save(self, *args, **kwargs):
        self.fail_at("start")
        super().save(*args, **kwargs)
        self.fail_at("background")

    async def async_save(self, *args, **kwargs):
        async def fail():
            self.fail_at("background")

        self.fail_at("start")
        return [*await super().async_save(*args, **kwargs), CommitFuture(fail())]

    def finalize(self, directory):
        super().finalize(directory)
        self.fail_at("commit")


@ocp.args.register_with_handler(FailingHandler, for_save=True)
class FailingSave(ocp.args.PyTreeSave):
    pass


@ocp.args.register_with_handler(FailingHandler, for_restore=True)
class FailingRestore(ocp.args.PyTreeRestore):
    pass


@pytest.mark.parametrize("kind", ["Checkpointer", "AsyncCheckpointer"])
@pytest.mark.parametrize(("point", "culprit"), [("start", 1), ("background", 1), ("commit", 0)])
def test_a_failed_overwrite_reaches_all_and_keeps_the_old_one(two, path, kind, point, culprit):
    def save(rank, path, kind, point, culprit, scale):
        checkpointer = getattr(ocp, kind)(FailingHandler(point, culprit))
        checkpointer.save(path, args=FailingSave(state(scale)), force=True)
        checkpointer.close()

    two.run(save, path, kind, None, None, 1)
    # Orbax's own barriers would outlast the job's patience.
    errors = two.attempt(save, path, kind, point, culprit, 2)
    assert type(errors.pop(culprit)) is OSError
    assert isinstance(errors[0], sk.PeerError) and "the disk is full" in str(errors[0])
    assert_is_state(by_plain_orbax(path), 1)

    two.run(save, path, kind, None, None, 3)
    assert_is_state(by_plain_orbax(path), 3)


@pytest.mark.parametrize("write_fails", [False, True])
def test_a_failed_save_ends_only_after_orbaxs_write_of_its_metadata(one, path, write_fails):
    def play(rank, path, write_fails):
        def update_late(*args, **kwargs):
            # The test ends this wait at once if the save does not wait too.
            has_raised.wait(0.5)
            order.append("update")
            if write_fails:
                raise OSError("the metadata is lost")

        order = []
        has_raised = threading.Event()
        handler = FailingHandler("commit", 0)
        checkpointer = ocp.AsyncCheckpointer(handler)
        store = checkpointer._metadata_store._store_impl
        with unittest.mock.patch.object(store, "update", update_late):
            checkpointer.save(path, args=FailingSave(state(1)))
            with pytest.raises(OSError, match="the disk is full"):
                checkpointer.wait_until_finished()
            order.append("error")
            has_raised.set()

        handler.point = None
        checkpointer.save(path, args=FailingSave(state(2)))
        checkpointer.close()
        return order

    assert one.run(play, path, write_fails) == [["update", "error"]]
    assert_is_state(by_plain_orbax(path), 2)


@pytest.mark.parametrize("api", ["v0", "v1"])
def test_a_save_that_fails_in_the_caller_ends_only_after_its_folder_is_made(one, path, api):
    def play(rank, path, api):
        async def create_late(self, *args, **kwargs):
            # The test ends this wait at once if the save does not wait too.
            if threading.current_thread() is not caller:
                has_raised.wait(0.5)
            created = await create(self, *args, **kwargs)
            order.append("folder")
            return created

        order = []
        caller = threading.current_thread()
        has_raised = threading.Event()
        create = ocp.path.atomicity.AtomicRenameTemporaryPath.create
        checkpointer = ocp.StandardCheckpointer()
        save = checkpointer.save if api == "v0" else V1_SAVE
        overwrite = {"force": True} if api == "v0" else OVERWRITE
        ocp.PyTreeCheckpointer().save(path, state(1))
        with unittest.mock.patch.object(
            ocp.path.atomicity.AtomicRenameTemporaryPath, "create", create_late
        ):
            with pytest.raises(ValueError, match=r"would both call a\.b"):
                save(path, {"a.b": 1, "a": {"b": 2}}, **overwrite)
            order.append("error")
            has_raised.set()

        save(path, state(2), **overwrite)
        checkpointer.close()
        return order

    [order] = one.run(play, path, api)
    assert (order[0], order[-1]) == ("folder", "error")
    assert os.listdir(path.parent) == [path.name]


def test_a_failed_save_ends_even_if_the_write_of_its_metadata_hangs(one, path):
    def play(rank, path):
        has_raised = threading.Event()
        checkpointer = ocp.AsyncCheckpointer(FailingHandler("commit", 0))
        store = checkpointer._metadata_store._store_impl
        with (
            unittest.mock.patch.object(store, "update", lambda *_, **__: has_raised.wait()),
            unittest.mock.patch("shardkeep.orbax._under.internals._LONGEST_DRAIN", 0.1),
        ):
            checkpointer.save(path, args=FailingSave(state(1)))
            with pytest.raises(OSError, match="the disk is full"):
                checkpointer.wait_until_finished()
            has_raised.set()
            checkpointer.close()

    one.run(play, path)


def test_an_overwrite_removes_what_a_failed_one_wrote_after_it_had_begun(one, path):
    def play(rank, path):
        def fail(directory):
            failed_in.append(directory)
            raise OSError("the disk is full")

        def write_late(directory):
            assert not failed_in[0].exists()
            failed_in[0].mkdir()
            (failed_in[0] / "late").write_text("from a handler that was still running")
            finalize(directory)

        failed_in = []
        handler = FailingHandler(None, 0)
        finalize = handler.finalize
        checkpointer = ocp.Checkpointer(handler)
        checkpointer.save(path, args=FailingSave(state(1)))
        handler.finalize = fail
        with pytest.raises(OSError, match="the disk is full"):
            checkpointer.save(path, args=FailingSave(state(2)), force=True)
        handler.finalize = write_late
        checkpointer.save(path, args=FailingSave(state(3)), force=True)

    one.run(play, path)
    assert os.listdir(path.parent) == [path.name]
    assert_is_state(by_plain_orbax(path), 3)


def test_a_failed_overwrite_of_a_step_keeps_it_in_v1(one, path):
    def play(rank, path):
        checkpointer = v1.training.Checkpointer(path)
        save = getattr(checkpointer, "save", None) or checkpointer.save_pytree
        save(0, state(1))
        with pytest.raises(ValueError, match=r"would both call a\.b"):
            save(0, {"a.b": 1, "a": {"b": 2}}, **OVERWRITE | {"force": True})
        assert_is_state(V1_LOAD(path / "0", state(0)), 1)
        assert [found.step for found in checkpointer.checkpoints] == [0]

        with (
            unittest.mock.patch.object(_engine, "adopt_orbax_step", side_effect=OSError("full")),
            pytest.raises(OSError, match="full"),
        ):
            save(0, state(3), **OVERWRITE | {"force": True})
        assert [found.step for found in checkpointer.checkpoints] == [0]

        checkpointer = v1.training.Checkpointer(path)
        save = getattr(checkpointer, "save", None) or checkpointer.save_pytree
        save(0, state(2), **OVERWRITE | {"force": True})
        assert [found.step for found in checkpointer.checkpoints] == [0]
        assert_is_state(V1_LOAD(path / "0", state(0)), 2)

    one.run(play, path)


@pytest.mark.skipif(not hasattr(v1.training.Checkpointer, "cancel"), reason="an older Orbax")
@pytest.mark.parametrize("commits", [False, True])
def test_a_cancelled_overwrite_of_a_step_keeps_one_of_the_two_in_v1(one, path, commits):
    def play(rank, path, commits):
        def adopt_late(*args, **kwargs):
            committing.set()
            cancelled.wait(60)
            if not commits:
                raise OSError("full")
            adopt(*args, **kwargs)

        def cancel(self):
            # From here on, Orbax drops the save's error.
            cancel_in_orbax(self)
            cancelled.set()

        committing = threading.Event()
        cancelled = threading.Event()
        adopt = _engine.adopt_orbax_step
        cancel_in_orbax = ocp.AsyncCheckpointer.cancel
        checkpointer = v1.training.Checkpointer(path)
        checkpointer.save(0, state(1), metrics={"scale": 1})
        with (
            unittest.mock.patch.object(_engine, "adopt_orbax_step", adopt_late),
            unittest.mock.patch.object(ocp.AsyncCheckpointer, "cancel", cancel),
        ):
            checkpointer.save_async(0, state(2), metrics={"scale": 2}, overwrite=True, force=True)
            assert committing.wait(60)
            checkpointer.cancel()
        assert cancelled.is_set()
        scale = 2 if commits else 1
        assert [found.metrics for found in checkpointer.checkpoints] == [{"scale": scale}]
        assert_is_state(V1_LOAD(path / "0", state(0)), scale)

    one.run(play, path, commits)


@pytest.mark.skipif(not hasattr(v1.training.Checkpointer, "cancel"), reason="an older Orbax")
def test_a_cancel_after_two_failed_saves_keeps_the_step_in_v1(one, path):
    def play(rank, path):
        checkpointer = v1.training.Checkpointer(path)
        checkpointer.save(0, state(1))
        with (
            unittest.mock.patch.object(_engine, "adopt_orbax_step", side_effect=OSError("full")),
            pytest.raises(OSError, match="full"),
        ):
            checkpointer.save(0, state(2), overwrite=True, force=True)
        with contextlib.suppress(OSError):
            checkpointer.wait()
        with pytest.raises(ValueError, match=r"would both call a\.b"):
            checkpointer.save_async(1, {"a.b": 1, "a": {"b": 2}})
        checkpointer.cancel()
        assert_is_state(V1_LOAD(path / "0", state(0)), 1)

    one.run(play, path)


@pytest.mark.parametrize("then", ["restore", "overwrite"])
def test_a_restore_and_another_overwrite_wait_for_an_overwrite(one, path, then):
    def play(rank, path, then):
        def commit_late(*args, **kwargs):
            time.sleep(0.5)
            adopt(*args, **kwargs)

        adopt = _engine.adopt_orbax_step
        ocp.PyTreeCheckpointer().save(path, state(1))
        first = ocp.StandardCheckpointer()
        with unittest.mock.patch.object(_engine, "adopt_orbax_step", commit_late):
            first.save(path, state(2), force=True)
            if then == "overwrite":
                ocp.PyTreeCheckpointer().save(path, state(3), force=True)
            found = ocp.StandardCheckpointer().restore(path, state())
            first.close()
        assert_is_state(found, 2 if then == "restore" else 3)

    one.run(play, path, then)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("hidden", [False, True])
def test_an_overwrite_removes_what_a_dead_process_staged_and_spares_a_live_ones(one, path, hidden):
    def overwrite(rank, path):
        ocp.PyTreeCheckpointer().save(path, state(), force=True)

    name = f"_engine.staged_orbax_name('ckpt', replaces={hidden})"
    dead = scripts.run(f"from shardkeep import _engine; print({name})")[0].strip()
    live = _engine.staged_orbax_name("ckpt", replaces=hidden)
    one.run(overwrite, path)
    for staged in (dead, f"{dead}.orbax-checkpoint-tmp-7", f"{live}.orbax-checkpoint-tmp"):
        path.with_name(staged).mkdir()
        (path.with_name(staged) / "_CHECKPOINT_METADATA").write_text("{}")
    one.run(overwrite, path)
    assert set(os.listdir(path.parent)) == {"ckpt", f"{live}.orbax-checkpoint-tmp"}


class BucketBackend:
    """What `epath` needs to reach the test's bucket, for which it has no client of its own."""

    def open(self, path, mode):
        file = _paths.as_path(path)
        if "w" not in mode:
            return file.open(mode)
        stream = io.BytesIO() if "b" in mode else io.StringIO()
        write = file.write_bytes if "b" in mode else file.write_text
        return contextlib.closing(
            unittest.mock.Mock(write=stream.write, close=lambda: write(stream.getvalue()))
        )

    def exists(self, path):
        return _paths.as_path(path).exists()

    def isdir(self, path):
        return _paths.as_path(path).is_dir()

    def listdir(self, path):
        return _paths.names(path) or []

    def makedirs(self, path, **options):
        _paths.as_path(path).joinpath(".folder").write_bytes(b"")

    mkdir = makedirs

    def remove(self, path):
        """Orbax removes only files that it is about to write."""

    def rmtree(self, path):
        _engine.remove_all(_paths.location(path))


def test_a_bucket_is_written_overwritten_safely_and_read(two, s3, tmp_path):
    def play(rank, url, env, point, scale):
        checkpointer = ocp.AsyncCheckpointer(
            FailingHandler(point, 0),
            temporary_path_class=ocp.path.atomicity.CommitFileTemporaryPath,
        )
        with (
            unittest.mock.patch.dict(os.environ, env),
            unittest.mock.patch.dict(epath.gpath._PREFIX_TO_BACKEND, s3=BucketBackend()),
            # TensorStore has not been told of the test's server, so it must not be reached.
            unittest.mock.patch.multiple(tensorstore, open=None, KvStore=None),
        ):
            args = FailingSave(state(scale))
            checkpointer.save(url, args=args, force=True, custom_metadata={"scale": scale})
            checkpointer.wait_until_finished()
            args = ocp.checkpoint_utils.construct_restore_args(state())
            assert_is_state(checkpointer.restore(url, args=FailingRestore(state(), args)), scale)

    two.run(play, s3 / "ckpt", s3.env, None, 1)
    errors = two.attempt(play, s3 / "ckpt", s3.env, "commit", 2)
    assert [type(error) for error in errors] == [OSError, sk.PeerError]
    assert_is_state(by_plain_orbax(s3.download("ckpt", tmp_path / "old")), 1)

    two.run(play, s3 / "ckpt", s3.env, None, 3)
    new = s3.download("ckpt", tmp_path / "new")
    assert_is_state(by_plain_orbax(new), 3)
    assert json.loads((new / "_CHECKPOINT_METADATA").read_text())["custom_metadata"] == {"scale": 3}
    assert len(list(new.glob("d/*"))) == len(list((tmp_path / "old").glob("d/*")))
    assert {name.split("/")[0] for name in s3.names()} == {"ckpt"}
