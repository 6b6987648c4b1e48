import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardkeep as sk
from shardkeep import _engine
from shardkeep._training import checkpointer, schedule
from shardkeep._training.steps.folder import RunFolder
from tests.support import scripts
from tests.support.oracle import assert_bits, assert_same, flip, largest_pack, noise, sharded


def state(step):
    return {"step": step, "w": noise((100,), seed=step)}


def run(folder, steps, losses=None, **options):
    with sk.Checkpointer(folder, **options) as ckpt:
        for step in steps:
            ckpt.maybe_save(
                step, state(step), metrics=losses and {"loss": jnp.float32(losses[step])}
            )
    return ckpt.steps()


def test_a_fresh_run_gets_its_state_back_and_a_later_one_resumes(path):
    fresh = {"w": jax.device_put(np.zeros(8, np.float32), sharded(["x"]))}
    with sk.Checkpointer(path, every=3, metadata={"run": "a"}) as ckpt:
        got, last = ckpt.restore_or(fresh)
        assert (got is fresh, last, ckpt.latest_step(), ckpt.steps()) == (True, None, None, [])
        with pytest.raises(sk.NotFoundError, match="has no steps"):
            ckpt.load()
        saved = [ckpt.maybe_save(n, {"w": fresh["w"] + n}, metrics={"n": n}) for n in range(8)]
        assert saved == [n % 3 == 0 for n in range(8)]
    with sk.Checkpointer(path, every=3) as ckpt:
        got, last = ckpt.restore_or(fresh)
        assert (last, got["w"].sharding, ckpt.steps()) == (6, fresh["w"].sharding, [0, 3, 6])
        assert_bits(got["w"], np.full(8, 6, np.float32))
        assert_bits(ckpt.load(3, dtype=np.float16)["w"], np.full(8, 3, np.float16))
        assert (ckpt.metrics(3), sk.describe(path / "3").metadata) == ({"n": 3}, {"run": "a"})
        assert not ckpt.maybe_save(6, got)
    with pytest.raises(sk.MismatchError, match="closed"):
        ckpt.save(9, got)


def test_a_step_that_saves_nothing_touches_neither_tree_nor_metrics(path):
    class Untouchable:
        def __getattribute__(self, name):
            raise AssertionError(name)

    with sk.Checkpointer(path, every=10) as ckpt:
        assert not ckpt.maybe_save(np.int64(3), Untouchable(), metrics=Untouchable())


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"every_seconds": 10}, [9, 17, 25, 33, 41, 49]),
        ({"max_overhead": 0.1}, [0, 18, 36]),
        ({"every": 25, "every_seconds": 20}, [0, 18, 25, 43]),
    ],
)
def test_saves_by_the_clock(path, monkeypatch, options, expected):
    """Each step takes a second, and each save stalls the loop for two."""
    clock, start = Clock(), checkpointer.save_api.start

    def slow_start(*arguments, **keywords):
        clock.now += 2
        return start(*arguments, **keywords)

    monkeypatch.setattr(checkpointer.save_api, "start", slow_start)
    for module in (checkpointer, schedule):
        monkeypatch.setattr(module, "time", clock)
    with sk.Checkpointer(path, **options) as ckpt:
        for step in range(50):
            clock.now += 1
            ckpt.maybe_save(step, step)
            ckpt.wait()
        assert ckpt.steps() == expected


NAN = float("nan")
LOSSES = [5, 1, NAN, 3, 0.5, 9, NAN, 4, 8, NAN]


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (None, list(range(10))),
        ([], [9]),
        (sk.Last(3), [7, 8, 9]),
        (sk.Best(2, "loss"), [1, 4, 9]),
        (sk.Best(2, "loss", mode="max"), [5, 8, 9]),
        ([sk.Every(4), sk.Last(1), sk.Best(2, "loss")], [0, 1, 4, 8, 9]),
        (sk.Within(3600), list(range(10))),
    ],
)
def test_retention_is_the_same_with_and_without_restarts(tmp_path, keep, expected):
    assert run(tmp_path / "once", range(10), LOSSES, keep=keep) == expected
    for step in range(10):
        kept = run(tmp_path / "restarted", [step], LOSSES, keep=keep)
    assert kept == expected == sorted(map(int, os.listdir(tmp_path / "restarted")))


def test_within_lets_old_steps_go(path):
    run(path, [1, 2])
    time.sleep(0.3)
    assert run(path, [3], keep=sk.Within(0.2)) == [3]


def test_deleting_holds_up_no_save_and_follows_a_durable_step(path, monkeypatch):
    release, delete, newest_at_deletion = threading.Event(), _engine.delete, {}

    def slow_delete(folder):
        newest_at_deletion[int(os.path.basename(folder))] = RunFolder(str(path)).steps()[-1]
        assert release.wait(60)
        delete(folder)

    monkeypatch.setattr(_engine, "delete", slow_delete)
    with sk.Checkpointer(path, keep=sk.Last(1)) as ckpt:
        for step in range(4):
            ckpt.save(step, state(step)).result()
        release.set()
        assert ckpt.steps() == [3]
    assert [newest > step for step, newest in newest_at_deletion.items()] == [True] * 3


def test_a_failed_save_raises_from_the_next_call_and_deletes_nothing(path):
    with sk.Checkpointer(path, every=2, keep=sk.Last(1)) as ckpt:
        ckpt.save(0, state(0)).result()
        calls = [lambda: ckpt.maybe_save(99, 0), lambda: ckpt.save(50, 0), ckpt.wait, ckpt.close]
        for step, call in enumerate(calls, 1):
            (path / str(step)).touch()
            ckpt.save(step, state(step)).exception()
            with pytest.raises(sk.AlreadyExistsError, match=f"{step} is a file"):
                call()
        assert ckpt.steps() == [0]


@pytest.mark.parametrize("damage", ["pack", "root", "no root"])
def test_a_damaged_step_is_set_aside_and_can_be_saved_again(path, damage):
    run(path, [1, 2])
    root = path / "2/root.shardkeep"
    root.unlink() if damage == "no root" else flip(
        root if damage == "root" else largest_pack(path / "2"), 60
    )
    with sk.Checkpointer(path) as ckpt:
        with pytest.warns(RuntimeWarning, match=r"Step 2 is damaged.* from step 1.*2\.damaged"):
            assert_same(ckpt.restore_or(state(0)), (state(1), 1))
        ckpt.save(2, state(2))
        assert_same(ckpt.restore_or(state(0)), (state(2), 2))
    assert sorted(os.listdir(path)) == ["1", "2", "2.damaged"]


def test_a_run_never_restarts_from_scratch_silently(path):
    run(path, [1, 2])
    with pytest.raises(sk.MismatchError, match="other"):
        sk.Checkpointer(path).restore_or({"other": 1})
    for step in "12":
        flip(largest_pack(path / step), 0)
    for _ in range(2):
        with pytest.raises(sk.CorruptError, match="every step"):
            sk.Checkpointer(path).restore_or(state(0))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("5/_CHECKPOINT_METADATA", "_METADATA is missing"),
        ("step_5", "plain number"),
        ("005", "plain number"),
        (".", "is a checkpoint"),
        ("5", "link"),
    ],
)
def test_a_folder_that_only_looks_fresh_is_refused(path, name, message):
    (path / name).parent.mkdir(parents=True, exist_ok=True)
    if message == "link":
        (path / name).symlink_to("unmounted")
    elif name.endswith("_METADATA"):
        (path / name).write_text("{}")
    else:
        sk.save(path / name, 1)
    with pytest.raises(sk.CheckpointError, match=message):
        sk.Checkpointer(path).restore_or(0)


def test_another_hosts_debris_in_a_saved_step_goes_once_it_is_old(path):
    (path / "0").mkdir(parents=True)
    debris = [path / f"0/{'a' * 32}-{rest}" for rest in (f"{1:016x}-1.pending", "p0-0.pack")]
    for file in debris:
        file.write_text("from a save that may still be running")
    with sk.Checkpointer(path) as ckpt:
        for step, expected in enumerate([True, False]):
            ckpt.save(step, state(step))
            ckpt.wait()
            assert [file.exists() for file in debris] == [expected] * 2
            expected and os.utime(debris[0], (0, 0))
        assert_same(ckpt.load(0), state(0))


STALLED_SAVE = """
    from shardkeep._save import snapshot
    feed = snapshot.feed
    def stall(*arguments, **keywords):
        feed(*arguments, **keywords)
        input()
    snapshot.feed = stall
    sk.save(sys.argv[1], np.arange(3_000_000), compression="none")
"""


def test_only_the_debris_of_dead_saves_is_reclaimed(path, tmp_path):
    sk.save(tmp_path / "other run", state(0))
    path.mkdir()
    (path / "0").symlink_to(tmp_path / "other run")
    foreign = [path / name for name in ("notes.txt", "3/notes.txt", "007/x", "logs/x", "4")]
    for file in foreign:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    with (
        scripts.start(STALLED_SAVE, path / "1", stdin=-1) as dead,
        scripts.start(STALLED_SAVE, path / "2", stdin=-1) as alive,
    ):
        while len({file.parent for file in path.glob("[12]/*.pack")}) < 2:
            time.sleep(0.01)
        dead.kill()
        dead.wait()
        assert run(path, [8, 9], keep=sk.Last(1)) == [0, 9]
        assert not (path / "1").exists()
        assert alive.communicate("\n")[1] == ""
    assert_bits(sk.load(path / "2"), np.arange(3_000_000))
    assert_same(sk.load(path / "0"), state(0))
    assert all(file.read_text() == "mine" for file in foreign)


def test_sigterm_saves_the_next_step_and_waits_for_it(path):
    before = signal.getsignal(signal.SIGTERM)
    with sk.Checkpointer(path, every=100) as ckpt:
        for step in range(1, 50):
            if step == 7:
                signal.raise_signal(signal.SIGTERM)
            ckpt.maybe_save(step, state(step))
            if ckpt.preempted:
                break
        assert_same(sk.load(path / "7"), state(step))
    assert signal.getsignal(signal.SIGTERM) == before


def test_sigterm_reaches_chained_handlers_and_outlasts_a_failed_save(path):
    heard, before = [], signal.getsignal(signal.SIGTERM)
    with sk.Checkpointer(path, every=100) as ckpt:
        ours = signal.signal(signal.SIGTERM, lambda *args: [heard.append(1), ours(*args)])
        ckpt.save(1, 1)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(sk.UnsupportedError):
            ckpt.save(2, object())
        assert (heard, ckpt.preempted) == ([1], False)
        assert ckpt.maybe_save(3, 3) and ckpt.preempted
        signal.signal(signal.SIGTERM, ours)
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_forked_worker_can_still_be_terminated(path):
    code = """
        import multiprocessing
        with sk.Checkpointer(sys.argv[1], every=1):
            ready = multiprocessing.Event()
            fork = multiprocessing.get_context("fork")
            worker = fork.Process(target=lambda: [ready.set(), time.sleep(100)])
            worker.start()
            ready.wait()
            worker.terminate()
            worker.join()
        print(worker.exitcode)
    """
    assert scripts.run(code, path)[0] == f"{-signal.SIGTERM}\n"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: sk.Checkpointer(p, every=0), "every must be"),
        (lambda p: sk.Checkpointer(p, max_overhead=2), "below 1"),
        (lambda p: sk.Checkpointer(p, keep=3), "keep takes"),
        (lambda p: sk.Checkpointer(p, compression="zstd"), "compression must be"),
        (lambda p: sk.Checkpointer(p, evry=3), "evry"),
        (lambda p: sk.Checkpointer(p).save(-1, 0), "step must be"),
        (lambda p: sk.Checkpointer(p).save(1, 0, metrics={"loss": np.ones(2)}), "metrics/loss"),
        (lambda p: sk.Best(1, "loss", mode="lowest"), "mode must be"),
        (lambda p: sk.Last(0), "n must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(path, make, message):
    with pytest.raises((sk.CheckpointError, TypeError), match=message):
        make(path)
    assert not path.exists()
