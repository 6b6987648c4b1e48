"""Saves and restores under the real Orbax, with its options."""

import inspect
import os
import unittest.mock
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore

import shardkeep as sk
import shardkeep.orbax
from shardkeep.orbax._under import declining
from tests.orbax_api.under.common import (
    LOG,
    OVERWRITE,
    V1_LOAD,
    V1_SAVE,
    VALUES,
    assert_is_state,
    by_plain_orbax,
    logging_that,
    state,
)
from tests.support.jobs import coordinator_keys, spread

pytestmark = pytest.mark.processes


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
