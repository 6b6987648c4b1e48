"""A restore reads one save, though another job replaces or deletes the checkpoint meanwhile."""

import itertools
import shutil
import threading
import time

import numpy as np
import pytest

import shardkeep as sk
import shardkeep.orbax as ocp
from shardkeep import _engine
from shardkeep.orbax import v1
from tests.support import proxy
from tests.support.jobs import Job, coordinator_keys, spread
from tests.support.oracle import abstract

pytestmark = [pytest.mark.slow, pytest.mark.stress]


TREES = ("a", "z")


def save(path, number, **options):
    """The trees' shapes and values, and the metadata, all tell which save this is."""
    tree = {"w": np.full(8, number, np.int32), "n": number, "long": np.zeros(number)}
    items = dict.fromkeys(TREES, ocp.args.StandardSave(tree)) | {"m": ocp.args.JsonSave(number)}
    checkpointer = ocp.Checkpointer(ocp.CompositeCheckpointHandler(), **options)
    checkpointer.save(path, ocp.args.Composite(**items), force=True, custom_metadata={"n": number})


class Meddler(ocp.JsonCheckpointHandler):
    """Reads the item between the two trees. Before that, it does the next of its `deeds`."""

    def __init__(self, *deeds):
        super().__init__()
        self.deeds = list(deeds)

    def restore(self, directory, item=None, args=None):
        self.metadata(directory)
        return super().restore(directory)

    def metadata(self, directory):
        if self.deeds:
            self.deeds.pop(0)()


@ocp.args.register_with_handler(Meddler, for_save=True, for_restore=True)
class Meddle(ocp.args.CheckpointArgs):
    pass


class V1Meddler(v1.handlers.JsonHandler):
    deeds = []  # noqa: RUF012

    async def load(self, directory, abstract_checkpointable=None):
        await self.metadata(directory)
        return await super().load(directory)

    async def metadata(self, directory):
        if self.deeds:
            self.deeds.pop(0)()


def handlers(*deeds):
    registry = ocp.DefaultCheckpointHandlerRegistry()
    for name in TREES:
        registry.add(name, ocp.args.PyTreeRestore, ocp.PyTreeCheckpointHandler())
    registry.add("m", Meddle, Meddler(*deeds))
    return registry


def through_v1(call, *deeds):
    V1Meddler.deeds = list(deeds)
    context = v1.Context()
    context.checkpointables.registry = v1.handlers.local_registry().add(
        V1Meddler, checkpointable_name="m"
    )
    with context:
        return call()


def composite(*deeds):
    return ocp.CompositeCheckpointHandler(handler_registry=handlers(*deeds))


def manager(step, *deeds):
    return ocp.CheckpointManager(step.parent, handler_registry=handlers(*deeds))


RESTORES = {
    "checkpointer": lambda step, deed: ocp.Checkpointer(composite(deed)).restore(step),
    "handler": lambda step, deed: composite(deed).restore(step),
    "manager": lambda step, deed: manager(step, deed).restore(1),
    "v1": lambda step, deed: through_v1(lambda: v1.load_checkpointables(step), deed),
    "v1 async": lambda step, deed: through_v1(
        lambda: v1.load_checkpointables_async(step).result(), deed
    ),
}


@pytest.fixture
def step(tmp_path):
    save(tmp_path / "1", 1)
    return tmp_path / "1"


@pytest.mark.parametrize("how", RESTORES)
def test_all_items_come_from_the_save_that_replaced_the_first(step, how):
    got = RESTORES[how](step, lambda: save(step, 2))
    assert (got["a"]["n"], got["m"], got["z"]["n"]) == (2, 2, 2)


@pytest.mark.parametrize("how", RESTORES)
def test_a_step_that_is_deleted_between_two_items_is_not_found(step, how):
    with pytest.raises((sk.NotFoundError, v1.errors.InvalidLayoutError), match="no checkpoint"):
        RESTORES[how](step, lambda: shutil.rmtree(step))


@pytest.mark.parametrize("how", ["checkpointer", "manager", "v1"])
def test_metadata_describes_one_save(step, how):
    def replace():
        save(step, 2)

    if how == "v1":
        found = through_v1(lambda: v1.checkpointables_metadata(step), replace)
        items = found.metadata
    else:
        if how == "manager":
            found = manager(step, replace).metadata(1)
        else:
            found = ocp.Checkpointer(composite(replace)).metadata(step)
        items = found.item_metadata
    assert [items[name]["long"].shape for name in TREES] == [(2,), (2,)]
    assert found.custom_metadata == {"n": 2}


def test_a_restore_gives_up_on_a_checkpoint_that_never_stands_still(step):
    deeds = [lambda: save(step, 2)] * 100
    with pytest.raises(sk.NotFoundError, match="replaced while it was being read"):
        ocp.Checkpointer(composite(*deeds)).restore(step)


def test_an_evaluators_snapshot_holds_one_save(step, monkeypatch):
    def copy_across_a_save(source, target):
        """Leaves what a copy would, had the step been replaced before it came to the last item."""
        monkeypatch.undo()
        _engine.copy_folder(source, target)
        save(step, 2)
        _engine.copy_folder(source.child("z"), target.child("z"))

    monkeypatch.setattr(_engine, "copy_folder", copy_across_a_save)
    with ocp.checkpoint_utils.wait_for_new_checkpoint(step.parent, timeout=0) as number:
        got = ocp.Checkpointer(composite()).restore(step.parent / f"_SNAPSHOTS/{number}")
    assert (got["a"]["n"], got["z"]["n"]) == (2, 2)


def test_keys_of_our_own_format_that_stand_for_items_come_from_one_save(path):
    def save_native(number):
        sk.save(path, {"a": {"n": number}, "m": number, "z": {"n": number}}, overwrite=True)

    save_native(1)
    got = ocp.Checkpointer(composite(lambda: save_native(2))).restore(path)
    assert (got.a, got.m, got.z) == ({"n": 2}, 2, {"n": 2})


@pytest.mark.processes
def test_all_processes_start_again_if_one_of_them_saw_the_change(step):
    def restore(rank, step):
        has_read = step.parent / "has read"

        def replace():
            """Process 1 goes on only once process 0 has read all of the first save."""
            while not has_read.exists():
                time.sleep(0.01)
            alone = ocp.options.MultiprocessingOptions(primary_host=1, active_processes={1})
            save(step, 2, multiprocessing_options=alone)

        like = abstract(np.zeros(8, np.int32), spread(np.zeros(8), ["x"]).sharding)
        wanted = ocp.args.PyTreeRestore(
            {"w": like}, {"w": ocp.ArrayRestoreArgs(sharding=like.sharding)}, partial_restore=True
        )
        order = {"a": wanted, "m": Meddle()} | ({"z": wanted} if rank else {})
        handler = composite(replace if rank else has_read.touch)
        got = ocp.Checkpointer(handler).restore(step, ocp.args.Composite(**order))
        assert coordinator_keys() == []
        return [int(shard.data[0]) for shard in got.a["w"].addressable_shards]

    with Job(2) as job:
        assert job.run(restore, step) == [[2, 2], [2, 2]]


@pytest.mark.parametrize("deed", ["replace", "delete"])
def test_a_load_from_a_bucket_survives_a_change_before_any_of_its_requests(s3, monkeypatch, deed):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)

    def save_tree(number):
        tree = {"w": np.full(4096, number), "n": number, "text": str(number)}
        ocp.PyTreeCheckpointer().save(s3 / "best", tree, force=True)

    def change():
        if deed == "replace":
            return save_tree(2)
        for name in s3.names("best"):
            s3.request("DELETE", f"best/{name}")

    with proxy.Proxy(s3.endpoint) as between:
        for moment in itertools.count(0, 3):
            save_tree(1)
            requests, lock = itertools.count(), threading.Lock()

            def rule(between, request, moment=moment, requests=requests, lock=lock):
                with lock:
                    if next(requests) == moment:
                        change()
                return between.forward(request)

            between.rule = rule
            try:
                got = s3.behind(between).load("best")
                assert {got["n"], int(got["text"]), *got["w"]} in ({1}, {2})
            except sk.NotFoundError:
                assert deed == "delete"
            if next(requests) <= moment:
                break
    assert moment > 9
