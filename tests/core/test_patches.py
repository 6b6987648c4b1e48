"""Saves on a base in which only scattered elements have changed."""

import shutil

import jax
import ml_dtypes
import numpy as np
import pytest

import shardkeep as sk
from tests.support import golden, releases, scripts
from tests.support.oracle import abstract, assert_same, flip, noise, scatter, sharded, weights
from tests.support.paths import DATA
from tests.support.spec_reader import PATCH, codecs_of, read_by_the_spec, stored_records

BF16 = ml_dtypes.bfloat16


def patch_counts(step):
    """The number of patches, and of tiles."""
    codecs = codecs_of(step)
    return codecs.count(PATCH), len(codecs) - codecs.count(PATCH)


@pytest.mark.parametrize("compression", ["none", "auto", "float"])
def test_one_changed_element_in_a_hundred_costs_under_a_25th_of_a_save(tmp_path, compression):
    before = weights((1500, 1100), BF16)
    after = scatter(before, 0.01)
    full = sk.save(tmp_path / "a", before, compression=compression)
    report = sk.save(tmp_path / "b", after, base=tmp_path / "a", compression=compression)
    assert report.written_bytes < 0.04 * full.written_bytes
    assert_same(sk.load(tmp_path / "a"), before)
    shutil.rmtree(tmp_path / "a")
    assert_same(sk.load(tmp_path / "b"), after)
    assert_same(read_by_the_spec(tmp_path / "b"), after)


def test_fifty_sparse_steps_write_under_a_quarter_and_each_stands_alone(path):
    state, reports = weights((512, 512), BF16), []
    with sk.Checkpointer(path, incremental=True, keep=sk.Last(1)) as ckpt:
        for step in range(51):
            state = scatter(state, 0.01, seed=step)
            reports.append(ckpt.save(step, state).result())
            assert_same(ckpt.load(), state)
    full = reports[0].written_bytes
    assert np.mean([report.written_bytes for report in reports[1:]]) < 0.25 * full
    assert max(report.stored_bytes for report in reports) < 1.35 * full


def test_patches_serve_every_width_sharding_and_cast(tmp_path):
    types = ["i1", "u2", "f2", "f4", "i8", "f8", "c8", "c16"]
    before = {name: noise((136, 129), name, seed) for seed, name in enumerate(types)} | {
        "w": weights((512, 2048), BF16)
    }
    after = {name: scatter(array, 0.01) for name, array in before.items()}
    for name, tree, base in (("a", before, None), ("b", after, tmp_path / "a")):
        placed = {
            "w": jax.device_put(tree["w"], sharded(["x"])),
            "f4": np.asfortranarray(tree["f4"]),
        }
        sk.save(tmp_path / name, tree | placed, base=base)
    assert patch_counts(tmp_path / "b") == (16, 16)
    assert_same(sk.load(tmp_path / "b", memory_limit=16 << 20), after)
    like = {"w": abstract(after["w"].astype("f4"), sharded([None, "x"]))}
    wide = sk.load(tmp_path / "b", like, select="w")["w"]
    assert np.array_equal(wide, after["w"].astype("f4"))


def test_arrays_are_paired_by_name_when_leaves_come_and_go(tmp_path):
    before = {name: weights((8192,), seed=seed) for seed, name in enumerate("bcd")}
    sk.save(tmp_path / "a", before)
    after = {"a": weights((8192,), seed=9), "aa": 1, "b": scatter(before["b"], 0.01)}
    after["d"] = scatter(before["d"], 0.01)[:8000]
    sk.save(tmp_path / "b", after, base=tmp_path / "a")
    assert patch_counts(tmp_path / "b") == (1, 3)
    assert_same(sk.load(tmp_path / "b"), after)


def test_an_unchanged_tile_shares_its_patch_and_a_reverted_one_drops_it(tmp_path):
    before = [weights((65_536,), seed=seed) for seed in range(3)]
    after = [scatter(array, 0.02) for array in before]
    sk.save(tmp_path / "0", before)
    sk.save(tmp_path / "1", after, base=tmp_path / "0")
    last = [*after[:2], before[2]]
    assert sk.save(tmp_path / "2", last, base=tmp_path / "1").written_bytes < 2000
    assert patch_counts(tmp_path / "2") == (2, 3)
    assert_same(sk.load(tmp_path / "2"), last)


def test_sparse_weights_move_away_from_dense_moments_only_once(tmp_path):
    params, written = weights((512, 512), BF16), []
    for step in range(4):
        params = scatter(params, 0.002, seed=step)
        state = {"params": params, "moments": weights((512, 1024), seed=step)}
        base = tmp_path / str(step - 1) if step else None
        report = sk.save(tmp_path / str(step), state, base=base, compression="none")
        written.append((report.written_bytes - state["moments"].nbytes) / params.nbytes)
        assert report.stored_bytes < 1.05 * report.nbytes
        assert_same(sk.load(tmp_path / str(step)), state)
    assert written[1] > 1
    assert max(written[2:]) < 0.05


def test_a_checkpoint_of_version_1_is_patched_and_its_run_goes_on(tmp_path):
    releases.need_dtypes(*golden.DTYPE_NAMES.split())
    run = shutil.copytree(DATA / "golden" / "v1", tmp_path / "run")
    tree = golden.plain()
    tree["long"][0] = "x" + tree["long"][0][1:]
    tree["planes"][2][7] = 3
    with sk.Checkpointer(run, incremental=True) as ckpt:
        ckpt.save(1, tree).result()
        assert_same(ckpt.load(), tree)
        assert_same(ckpt.load(0), golden.plain())
    assert patch_counts(run / "1")[0] >= 1


def damage(step, is_patch, number):
    """Flips a bit in one patch, or in one tile that has a patch."""
    records = [r for r in stored_records(step) if (r.codec == PATCH) == is_patch]
    flip(records[number].file, records[number].offset + records[number].length // 2)
    return records[number].file


@pytest.fixture
def patched(path):
    """A run whose step 1 has a patch on each tile, and the tree of that step."""
    before = [weights((4096,), seed=i) for i in range(18)]
    after = [scatter(array, 0.01) for array in before]
    sk.save(path / "0", before)
    sk.save(path / "1", after, base=path / "0")
    assert patch_counts(path / "1") == (18, 18)
    return after


@pytest.mark.parametrize("is_patch", [False, True])
@pytest.mark.parametrize("number", [0, 9, 17])
def test_the_tenth_save_after_damage_to_a_patch_or_its_base_is_whole(
    path, patched, is_patch, number
):
    file = damage(path / "1", is_patch, number)
    for step in range(2, 12):
        sk.save(path / str(step), patched, base=path / str(step - 1))
    assert_same(sk.load(path / "11"), patched)
    for read in (sk.load, sk.verify):
        with pytest.raises(sk.CorruptError, match=f"{number} .*fails its checksum in {file.name}"):
            read(path / "1")


def test_a_new_patch_never_rests_on_a_damaged_tile(path, patched):
    for number in (8, 17):
        damage(path / "1", False, number)
    changed = [*patched[:8], scatter(patched[8], 0.01, seed=1), *patched[9:]]
    sk.save(path / "2", changed, base=path / "1")
    assert_same(sk.load(path / "2", select="8")[8], changed[8])
    # That save has met damage, so the next one checks everything.
    sk.save(path / "3", changed, base=path / "2")
    assert_same(sk.load(path / "3"), changed)


def test_a_lost_pack_of_patches_is_reported_and_not_built_on(path, patched):
    file = damage(path / "1", True, 0)
    file.unlink()
    with pytest.raises(sk.CorruptError, match=f"{file.name} is missing"):
        sk.load(path / "1")
    sk.save(path / "2", patched, base=path / "1")
    assert_same(sk.load(path / "2"), patched)


@pytest.mark.processes
def test_the_command_reads_patched_checkpoints(path, patched):
    code = """
import subprocess, sys
def run(*arguments):
    return subprocess.run([sys.executable, "-m", "shardkeep", *arguments]).returncode
first, second, copy = sys.argv[1:]
assert [run("verify", second), run("show", "--stats", second)] == [0, 0]
assert [run("convert", second, copy), run("diff", second, copy)] == [0, 0]
assert run("diff", first, second) == 1
"""
    scripts.run(code, path / "0", path / "1", path / "copy")
    assert patch_counts(path / "copy") == (0, 18)
    assert_same(sk.load(path / "copy"), patched)
