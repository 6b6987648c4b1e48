"""Handlers of users' own, which write real files in their item's folder under the commit."""

import asyncio
import dataclasses
import json
import os
import pathlib
import sys
import threading
import time
import types
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as orbax
import pytest

import shardkeep as sk
import shardkeep.orbax as ours
from shardkeep._distributed.operation import Operation
from shardkeep.orbax import _paths
from tests.orbax_api import plays
from tests.orbax_api.trees import assert_same, seeds
from tests.support import internals
from tests.support.jobs import Job, spread

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")


class PerProcessFiles:
    """Like Grain's handler, it inherits from nothing and writes a file in every process."""

    def save(self, directory, item=None, args=None):
        (directory / self._name()).write_text(json.dumps(args.item()))

    def restore(self, directory, item=None, args=None):
        return json.loads((directory / self._name()).read_text())

    def _name(self):
        return f"process_{jax.process_index()}-of-{jax.process_count()}.json"

    def metadata(self, directory):
        return sorted(file.name for file in directory.glob("process_*"))

    def finalize(self, directory):
        (directory / "count").write_text(str(len(self.metadata(directory))))

    def close(self):
        pass

    @classmethod
    def typestr(cls):
        return "tests.PerProcessFiles"


def users_code(ocp):
    """What a program would define, for one of the two libraries."""

    @ocp.args.register_with_handler(PerProcessFiles, for_save=True, for_restore=True)
    @dataclasses.dataclass
    class Position(ocp.args.CheckpointArgs):
        item: object = None

    class CallbackHandler(ocp.AsyncCheckpointHandler):
        """Like openpi's, it runs a function on the folder, in the background."""

        def save(self, directory, args):
            args.callback(directory)

        async def async_save(self, directory, args):
            work = asyncio.to_thread(self.save, directory, args)
            return [ocp.future.CommitFutureAwaitingContractedSignals(work)]

        def restore(self, directory, args):
            return args.callback(directory)

    @ocp.args.register_with_handler(CallbackHandler, for_save=True, for_restore=True)
    @dataclasses.dataclass
    class Callback(ocp.args.CheckpointArgs):
        callback: object

    class Wrapper(ocp.CheckpointHandler):
        """Keeps a file of its own beside a tree, which it leaves to a built-in handler."""

        def __init__(self):
            self.inner = ocp.PyTreeCheckpointHandler()

        def save(self, directory, args):
            (directory / "note").write_text(args.note)
            self.inner.save(directory, args=ocp.args.PyTreeSave(args.tree))

        def restore(self, directory, args):
            return (directory / "note").read_text(), self.inner.restore(directory)

        def finalize(self, directory):
            self.inner.finalize(directory)

    @ocp.args.register_with_handler(Wrapper, for_save=True, for_restore=True)
    @dataclasses.dataclass
    class Noted(ocp.args.CheckpointArgs):
        note: str = ""
        tree: object = None

    def composite(kind=ocp.AsyncCheckpointer, **options):
        return kind(ocp.CompositeCheckpointHandler(), **options)

    return types.SimpleNamespace(
        ocp=ocp,
        Composite=ocp.args.Composite,
        Position=Position,
        Callback=Callback,
        Noted=Noted,
        composite=composite,
    )


OURS, ORBAX = users_code(ours), users_code(orbax)


def write_assets(directory):
    folder = pathlib.Path(directory) / "robot"
    folder.mkdir(parents=True)
    (folder / "stats.json").write_text("[1]")


def save_all(code, path, kind="AsyncCheckpointer"):
    items = code.Composite(
        data=code.Position(lambda: {"index": 7}),
        assets=code.Callback(write_assets),
        model=code.Noted("small", {"w": np.arange(3)}),
    )
    with code.composite(getattr(code.ocp, kind)) as checkpointer:
        checkpointer.save(path, items)


def assert_restores_all(code, path):
    read = code.Callback(lambda directory: (directory / "robot" / "stats.json").read_text())
    checkpointer = code.composite()
    got = checkpointer.restore(
        path, code.Composite(data=code.Position(), assets=read, model=code.Noted())
    )
    assert_same(
        dict(got), {"assets": "[1]", "data": {"index": 7}, "model": ("small", {"w": np.arange(3)})}
    )
    found = checkpointer.metadata(path)
    assert found.item_metadata.data == ["process_0-of-1.json"]
    assert found.item_handlers["data"] == "tests.PerProcessFiles"


@pytest.mark.parametrize("kind", ["Checkpointer", "AsyncCheckpointer"])
@pytest.mark.parametrize("writer, reader", [(OURS, OURS), (OURS, ORBAX), (ORBAX, OURS)])
def test_each_library_restores_what_the_handlers_wrote_in_the_other(writer, reader, kind, path):
    save_all(writer, path, kind)
    assert (path / "data" / "count").read_text() == "1"
    assert_restores_all(reader, path)


def test_grains_handler_works_though_grain_has_registered_it_with_orbax(tmp_path):
    import grain

    save, restore = grain.checkpoint.CheckpointSave, grain.checkpoint.CheckpointRestore

    def batches():
        return iter(grain.MapDataset.range(9).to_iter_dataset(grain.ReadOptions(0, 0)))

    used = batches()
    next(used)
    with ours.CheckpointManager(tmp_path / "items") as manager:
        manager.save(0, args=OURS.Composite(data=save(used)))
        assert next(manager.restore(0, args=OURS.Composite(data=restore(batches()))).data) == 1
    with ours.CheckpointManager(tmp_path / "single") as manager:
        manager.save(0, args=save(used))
        assert next(manager.restore(0, args=restore(batches()))) == 1
    checkpointer = ours.Checkpointer(grain.checkpoint.CheckpointHandler())
    checkpointer.save(tmp_path / "alone", used)
    assert next(checkpointer.restore(tmp_path / "alone", args=restore(batches()))) == 1


def test_handlers_work_inside_a_running_loop_and_without_etils(path, monkeypatch):
    async def notebook_cell():
        save_all(OURS, path)
        assert_restores_all(OURS, path)

    monkeypatch.setitem(sys.modules, "etils.epath", None)
    monkeypatch.setattr(_paths, "_local_class", _paths._local_class.__wrapped__)
    asyncio.run(notebook_cell())
    folder = ours.PyTreeCheckpointer().metadata(path / "model")["w"].directory
    assert isinstance(folder, pathlib.Path)
    folder.rmtree()
    assert not (path / "model").exists()


def test_handlers_work_in_a_bucket(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    save_all(OURS, s3 / "step")
    assert_restores_all(OURS, s3 / "step")
    tree = {"w": jax.numpy.arange(4), "step": 2}
    items = OURS.Composite(state=ours.args.StandardSave(tree), config=ours.args.JsonSave([1]))
    with OURS.composite() as checkpointer:
        with pytest.raises(ValueError, match="exists"):
            checkpointer.save(s3 / "step", items)
        checkpointer.save(s3 / "other", items)
        got = checkpointer.restore(s3 / "other")
        assert_same(dict(got), {"config": [1], "state": dict(sorted(tree.items()))})
        with pytest.raises(FileNotFoundError):
            checkpointer.restore(s3 / "absent")
        begun = {"init_timestamp_nsecs": 1, "commit_timestamp_nsecs": None}
        s3.request("PUT", "open/_CHECKPOINT_METADATA", json.dumps(begun).encode())
        with pytest.raises(ValueError, match="incomplete"):
            checkpointer.restore(s3 / "open")


def test_the_commit_waits_for_a_handlers_future(path):
    gate = threading.Event()
    with OURS.composite() as checkpointer:
        slow = OURS.Callback(lambda directory: gate.wait(60) and write_assets(directory))
        checkpointer.save(path, OURS.Composite(assets=slow))
        checkpointer.check_for_errors()
        assert not path.exists()
        gate.set()
    assert (path / "assets" / "robot" / "stats.json").exists()


def test_a_handlers_error_is_raised_once_and_leaves_nothing(path):
    checkpointer, tree = OURS.composite(), ours.args.PyTreeSave({"a": 1})
    with pytest.raises(ZeroDivisionError):
        checkpointer.save(path, OURS.Composite(data=OURS.Position(lambda: 1 / 0), tree=tree))
    checkpointer.save(path, OURS.Composite(assets=OURS.Callback(lambda _: 1 / 0), tree=tree))
    with pytest.raises(ZeroDivisionError):
        checkpointer.wait_until_finished()
    checkpointer.wait_until_finished()
    assert not os.listdir(path.parent)


@pytest.mark.parametrize("ocp", [ours, orbax])
def test_a_handler_without_registered_arguments_gets_those_of_the_call(ocp, path):
    class Text(ocp.CheckpointHandler):
        def save(self, directory, text, *, times):
            (directory / "text").write_text(text * times)

        def restore(self, directory, suffix):
            return (directory / "text").read_text() + suffix

    ocp.Checkpointer(Text()).save(path, "ab", times=2)
    assert ocp.Checkpointer(Text()).restore(path, "!") == "abab!"


@pytest.mark.parametrize("ocp", [ours, orbax])
def test_a_subclass_of_a_built_in_handler_has_its_say(ocp, path):
    class Doubling(ocp.StandardCheckpointHandler):
        async def async_save(self, directory, args):
            doubled = jax.tree.map(lambda leaf: 2 * leaf, args.item)
            return await super().async_save(directory, args=ocp.args.StandardSave(doubled))

    @ocp.args.register_with_handler(Doubling, for_save=True)
    class Save(ocp.args.StandardSave): ...

    @ocp.args.register_with_handler(Doubling, for_restore=True)
    class Restore(ocp.args.StandardRestore): ...

    for kind in (ocp.Checkpointer, ocp.AsyncCheckpointer):
        with kind(Doubling()) as checkpointer:
            checkpointer.save(path, {"a": 2}, force=True)
            assert checkpointer.restore(path) == {"a": 4}


@pytest.mark.parametrize("reader", [OURS, ORBAX])
def test_composites_nest(reader, path):
    inner = OURS.Composite(tree=ours.args.PyTreeSave({"a": 1}), data=OURS.Position(lambda: 5))
    with OURS.composite() as checkpointer:
        checkpointer.save(path, OURS.Composite(inner=inner))
    wanted = reader.Composite(tree=reader.ocp.args.PyTreeRestore(), data=reader.Position())
    got = reader.composite().restore(path, reader.Composite(inner=wanted))
    assert dict(got.inner) == {"tree": {"a": 1}, "data": 5}
    assert (path / "inner" / "data" / "count").exists()


@pytest.fixture(scope="module")
def pair():
    with Job(2) as job:
        yield job


@pytest.mark.processes
def test_handlers_run_in_every_process(pair, path):
    def save_and_restore(rank, path):
        tree = {"w": spread(np.arange(8), ["x"])}
        items = OURS.Composite(data=OURS.Position(lambda: rank), model=OURS.Noted("n", tree))
        with OURS.composite() as checkpointer:
            checkpointer.save(path, items)
        got = OURS.composite().restore(path)
        assert_same(got.model, ("n", tree))
        return got.data

    assert pair.run(save_and_restore, path) == [0, 1]
    assert (path / "data" / "count").read_text() == "2"


@pytest.mark.processes
def test_one_processs_failure_reaches_the_other(pair, path):
    def save(rank, path, stage):
        items = {
            "data": OURS.Position(lambda: 1 / (1 - rank)),
            "tree": ours.args.PyTreeSave({"a": 1}),
        }
        if stage == "arguments":
            items = {"config": ours.args.JsonSave({1} if rank else [1])}
        if stage == "leaves":
            items = {"tree": ours.args.PyTreeSave({"a": {1} if rank else 1})}
        # If the primary did not hear that the other has stopped, it would now hang.
        with internals.SECONDS_TO_LEAVE.set(1e6):
            OURS.composite(ours.Checkpointer).save(path, OURS.Composite(**items))

    def restore(rank, path):
        ours.PyTreeCheckpointer().save(path, {"a": 1})
        ours.PyTreeCheckpointer().restore(path, {"b" if rank else "a": 0})

    for stage, error in {
        "handler": ZeroDivisionError,
        "arguments": TypeError,
        "leaves": ValueError,
    }.items():
        primary, other = pair.attempt(save, path, stage)
        assert isinstance(primary, sk.PeerError) and isinstance(other, error)
        assert not path.exists()
    assert list(map(type, pair.attempt(restore, path))) == [sk.PeerError, sk.MismatchError]


@pytest.mark.processes
def test_processes_that_all_fail_each_raise_their_own_error(pair, path):
    def fail(rank, path, call):
        def wait_for_the_other():
            """Process 0 gets to its own error only once it has heard of the other's."""
            while rank == 0 and not any(each.failure for each in operations):
                time.sleep(0.01)

        def watched(operation, *args, **kwargs):
            begin(operation, *args, **kwargs)
            operations.append(operation)

        operations, begin = [], Operation.__init__
        with (
            mock.patch.object(Operation, "__init__", watched),
            internals.ORBAX_PREPARE.before(wait_for_the_other),
            internals.ORBAX_CHECK_FINISHED.before(wait_for_the_other),
        ):
            getattr(ours.PyTreeCheckpointer(), call)(path, {"a": {1}})

    for call, kind in [("restore", FileNotFoundError), ("save", ValueError)]:
        errors = pair.attempt(fail, path, call)
        assert all(isinstance(error, kind) for error in errors), errors


@pytest.mark.processes
def test_a_handler_that_fails_before_its_tree_holds_up_no_other_process(pair, path):
    def save(rank, path, notes):
        tree = {"w": spread(np.arange(8), ["x"])}
        checkpointer = OURS.composite(ours.Checkpointer)
        with internals.SECONDS_TO_LEAVE.set(0):
            checkpointer.save(path, OURS.Composite(model=OURS.Noted(notes[rank], tree)))
        assert_same(checkpointer.restore(path).model, ("n", tree))

    assert list(map(type, pair.attempt(save, path, ["n", None]))) == [sk.PeerError, TypeError]
    assert list(map(type, pair.attempt(save, path, [None, "n"]))) == [TypeError, sk.PeerError]
    assert not path.exists()
    pair.run(save, path, ["n", "n"])


@pytest.mark.processes
def test_several_processes_handlers_in_a_bucket(pair, s3):
    def save(rank, url, environment):
        with mock.patch.dict(os.environ, environment):
            checkpointer = OURS.composite(ours.Checkpointer)
            checkpointer.save(url, OURS.Composite(data=OURS.Position(lambda: rank)))
            # Each process's handler has a local folder of its own, where no tree can be shared.
            tree = {"w": spread(np.arange(8), ["x"])}
            with pytest.raises((sk.MismatchError, sk.PeerError)):
                checkpointer.save(url, OURS.Composite(model=OURS.Noted("n", tree)), force=True)
            return checkpointer.restore(url).data

    assert pair.run(save, s3 / "step", s3.env) == [0, 1]


@pytest.mark.processes
def test_only_the_active_processes_take_part(pair, path):
    def alone(rank, path):
        options = ours.options.MultiprocessingOptions(primary_host=rank, active_processes={rank})
        with ours.StandardCheckpointer(multiprocessing_options=options) as checkpointer:
            checkpointer.save(path / str(rank), {"rank": rank})
            return checkpointer.restore(path / str(rank))

    assert pair.run(alone, path) == [{"rank": 0}, {"rank": 1}]


@pytest.mark.processes
@pytest.mark.parametrize("seed", seeds(3))
def test_random_calls_in_two_processes_agree_with_orbax(pair, seed, tmp_path):
    pair.run(lambda _, *arguments: plays.play(*arguments, restores=2), seed, tmp_path)
