"""A run with local steps resumes from the newest that survives, or raises."""

import os
import resource
import shutil
import signal
import stat
import time

import numpy as np
import pytest

import shardkeep as sk
from tests.local_steps.runs import Run
from tests.support import golden, scripts
from tests.support.oracle import assert_same, flip, noise
from tests.support.paths import ROOT

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path).using(replicas=0)


def tree(value):
    return {"value": value, "w": np.arange(500) + value}


def train(run, until=0, sign=1):
    """The step that it resumed from, and that step's value."""
    with run.open() as ckpt:
        state, last = ckpt.restore_or(tree(0))
        assert_same(state, tree(state["value"]))
        for step in range((last or 0) + 1, until + 1):
            ckpt.maybe_save(step, tree(sign * step))
    return last, state["value"]


def without_local(run):
    return run.using(local=None, local_every=None, replicas=1)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("restart", [lambda run: run.on(1), without_local])
def test_a_run_that_has_only_local_steps_raises_where_they_are_out_of_reach(run, restart):
    train(run, 8)
    with pytest.raises(sk.MismatchError, match=r"local step 8.*To start over, remove the folder"):
        train(restart(run), 2)
    assert train(run) == (8, 8)

    shutil.rmtree(run.directory)
    assert train(restart(run), 10) == (None, 0)


def test_a_job_without_local_goes_back_only_after_a_rollback(run):
    train(run, 18)
    with pytest.raises(sk.MismatchError, match=r"local step 18.*rollback\(10\)"):
        train(without_local(run))
    without_local(run).open().rollback(10)
    assert train(without_local(run)) == train(run) == (10, 10)


def test_the_run_file_shows_hosts_to_be_ahead_without_a_close(run):
    def resumes_without_local():
        try:
            return train(without_local(run)) == (10, 10)
        except sk.MismatchError as error:
            assert "local step 12" in str(error)
            return False

    with run.open() as ckpt:
        for step in range(1, 13):
            ckpt.maybe_save(step, tree(step))
            ckpt.wait()
        # The file is written in the background.
        deadline = time.monotonic() + 50
        while resumes_without_local():
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_new_hosts_name_the_lost_step_and_it_never_comes_back(run):
    train(run, 18)
    with pytest.warns(RuntimeWarning, match="No host has local step 18.* from step 10"):
        assert train(run.on(1)) == (10, 10)
    assert train(run) == (18, 18)
    # Its first save goes to the directory alone.
    with pytest.warns(RuntimeWarning, match="No host has local step 18"):
        train(run.on(1).using(every=11, local_every=100), 11, sign=-1)
    assert train(run) == (11, -11)


def test_a_returning_host_names_the_step_that_was_lost(run):
    run = run.using(every=None)
    train(run, 4)
    shutil.copytree(run.folder(0), run.folder(1))
    train(run.on(1), 12)
    with pytest.warns(RuntimeWarning, match="No host has local step 12.* from step 4"):
        assert train(run, 6, sign=-1) == (4, 4)
    shutil.copytree(run.folder(1), run.folder(0), dirs_exist_ok=True)
    assert train(run) == (6, -6)


def test_a_host_whose_folder_cannot_be_read_is_not_taken_for_lost(run):
    train(run, 14)
    run.folder(1).symlink_to(run.folder(1))
    with pytest.raises(sk.MismatchError, match=r"(?s)local step 14.*cannot be read"):
        train(run.on(1))


def test_a_run_whose_only_step_is_damaged_on_the_hosts_raises(run):
    train(run, 4)
    flip(next(run.step_folder(0).glob("*.pack")), 10)
    with pytest.raises(sk.CorruptError, match=r"(?s)every step.*Local step 4 is damaged"):
        train(run, 2)
    assert run.held(0) == [4]


@pytest.mark.parametrize("how", ["link", "dots", "move"])
def test_local_steps_follow_the_run_under_any_path(run, how):
    train(run, 14)
    other = run.top / "other"
    if how == "link":
        other.symlink_to(run.directory)
    elif how == "dots":
        other = run.folder(0) / ".." / "run"
    else:
        run.directory.rename(other)
    run = run.using(directory=other)
    assert train(run, 16) == (14, 14)
    assert (train(run), run.held(0)) == ((16, 16), [16])


def test_a_copy_of_a_run_goes_on_beside_the_original(run):
    train(run, 14)
    fork = run.using(directory=shutil.copytree(run.directory, run.top / "fork"))
    late = run.using(directory=shutil.copytree(run.directory, run.top / "late"))
    assert train(fork, 18, sign=-1) == (14, 14)
    assert train(run, 16) == (14, 14)
    assert (train(fork), train(run), run.held(0)) == ((18, -18), (16, 16), [16, 18])
    with pytest.warns(RuntimeWarning) as caught:
        assert train(late) == (10, 10)
    assert "No host has local step 14" in str(caught[0].message)


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_copy_does_not_become_its_original_when_that_is_renamed(run, goes_on):
    train(run, 14)
    fork = run.using(directory=shutil.copytree(run.directory, run.top / "fork"))
    last = 16 if goes_on else 14
    train(run, last)
    run = run.using(directory=run.directory.rename(run.top / "renamed"))
    assert train(fork, 18, sign=-1) == (last, last)
    assert train(run, 22) == (last, last)
    assert (train(fork), train(run), run.held(0)) == ((18, -18), (22, 22), [18, 22])


def test_a_copy_that_has_saved_never_takes_its_renamed_originals_later_step(run):
    train(run, 14)
    fork = run.using(directory=shutil.copytree(run.directory, run.top / "fork"))
    run = run.using(directory=run.directory.rename(run.top / "renamed"))
    train(fork.using(every=15), 15, sign=-1)
    train(run, 18)
    with pytest.warns(RuntimeWarning, match="No host has a local step"):
        assert train(fork) == (15, -15)
    assert train(run) == (18, 18)


def test_a_moved_run_still_names_a_lost_step_after_a_save_to_its_directory(run):
    train(run, 14)
    run = run.using(directory=run.directory.rename(run.top / "renamed"))
    train(run.using(every=15), 15)
    shutil.rmtree(run.top / "renamed/15")
    with pytest.warns(RuntimeWarning, match="No host has local step 14"):
        assert train(run.on(1)) == (10, 10)


def test_a_copy_behind_its_originals_link_leaves_the_originals_step(run):
    first = run.using(directory=run.top / "first")
    (run.top / "first").mkdir()
    run.directory.symlink_to("first")
    train(run, 14)
    shutil.copytree(run.top / "first", run.top / "second")
    run.directory.unlink()
    run.directory.symlink_to("second")
    assert train(run, 18, sign=-1) == (14, 14)
    assert (train(first), train(run)) == ((14, 14), (18, -18))


def test_a_run_that_is_copied_to_a_bucket_goes_on_from_its_local_step(run, s3):
    train(run.using(every=None), 8)
    moved = run.using(directory=s3.upload(run.directory, "moved"), storage_options=s3.options)
    assert train(moved, 12, sign=-1) == (8, 8)
    assert (train(moved), train(run)) == ((12, -12), (8, 8))


@pytest.mark.parametrize("restart", [lambda run: run.on(1), without_local], ids=["local", "none"])
def test_a_deletion_does_not_let_an_abandoned_step_come_back(run, restart):
    train(run, 14)
    shutil.copytree(run.folder(0), run.folder(1))
    train(run.on(1), 16)
    with run.on(1).open() as ckpt:
        ckpt.delete(16)
    assert train(restart(run.using(local_every=100)).using(every=11), 11, sign=-1) == (10, 10)
    assert train(run) == (11, -11)


def test_deleting_an_old_hosts_step_does_not_hide_that_a_later_one_is_lost(run):
    train(run, 14)
    shutil.copytree(run.folder(0), run.folder(1))
    train(run.on(1), 16)
    with run.open() as ckpt:
        ckpt.delete(14)
    with pytest.warns(RuntimeWarning, match="No host has local step 16"):
        assert train(run) == (10, 10)


def test_two_runs_behind_one_path_keep_their_steps(run):
    for name in ("first", "second"):
        (run.top / name).mkdir()
    run.directory.symlink_to("first")
    train(run, 8)
    run.directory.unlink()
    run.directory.symlink_to("second")
    with pytest.warns(RuntimeWarning, match="Local step 8 is of an earlier run"):
        assert train(run, 2, sign=-1) == (None, 0)
    assert train(run) == (2, -2)
    assert train(run.using(directory=run.top / "first")) == (8, 8)


@pytest.mark.parametrize("step", [10, 14])
@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_a_lost_run_file_costs_no_step_and_a_rollback_mends_it(run, fault, step):
    train(run, 14)
    file = run.directory / "run.shardkeep"
    flip(file, 60) if fault == "damaged" else file.unlink()
    before = contents(run.top)
    with pytest.raises(sk.CheckpointError, match=r"(?s)run\.shardkeep.*`rollback`"):
        train(run, 16)
    assert contents(run.top) == before
    with run.open() as ckpt:
        ckpt.rollback(step)
    assert train(run, 16) == (step, step)
    assert train(run) == (16, 16)


@pytest.mark.parametrize(
    "restart", [lambda run: run, lambda run: run.on(1), without_local], ids=["same", "new", "none"]
)
def test_a_loop_that_forgets_to_resume_cannot_save_below_a_local_step(run, restart):
    train(run, 8)
    with pytest.raises(sk.AlreadyExistsError, match="step 2 is below local step 8"):  # noqa: SIM117
        with restart(run).open() as ckpt:
            ckpt.save(2, tree(-2))
    assert (train(run), without_local(run).open().steps()) == ((8, 8), [])


@pytest.mark.parametrize("resumes", [False, True])
def test_overwrite_disowns_the_later_steps_of_hosts_that_are_away(run, resumes):
    train(run, 8)
    shutil.copytree(run.folder(0), run.folder(1))
    with run.on(1).using(overwrite=True).open() as ckpt:
        if resumes:
            ckpt.restore_or(tree(0))
        ckpt.maybe_save(2, tree(-2))
    shutil.copytree(run.folder(0), run.folder(1), dirs_exist_ok=True)
    assert train(run.on(1)) == (2, -2)


@pytest.fixture
def small_disk():
    """Files of more than 64 KiB cannot be written."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limit[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    signal.signal(signal.SIGXFSZ, handler)


def test_close_raises_if_the_last_local_save_has_failed(run, small_disk):
    too_large = noise((1 << 16,), np.uint32)
    ckpt = run.open()
    with pytest.warns(RuntimeWarning, match="local step 2 .* failed"):
        ckpt.maybe_save(2, too_large)
        ckpt.maybe_save(4, tree(4))
    ckpt.close()

    # It would have replaced step 4, which therefore stays.
    ckpt = run.using(overwrite=True).open()
    ckpt.maybe_save(2, too_large)
    with pytest.warns(RuntimeWarning), pytest.raises(sk.StorageError, match="File too large"):
        ckpt.close()
    ckpt.close()
    assert train(run) == (4, 4)


class Interruption:
    """A leaf that calls a function when a load first asks for its state."""

    def __init__(self, *calls):
        self.calls = list(calls)

    def get_state(self):
        if self.calls:
            self.calls.pop()()
        return 0

    def set_state(self, state):
        pass


@pytest.mark.parametrize(
    "read", [lambda c, like: c.load(like=like), lambda c, like: c.restore_or(like)[0]]
)
def test_a_reader_starts_again_if_the_trainer_replaces_the_local_step(run, read):
    def save(step):
        trainer.maybe_save(step, tree(step) | {"data": Interruption()})
        trainer.wait()

    with run.open() as trainer, run.open() as reader:
        save(2)
        state = read(reader, tree(0) | {"data": Interruption(lambda: save(4))})
        assert_same(state["w"], tree(4)["w"])
        save(6)
        assert reader.load(at="value") == 6


def test_local_steps_are_private(run):
    usual = os.umask(0o022)
    try:
        train(run, 2)
    finally:
        os.umask(usual)
    assert stat.S_IMODE(run.step_folder(0).stat().st_mode) == 0o700


@pytest.mark.processes
def test_another_accounts_step_stops_only_the_run_that_needs_it():
    code = """
        import pathlib, tempfile
        def resume(name):
            with sk.Checkpointer(top / name, local=top / "shm", replicas=0) as ckpt:
                step = ckpt.restore_or(0)[0] + 1
                ckpt.maybe_save(step, step)
            return step

        with tempfile.TemporaryDirectory() as folder:
            top = pathlib.Path(folder)
            assert [resume("theirs"), resume("theirs")] == [1, 2]
            (theirs,) = (top / "shm").iterdir()
            theirs.chmod(0)
            if is_root := os.geteuid() == 0:
                top.chmod(0o777)
                (top / "shm").chmod(0o1777)
                os.seteuid(65534)
            assert [resume("ours"), resume("ours")] == [1, 2]
            assert len(list((top / "shm").iterdir())) == 2
            try:
                resume("theirs")
            except sk.MismatchError as error:
                print(error)
            if is_root:
                os.seteuid(0)
    """
    out, _ = scripts.run(code)
    assert "local step 2. It may be whole" in out


@pytest.mark.parametrize("version", [1, 2])
def test_the_golden_runs_resume_and_go_on(tmp_path, version):
    shutil.copytree(ROOT / f"tests/data/golden/run-file-{version}", tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)
    with sk.Checkpointer(tmp_path / "run", local=tmp_path / "host", replicas=0) as ckpt:
        assert_same(ckpt.restore_or(golden.counted(0)), (golden.counted(12), 12))
        assert ckpt.steps() == [10, 12]
        assert contents(tmp_path) == before
        ckpt.maybe_save(13, golden.counted(13))
    with sk.Checkpointer(tmp_path / "run", local=tmp_path / "host", replicas=0) as ckpt:
        assert_same(ckpt.restore_or(golden.counted(0)), (golden.counted(13), 13))
