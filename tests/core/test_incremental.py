import os
import shutil

import numpy as np
import pytest

import shardkeep as sk
from tests.support import scripts
from tests.support.oracle import assert_same, flip, largest_pack, noise, scatter, size_of, weights


@pytest.mark.parametrize("compression", ["none", "float"])
def test_fine_tuning_writes_what_changed_and_each_step_stands_alone(tmp_path, compression):
    frozen = [weights((1024, 1024), seed=i) for i in range(10)]
    trees = [{"frozen": frozen, "adapter": weights((100, 1024), seed=100 + n)} for n in range(4)]
    with sk.Checkpointer(tmp_path, incremental=True, compression=compression) as ckpt:
        full, *later = [ckpt.save(n, trees[n]).result() for n in range(3)]
    with sk.Checkpointer(tmp_path, incremental=True, compression=compression) as ckpt:
        later.append(ckpt.save(3, trees[3]).result())
    assert all(report.written_bytes < 0.02 * full.written_bytes for report in later)
    assert later[-1].stored_bytes == size_of(tmp_path / "3")
    for step in (0, 2, 1, 3):
        assert_same(sk.load(tmp_path / str(step)), trees[step])
        shutil.rmtree(tmp_path / str(step))


def test_a_long_run_piles_up_neither_dead_bytes_nor_files(path):
    rng = np.random.default_rng(0)
    tree = [noise((16_384,), seed=i) for i in range(64)]
    with sk.Checkpointer(path, incremental=True, keep=sk.Last(1)) as ckpt:
        for step in range(120):
            for i in rng.integers(64, size=2):
                tree[i] = noise((16_384,), seed=1000 + 64 * step + i)
            report = ckpt.save(step, tree).result()
            assert report.stored_bytes < 2.05 * report.nbytes
            assert len(os.listdir(path / str(step))) <= 19
        assert_same(ckpt.load(), tree)


def test_tiles_are_shared_by_content_whatever_their_names(tmp_path):
    value = weights((1000, 1000))
    sk.save(tmp_path / "a", {"old": value}, compression="float")
    tree = {"new": value, "again": value.view(np.int32)}
    assert sk.save(tmp_path / "a", tree, base=tmp_path / "a", overwrite=True).written_bytes < 5000
    assert_same(sk.load(tmp_path / "a"), tree)


def test_a_base_that_cannot_serve_never_makes_a_bad_checkpoint(tmp_path):
    tree = [noise((1000,)), noise((9000,), seed=1)]
    with pytest.raises(sk.NotFoundError, match="base"):
        sk.save(tmp_path / "new", tree, base=tmp_path / "base")
    sk.save(tmp_path / "base", tree)
    flip(largest_pack(tmp_path / "base"), 0)
    sk.save(tmp_path / "again", tree[:1], base=tmp_path / "base")
    assert_same(sk.load(tmp_path / "again"), tree[:1])
    os.truncate(largest_pack(tmp_path / "base"), 10)
    sk.save(tmp_path / "new", tree, base=tmp_path / "base")
    assert_same(sk.load(tmp_path / "new"), tree)


def test_a_checkpointer_saves_in_full_when_its_base_is_gone(path):
    tree = noise((1000,))
    with sk.Checkpointer(path, incremental=True) as ckpt:
        ckpt.save(0, tree).result()
        next(path.glob("0/*.index")).unlink()
        ckpt.save(1, tree)
        assert_same(ckpt.load(), tree)


def frozen_tiles():
    """Small arrays are one tile each, so these spread over the whole of one pack."""
    return [weights((4096,), seed=i) for i in range(36)]


def damage(step, fraction):
    pack = largest_pack(step)
    flip(pack, int(fraction * (pack.stat().st_size - 1)))


def is_whole(step, tree):
    """Judged from a copy, so that this process learns nothing about the step itself."""
    copy = shutil.copytree(step, step.with_name(f"copy of {step.name}"))
    try:
        assert_same(sk.load(copy), tree)
    except sk.CorruptError:
        return False
    return True


@pytest.mark.parametrize("compression", ["none", "float"])
@pytest.mark.parametrize("memory_limit", [None, 4 << 20])
@pytest.mark.parametrize(("fraction", "first"), [(0, 0), (0.5, 2), (1, 1)])
@pytest.mark.parametrize("is_large", [False, True])
def test_the_next_save_after_damage_is_whole_and_warns(
    path, caplog, compression, memory_limit, fraction, first, is_large
):
    tree = [weights((1 << 17,), seed=i) for i in range(4)] if is_large else frozen_tiles()
    options = {"compression": compression, "memory_limit": memory_limit}
    with sk.Checkpointer(path, incremental=True, **options) as ckpt:
        for step in range(first + 1):
            ckpt.save(step, tree).result()
        damage(path / str(first), fraction)
        healing, later = [ckpt.save(first + n, tree).result() for n in (1, 2)]
    assert [is_whole(path / str(first + n), tree) for n in range(3)] == [False, True, True]
    (warning,) = caplog.records
    assert warning.levelname == "WARNING" and "is damaged" in warning.message
    if not is_large:
        # Only the damaged tile is written again.
        assert healing.written_bytes - later.written_bytes < 1.1 * tree[0].nbytes


def test_damage_under_a_shared_patch_is_found(tmp_path):
    before = weights((1 << 18,))
    after = scatter(before, 0.001)
    sk.save(tmp_path / "0", before)
    assert sk.save(tmp_path / "1", after, base=tmp_path / "0").written_bytes < 0.05 * after.nbytes
    damage(tmp_path / "1", 0.5)
    sk.save(tmp_path / "2", after, base=tmp_path / "1")
    assert_same(sk.load(tmp_path / "2"), after)


@pytest.mark.processes
@pytest.mark.parametrize("how", ["another process", "copied", "partly loaded", "failed verify"])
def test_what_this_process_cannot_vouch_for_is_all_checked(tmp_path, how):
    tree, base = frozen_tiles(), tmp_path / "base"
    sk.save(tmp_path / "original", tree)
    if how == "another process":
        code = "import sys, shardkeep as sk; sk.convert(sys.argv[1], sys.argv[2])"
        scripts.run(code, tmp_path / "original", base)
    elif how == "failed verify":
        base = tmp_path / "original"
    else:
        shutil.copytree(tmp_path / "original", base)
    if how == "partly loaded":
        sk.load(base, select="0")
    damage(base, 0.4)
    damage(base, 0.9)
    if how == "failed verify":
        with pytest.raises(sk.CorruptError):
            sk.verify(base)
    report = sk.save(tmp_path / "new", tree, base=base)
    assert_same(sk.load(tmp_path / "new"), tree)
    assert report.written_bytes < 0.1 * report.nbytes


@pytest.mark.processes
def test_a_forked_child_vouches_for_nothing_that_its_parent_wrote(tmp_path):
    code = """
import os, pathlib, sys, numpy as np, shardkeep as sk
folder, tree = pathlib.Path(sys.argv[1]), np.arange(10_000)
sk.save(folder / "base", tree)
with open(next(folder.glob("base/*.pack")), "r+b") as pack:
    pack.write(b"!")
if os.fork() == 0:
    sk.save(folder / "new", tree, base=folder / "base")
    os._exit(0)
os.wait()
"""
    scripts.run(code, tmp_path)
    assert_same(sk.load(tmp_path / "new"), np.arange(10_000))
