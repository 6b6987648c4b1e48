import os
import shutil

import numpy as np
import pytest

import shardkeep as sk
from tests.support.oracle import assert_same, flip, largest_pack, noise, size_of, weights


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
    with pytest.raises(sk.CorruptError, match="without a base"):
        sk.save(tmp_path / "new", tree[:1], base=tmp_path / "base")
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
