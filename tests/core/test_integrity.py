import errno
import os
import shutil
import signal
import time

import numpy as np
import pytest

import shardkeep as sk
from shardkeep._load import api as load_api
from shardkeep._save import pending
from tests.support import scripts
from tests.support.oracle import assert_same, flip, largest_pack, noise, weights

pytestmark = pytest.mark.engine


TREE = {"params": {"embed": weights((600, 600)), "bias": weights((7,))}, "step": 3}


@pytest.mark.parametrize("compression", ["none", "float"])
def test_a_flipped_bit_is_an_error_that_names_the_file(path, compression):
    sk.save(path, TREE, compression=compression)
    rng = np.random.default_rng(0)
    for file in path.iterdir():
        for byte, bit in zip(
            rng.integers(file.stat().st_size, size=130), rng.integers(8, size=130), strict=True
        ):
            flip(file, byte, bit)
            for call in (sk.load, sk.verify):
                with pytest.raises(sk.CorruptError, match=file.name) as caught:
                    call(path)
                assert file.suffix != ".pack" or "params/" in str(caught.value)
            flip(file, byte, bit)
    assert sk.verify(path) is None


@pytest.mark.parametrize("keep", [None, 0, 0.5, 0.999, 2])
@pytest.mark.parametrize("pattern", ["*.pack", "*.index", "root.*"])
def test_a_missing_truncated_or_grown_file_is_an_error_that_names_it(path, pattern, keep):
    sk.save(path, TREE)
    (file,) = path.glob(pattern)
    file.unlink() if keep is None else os.truncate(file, int(file.stat().st_size * keep))
    for call in (sk.load, sk.verify):
        with pytest.raises(sk.CorruptError, match=file.name):
            call(path)


def test_verify_lists_all_damage_and_whole_leaves_still_load(path):
    tree = {name: noise((1000,), seed=i) for i, name in enumerate("abc")}
    sk.save(path, tree)
    flip(largest_pack(path), 10)
    flip(largest_pack(path), 8010)
    with pytest.raises(
        sk.CorruptError, match=r"damaged:\n  a \[0:1000\] fails.*\n  c .* byte 8000$"
    ):
        sk.verify(path)
    assert_same(sk.load(path, select="b"), {"b": tree["b"]})


def test_a_path_that_is_no_checkpoint_says_what_it_is(tmp_path):
    sk.save(tmp_path / "run/10", 1)
    (tmp_path / "file").touch()
    (tmp_path / "empty").mkdir()
    expected = {
        "none": "does not exist",
        "file": "not a folder",
        "empty": "has no root",
        "run": "run/10",
    }
    for name, message in expected.items():
        with pytest.raises(FileNotFoundError, match=message) as caught:
            sk.load(tmp_path / name)
        assert isinstance(caught.value, sk.NotFoundError)


def test_overwrite_replaces_the_checkpoint_and_nothing_else(path):
    sk.save(path, TREE)
    with pytest.raises(sk.AlreadyExistsError, match="overwrite=True"):
        sk.save(path, 2)
    foreign = [path / "notes.txt", path / "mine.pack", path / "data/weights.index"]
    (path / "data").mkdir()
    for file in foreign:
        file.write_text("mine")
    flip(path / "root.shardkeep", 50)
    sk.save(path, 2, overwrite=True)
    assert sk.load(path) == 2
    assert set(path.rglob("*")) == {*foreign, path / "data", path / "root.shardkeep"}


def test_a_save_does_not_move_in_with_other_files_unasked(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(FileExistsError, match=r"thesis\.tex"):
        sk.save(tmp_path, 1)
    with pytest.raises(sk.AlreadyExistsError, match="is a file"):
        sk.save(tmp_path / "thesis.tex", 1, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_copied_or_read_only_checkpoint_is_a_checkpoint(tmp_path):
    sk.save(tmp_path / "a", TREE)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.rmtree(tmp_path / "a")
    (tmp_path / "b").chmod(0o555)
    assert_same(sk.load(tmp_path / "b"), TREE)


@pytest.mark.processes
def test_a_full_disk_leaves_the_old_checkpoint_and_no_debris(path):
    sk.save(path, TREE)
    before = set(path.iterdir())
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, -1))
        try:
            sk.save(sys.argv[1], np.arange(4_000_000), overwrite=True, compression="none")
        except sk.StorageError as error:
            print(error.errno, error)
    """
    out, _ = scripts.run(code, path)
    assert out.startswith(f"{errno.EFBIG} ")
    assert f"cannot write {path}" in out
    assert set(path.iterdir()) == before
    assert_same(sk.load(path), TREE)


OVERWRITER = """
    base = np.arange(1_500_000)
    for n in range(10**6):
        sk.save(sys.argv[1], {"n": n, "a": base + n, "b": base - n}, overwrite=True)
        print(n)
"""


def assert_one_generation(tree):
    assert_same(
        [tree["a"], tree["b"]], [np.arange(1_500_000) + sign * tree["n"] for sign in (1, -1)]
    )


@pytest.mark.processes
def test_a_killed_overwrite_leaves_the_old_or_the_new_checkpoint(path):
    for delay in np.random.default_rng(0).uniform(0, 0.08, 20):
        with scripts.start(OVERWRITER, path) as process:
            process.stdout.readline()
            time.sleep(delay)
            process.send_signal(signal.SIGKILL)
        assert_one_generation(sk.load(path))
    sk.save(path, 1, overwrite=True)
    assert os.listdir(path) == ["root.shardkeep"]


@pytest.mark.processes
def test_a_reader_that_races_overwrites_gets_one_generation_or_is_told_so(path):
    with scripts.start(OVERWRITER, path) as first, scripts.start(OVERWRITER, path) as second:
        try:
            first.stdout.readline()
            loaded = 0
            while loaded < 30:
                try:
                    assert_one_generation(sk.load(path))
                    loaded += 1
                except sk.NotFoundError as error:
                    assert "replaced while" in str(error)
            assert (first.poll(), second.poll()) == (None, None)
        finally:
            first.kill()
            second.kill()
    assert_one_generation(sk.load(path))


def test_a_load_starts_again_if_the_checkpoint_is_replaced_under_it(path, monkeypatch):
    def replace_first(*arguments):
        monkeypatch.undo()
        sk.save(path, np.arange(5), overwrite=True)
        return load_api.Reader(*arguments)

    sk.save(path, np.arange(3))
    monkeypatch.setattr(load_api, "Reader", replace_first)
    assert_same(sk.load(path), np.arange(5))


def test_of_racing_saves_exactly_one_wins(tmp_path, monkeypatch):
    # Saves of one process would queue up, and not race.
    monkeypatch.setattr(pending, "saves_to", lambda *_: [])
    for attempt in range(20):
        folder, w = tmp_path / str(attempt), TREE["params"]["embed"]
        futures = [sk.save_async(folder, {"who": who, "w": w}) for who in range(3)]
        errors = [type(future.exception()) for future in futures]
        assert errors.pop(sk.load(folder)["who"]) is type(None)
        assert errors == [sk.AlreadyExistsError] * 2
        assert len(os.listdir(folder)) == 3
