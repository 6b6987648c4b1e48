"""A restore gives what was saved, or raises, also where Orbax would go on without a word."""

import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as real
import pytest

import shardkeep as sk
import shardkeep.orbax as ocp
from shardkeep.orbax import v1
from tests.orbax_api.test_managers import LOSS, manager, save, tree
from tests.support.jobs import Job
from tests.support.oracle import flip

POSITION = {"position": 8000}
METADATA = "_CHECKPOINT_METADATA"


def flip_8000(folder):
    """Makes it 9000 in the one small file that has it."""
    files = [file for file in folder.rglob("*") if file.is_file() and file.parent.name != "d"]
    wanted = [b": 8000}", b":8000}", b'"8000"']
    [(file, text)] = [(f, text) for f in files for text in wanted if text in f.read_bytes()]
    flip(file, file.read_bytes().index(text) + text.index(b"8"))


def composite():
    return ocp.Checkpointer(ocp.CompositeCheckpointHandler())


def json_checkpointer():
    return ocp.Checkpointer(ocp.JsonCheckpointHandler())


class Counter:
    """A checkpointable that writes its own file."""

    async def save(self, directory):
        async def write():
            ((await directory.await_creation()) / "state").write_text(json.dumps(POSITION))

        return write()

    async def load(self, directory):
        async def read():
            self.state = json.loads((directory / "state").read_text())

        return read()


def save_json_with_v1(path):
    context = v1.Context()
    context.checkpointables.registry = v1.handlers.local_registry().add(
        v1.handlers.JsonHandler, checkpointable_name="data"
    )
    with context:
        v1.save_checkpointables(path, {"data": POSITION})


# How to save the number, and how to read it.
SMALL_FILES = {
    "an item": (
        lambda path: composite().save(path, ocp.args.Composite(data=ocp.args.JsonSave(POSITION))),
        lambda path: composite().restore(path),
    ),
    "a checkpoint that is one value": (
        lambda path: json_checkpointer().save(path, POSITION),
        lambda path: json_checkpointer().restore(path),
    ),
    "a checkpointable": (save_json_with_v1, v1.load_checkpointables),
    "a handler's file": (
        lambda path: v1.save_checkpointables(path, {"data": Counter()}),
        lambda path: v1.load_checkpointables(path, {"data": Counter()}),
    ),
    "a string": (
        lambda path: ocp.PyTreeCheckpointer().save(path, {"w": np.ones(2), "position": "8000"}),
        lambda path: ocp.PyTreeCheckpointer().restore(path),
    ),
    "a converted string": (
        lambda path: sk.convert({"w": np.ones(2), "position": "8000"}, path, to="orbax"),
        lambda path: ocp.PyTreeCheckpointer().restore(path),
    ),
    "custom metadata": (
        lambda path: composite().save(
            path, ocp.args.Composite(a=ocp.args.StandardSave(tree(1))), custom_metadata=POSITION
        ),
        lambda path: composite().metadata(path),
    ),
}


@pytest.mark.parametrize("case", SMALL_FILES)
def test_a_flipped_bit_in_a_small_file_is_noticed(path, case):
    write, read = SMALL_FILES[case]
    write(path)
    read(path)
    flip_8000(path)
    for reader in (read, sk.load, sk.verify):
        with pytest.raises(sk.CorruptError, match="fails its checksum"):
            reader(path)


def test_a_file_that_was_edited_on_purpose_loads_once_its_marker_is_emptied(path):
    json_checkpointer().save(path, POSITION)
    flip_8000(path)
    with pytest.raises(sk.CorruptError, match=r"empty commit_success\.txt"):
        json_checkpointer().restore(path)
    (path / "commit_success.txt").write_text("")
    assert json_checkpointer().restore(path) == {"position": 9000}


def test_a_step_from_which_orbax_has_deleted_an_item_is_not_damaged(path):
    notes = {"z": 1e-7, "a": [float("inf"), 2**70, "é"]}
    v1.save_checkpointables(path, {"a": tree(1), "b": tree(2)}, custom_metadata=notes)
    real.v1.delete(path, checkpointable_name="b")
    assert list(v1.load_checkpointables(path)) == ["a"]
    assert v1.checkpointables_metadata(path).custom_metadata == notes


def test_a_flipped_bit_in_metrics_does_not_cost_the_best_step(path):
    options = {"max_to_keep": 1, "best_fn": LOSS, "best_mode": "min"}
    with manager(path, **options) as run:
        save(run, 0, metrics={"loss": 8000})
    flip_8000(path / "0/metrics")
    with manager(path, **options) as run:
        save(run, 1, metrics={"loss": 8500})
    assert (path / "0").exists()


@pytest.mark.parametrize("load", [v1.load_checkpointables, lambda path: composite().restore(path)])
def test_json_without_a_checksum_that_does_not_parse_is_corrupt(path, load):
    items = real.args.Composite(data=real.args.JsonSave(POSITION))
    real.Checkpointer(real.CompositeCheckpointHandler()).save(path, items)
    (path / "data/metadata").write_text('{"position"')
    with pytest.raises(sk.CorruptError, match="not JSON"):
        load(path)


@pytest.mark.parametrize("library", [real, ocp], ids=["orbax", "shardkeep"])
@pytest.mark.parametrize(
    "absent", [["opt"], ["opt", METADATA], ["opt/_METADATA", METADATA], ["opt/manifest.ocdbt"]]
)
def test_a_half_copied_step_does_not_load_as_what_has_arrived(path, library, absent):
    item = library.args.StandardSave(tree(1))
    checkpointer = library.Checkpointer(library.CompositeCheckpointHandler())
    checkpointer.save(path, library.args.Composite(opt=item, params=item))
    for entry in (path / name for name in absent):
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    for load in (sk.load, composite().restore, v1.load_checkpointables):
        with pytest.raises(sk.CorruptError):
            load(path)
    assert sk.load(path / "params")["w"].tolist() == [1, 1]
    wanted = ocp.args.Composite(params=ocp.args.StandardRestore())
    assert composite().restore(path, wanted).params["w"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("fits", "changes"), [(5, 5_000_000_000), (0.5, 0.1)], ids=["int64", "float64"]
)
def test_without_x64_an_array_is_narrowed_only_if_its_values_survive(tmp_path, fits, changes):
    with jax.enable_x64(True):
        for value in (fits, changes):
            v1.save(tmp_path / str(value), {"x": jnp.array([value])})
    assert v1.load(tmp_path / str(fits))["x"].tolist() == [fits]
    with pytest.raises(sk.MismatchError, match="jax_enable_x64"):
        v1.load(tmp_path / str(changes))
    with pytest.raises(sk.MismatchError, match="jax_enable_x64"):
        ocp.PyTreeCheckpointer().restore(tmp_path / str(changes) / "state")
    assert v1.load(tmp_path / str(changes), {"x": np.array([fits])})["x"].tolist() == [changes]


@pytest.mark.parametrize(
    ("stored", "target"),
    [(np.array([300]), np.zeros(1, np.uint8)), (1001, jnp.zeros((), jnp.bfloat16)), (2.5, 0)],
)
def test_a_target_does_not_change_an_integer_or_make_one_of_a_fraction(path, stored, target):
    v1.save(path, {"x": stored})
    with pytest.raises(sk.MismatchError):
        v1.load(path, {"x": target})


@pytest.mark.processes
def test_host_values_that_differ_between_processes_are_refused_by_name(tmp_path):
    def save_each(rank, folder):
        items = {
            "array": ocp.args.PyTreeSave({"position": np.full(3, rank)}),
            "number": ocp.args.PyTreeSave({"position": rank}),
            "text": ocp.args.PyTreeSave({"position": str(rank)}),
            "json": ocp.args.JsonSave({"position": rank}),
        }
        for name, item in items.items():
            with pytest.raises(sk.CheckpointError, match="position"):
                composite().save(folder / name, ocp.args.Composite(data=item))
        with manager(folder / "run", best_fn=LOSS) as run:
            save(run, 1, metrics={"loss": rank + 5})

    with Job(2) as job:
        job.run(save_each, tmp_path)
    assert os.listdir(tmp_path) == ["run"]
    assert manager(tmp_path / "run").metrics(1) == {"loss": 5}
