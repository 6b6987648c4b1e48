"""The engine under the real Orbax.

The hooks stay for good, so they are put into the processes of a job. This process has plain Orbax,
which is the oracle.
"""

import contextlib
import inspect
import io
import json
import logging
import os
import threading
import time
import unittest.mock
import warnings

import jax
import jax.numpy as jnp
import numpy as np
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
from shardkeep.orbax._under import declining
from tests.support import scripts
from tests.support.jobs import Job, coordinator_keys, spread

pytestmark = pytest.mark.processes

LOG = []
VALUES = np.random.default_rng(0).standard_normal((64, 32), np.float32)
# Older releases of Orbax have other names for these.
V1_SAVE = getattr(v1, "save", None) or v1.save_pytree
V1_LOAD = getattr(v1, "load", None) or v1.load_pytree
OVERWRITE = {"force" if ocp.__version__ == "0.11.13" else "overwrite": True}


def install(rank):
    shardkeep.orbax.install(strict=True)
    handler = logging.Handler()
    handler.emit = lambda record: LOG.append(record.getMessage())
    logging.getLogger("shardkeep").addHandler(handler)
    logging.getLogger("shardkeep").setLevel(logging.INFO)


@pytest.fixture(scope="module")
def one():
    with Job(1, devices=4) as job:
        job.run(install)
        yield job


@pytest.fixture(scope="module")
def two():
    with Job(2) as job:
        job.run(install)
        yield job


@contextlib.contextmanager
def logging_that(*verbs):
    """Requires that the engine reports just these saves and restores."""
    LOG.clear()
    yield
    assert [line.split()[0] for line in LOG] == list(verbs), LOG


def state(scale=1):
    return {
        "w": spread(VALUES * scale, ["x"]),
        "layers": [{"b": spread(np.arange(4).astype(jnp.bfloat16))}, None],
        "host": np.arange(5) * scale,
        "step": 7,
        "rate": 0.5,
        "empty": {},
    }


def assert_is_state(found, scale=1):
    assert found.keys() == {"w", "layers", "host", "step", "rate", "empty"}
    for shard in getattr(found["w"], "addressable_shards", ()):
        np.testing.assert_array_equal(shard.data, (VALUES * scale)[shard.index], strict=True)
    if isinstance(found["w"], np.ndarray):
        np.testing.assert_array_equal(found["w"], VALUES * scale, strict=True)
    assert found["layers"][0]["b"].dtype == jnp.bfloat16 and found["layers"][1] is None
    np.testing.assert_array_equal(found["host"], np.arange(5) * scale, strict=True)
    assert (found["step"], found["rate"], found["empty"]) == (7, 0.5, {})


def by_plain_orbax(path):
    """The tree at `path`, with NumPy arrays for JAX's."""
    args = jax.tree.map(lambda _: ocp.RestoreArgs(), state())
    args["w"] = args["layers"][0]["b"] = ocp.RestoreArgs(np.ndarray)
    return ocp.PyTreeCheckpointer().restore(path, restore_args=args)


def flip_a_bit(folder):
    file = max((p for p in folder.rglob("d/*")), key=lambda p: p.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("processes", ["one", "two"])
def test_a_manager_saves_and_resumes_and_plain_orbax_reads_its_steps(processes, request, path):
    def play(rank, path):
        options = ocp.CheckpointManagerOptions(max_to_keep=2)
        with logging_that("Saved", "Saved", "Saved", "Restored"):
            with ocp.CheckpointManager(path, options=options) as manager:
                for step in (1, 2, 3):
                    items = {"state": ocp.args.StandardSave(state(step))}
                    items["config"] = ocp.args.JsonSave({"step": step})
                    manager.save(step, args=ocp.args.Composite(**items))
            items = {"state": ocp.args.StandardRestore(state(0)), "config": ocp.args.JsonRestore()}
            restored = ocp.CheckpointManager(path).restore(3, args=ocp.args.Composite(**items))
        assert_is_state(restored["state"], 3)
        assert restored["config"] == {"step": 3}
        assert restored["state"]["w"].sharding == state()["w"].sharding
        assert coordinator_keys() == []

    request.getfixturevalue(processes).run(play, path)
    assert sorted(os.listdir(path)) == ["2", "3"]
    assert_is_state(by_plain_orbax(path / "2/state"), 2)
    with warnings.catch_warnings(action="error"):
        sk.verify(path / "3")


@pytest.mark.parametrize("processes", ["one", "two"])
def test_v1_saves_overwrites_and_loads(processes, request, path):
    def play(rank, path):
        with logging_that("Saved", "Saved", "Restored"):
            V1_SAVE(path, state(1))
            V1_SAVE(path, state(2), **OVERWRITE)
            assert_is_state(V1_LOAD(path, state(0)), 2)
        with pytest.raises(ValueError, match="already exists"):
            V1_SAVE(path, state(3))

    request.getfixturevalue(processes).run(play, path)
    assert os.listdir(path.parent) == [path.name]
    [item] = [child for child in path.iterdir() if child.is_dir()]
    assert_is_state(by_plain_orbax(item), 2)


def test_it_restores_what_plain_orbax_saved_as_plain_orbax_does(one, path):
    def play(rank, path):
        columns = spread(VALUES, [None, "x"]).sharding
        wide = ocp.ArrayRestoreArgs(sharding=columns, global_shape=(64, 40), strict=False)
        args = {
            "w": wide,
            "key": ocp.ArrayRestoreArgs(sharding=spread(VALUES).sharding),
            "half": ocp.RestoreArgs(np.ndarray, np.float16),
            "n": ocp.RestoreArgs(float),
            "name": ocp.RestoreArgs(),
        }
        found = ocp.PyTreeCheckpointer().restore(path, restore_args=args)
        assert found["w"].sharding == columns
        found["key"] = jax.random.key_data(found["key"])
        return {name: (type(leaf), np.asarray(leaf)) for name, leaf in found.items()}

    tree = {"w": jnp.array(VALUES), "key": jax.random.key(3), "half": VALUES, "n": 2, "name": "x"}
    ocp.PyTreeCheckpointer().save(path, tree)
    one.run(lambda rank: LOG.clear())
    [found] = one.run(play, path)
    assert [line.split()[0] for line in one.run(lambda rank: LOG)[0]] == ["Restored"]
    for name, (kind, value) in play(0, path).items():
        assert found[name][0] is kind
        np.testing.assert_array_equal(found[name][1], value, strict=True)


@pytest.mark.parametrize("use_zarr3", [False, True])
def test_the_layout_is_the_one_asked_for_and_a_flipped_bit_is_refused(one, path, use_zarr3):
    def save(rank, path, use_zarr3):
        args = jax.tree.map(lambda _: ocp.SaveArgs(), state())
        args["w"] = ocp.SaveArgs(chunk_byte_size=4096)
        saving = ocp.args.PyTreeSave(state(), args, ocdbt_target_data_file_size=2048)
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_zarr3=use_zarr3)).save(path, args=saving)

    one.run(save, path, use_zarr3)
    store = {"driver": "ocdbt", "base": f"file://{path}", "path": "w"}
    array = tensorstore.open(
        {"driver": "zarr3" if use_zarr3 else "zarr", "kvstore": store}
    ).result()
    np.testing.assert_array_equal(array.read().result(), VALUES)
    assert max(file.stat().st_size for file in path.glob("d/*")) < 2 * 2048 + 100

    # On a local disk, random floats are only framed.
    assert any(VALUES[0, :4].tobytes() in file.read_bytes() for file in path.glob("d/*"))

    flip_a_bit(path)
    [error] = one.attempt(
        lambda rank, path: ocp.StandardCheckpointer().restore(path, state()), path
    )
    assert isinstance(error, sk.CorruptError)
    with pytest.raises(Exception, match=r"DATA_LOSS|hecksum"):
        by_plain_orbax(path)


def test_a_lost_chunk_is_an_error_in_a_restore_with_transforms_too(one, path):
    def play(rank, path):
        args = {"w": ocp.RestoreArgs()}
        ocp.PyTreeCheckpointer().restore(path, {"w": 0}, restore_args=args, transforms={})

    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(path, {"w": VALUES})
    (path / "w/0.0").unlink()
    [error] = one.attempt(play, path)
    assert isinstance(error, sk.CorruptError) and "w/0.0" in str(error)


def test_a_changed_json_item_is_refused_and_the_other_items_still_restore(one, path):
    def play(rank, path):
        checkpointer = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
        items = {"a": ocp.args.JsonSave({"lr": 1}), "b": ocp.args.JsonSave({"lr": 2})}
        checkpointer.save(path, args=ocp.args.Composite(**items))
        (path / "a/metadata").write_text('{"lr": 3}')
        with pytest.raises(sk.CorruptError, match="checksum"):
            checkpointer.restore(path, args=ocp.args.Composite(a=ocp.args.JsonRestore()))
        assert checkpointer.restore(path, args=ocp.args.Composite(b=ocp.args.JsonRestore())).b == {
            "lr": 2
        }

    one.run(play, path)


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


def test_an_overwrite_removes_what_a_dead_process_staged_and_spares_a_live_ones(one, path):
    def overwrite(rank, path):
        ocp.PyTreeCheckpointer().save(path, state(), force=True)

    name = "from shardkeep import _engine; print(_engine.staged_orbax_name('ckpt'))"
    dead = scripts.run(name)[0].strip()
    live = _engine.staged_orbax_name("ckpt")
    one.run(overwrite, path)
    for staged in (dead, f"{dead}.orbax-checkpoint-tmp-7", f"{live}.orbax-checkpoint-tmp"):
        path.with_name(staged).mkdir()
        (path.with_name(staged) / "_CHECKPOINT_METADATA").write_text("{}")
    one.run(overwrite, path)
    assert sorted(os.listdir(path.parent)) == ["ckpt", f"{live}.orbax-checkpoint-tmp"]


def test_a_restore_that_fails_in_one_process_fails_in_all(two, path):
    def play(rank, path):
        ocp.PyTreeCheckpointer().save(path, state())
        ocp.StandardCheckpointer().restore(path, state() if rank else {"other": 1})

    first, second = two.attempt(play, path)
    assert isinstance(first, ValueError) and isinstance(second, sk.PeerError)


def test_only_the_active_processes_take_part(two, path):
    def play(rank, path):
        if rank == 0:
            return
        options = ocp.options.MultiprocessingOptions(primary_host=1, active_processes={1})
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
        checkpointer = ocp.Checkpointer(handler, multiprocessing_options=options)
        with logging_that("Saved"):
            checkpointer.save(path, {"w": spread(VALUES, ["x"], processes=[1])})

    two.run(play, path)
    args = {"w": ocp.RestoreArgs(np.ndarray)}
    found = ocp.PyTreeCheckpointer().restore(path, restore_args=args)
    np.testing.assert_array_equal(found["w"], VALUES)


def test_orbaxs_memory_limits_bound_the_engine(one, path):
    def play(rank, path):
        from tests.support.scripts import growth

        tree = {"w": np.ones((128, 1 << 20), np.uint8)}
        limited = ocp.PyTreeCheckpointHandler(save_concurrent_gb=0.008, restore_concurrent_gb=0.004)
        if hasattr(limited._handler_impl, "_save_device_host_concurrent_bytes"):
            limited._handler_impl._save_device_host_concurrent_bytes = 8 << 20
            assert growth(lambda: ocp.Checkpointer(limited).save(path, tree, force=True)) < 64

        from shardkeep.orbax._trees import reading

        ocp.Checkpointer(limited).save(path, {"w": VALUES}, force=True)
        with unittest.mock.patch.object(reading, "Reader", wraps=reading.Reader) as reader:
            ocp.Checkpointer(limited).restore(path)
        assert reader.call_args.args[1] == 4_000_000

    one.run(play, path)


@pytest.mark.skipif(
    "copy_device_arrays_for_async_transfer"
    not in inspect.signature(ocp.PyTreeCheckpointHandler).parameters,
    reason="this Orbax lacks the option",
)
def test_orbaxs_option_takes_the_snapshot_on_the_devices(one, path):
    def play(rank, path):
        from tests.support.accelerators import simulated

        handler = ocp.PyTreeCheckpointHandler(copy_device_arrays_for_async_transfer=True)
        checkpointer = ocp.AsyncCheckpointer(handler)
        tree = state()
        with simulated() as link, logging_that("Saved"):
            checkpointer.save(path, tree)
            link.donate(tree["w"])
            checkpointer.close()
        assert "clone" in link.events

    one.run(play, path)
    assert_is_state(by_plain_orbax(path))


class Doubling(ocp.type_handlers.NumpyHandler):
    async def serialize(self, values, infos, args=None):
        return await super().serialize([2 * value for value in values], infos, args)


def handler_with(kind, type_handler):
    registry = ocp.type_handlers.create_type_handler_registry((kind, type_handler))
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)


DECLINED = {
    "a Doubling handles": lambda: handler_with(np.ndarray, Doubling()),
    "use_ocdbt=False": lambda: ocp.PyTreeCheckpointHandler(use_ocdbt=False),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_the_engine_cannot_do_goes_to_orbax_with_one_log_line(one, path, reason):
    def play(rank, path, reason):
        checkpointer = ocp.Checkpointer(DECLINED[reason]())
        with pytest.raises(sk.UnsupportedError, match=reason):
            checkpointer.save(path, {"w": VALUES})
        with unittest.mock.patch.object(declining, "is_strict", False):
            with logging_that("Orbax's"):
                checkpointer.save(path, {"w": VALUES})
                checkpointer.save(path, {"w": VALUES}, force=True)
            assert reason in LOG[0]
            return checkpointer.restore(path)["w"]

    [found] = one.run(play, path, reason)
    plain = ocp.Checkpointer(DECLINED[reason]())
    plain.save(path.with_name("plain"), {"w": VALUES})
    np.testing.assert_array_equal(found, plain.restore(path.with_name("plain"))["w"])
    assert {*os.listdir(path)} - {*os.listdir(path.with_name("plain"))} <= {"commit_success.txt"}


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
