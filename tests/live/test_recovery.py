"""Restarts, rivals, damage, lag and clean-up."""

import json
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import shardkeep as sk
from shardkeep import _engine
from shardkeep._live.follower import Follower
from shardkeep._live.rehearsal import Rehearsal
from tests.live.histories import (
    History,
    assert_weights,
    eventually,
    follow_until,
    full,
    kinds,
    parts,
    publish,
    records,
)
from tests.support import scripts
from tests.support.oracle import flip, largest_pack

pytestmark = pytest.mark.engine


@pytest.fixture
def following(monkeypatch):
    """Subscribers look at their folder only while this event is set."""
    is_open, attempt = threading.Event(), Follower._attempt
    turn = threading.Lock()

    def gated(self, pause):
        with turn:
            return attempt(self, pause) if is_open.is_set() else 0.01

    def pause():
        with turn:
            is_open.clear()

    is_open.set()
    is_open.pause = pause
    monkeypatch.setattr(Follower, "_attempt", gated)
    return is_open


def publish_with_fulls(out, history, numbers):
    """Waits for each full version, so that none is put off."""
    for number in numbers:
        out.publish(number, history[number]).result()
        assert out._outlet.background.outcome() is None


def test_a_sampler_leaves_a_history_that_the_trainer_has_rolled_back(path):
    abandoned, resumed = History(), History(branch=1)
    with sk.Subscriber(path) as feed:
        with sk.Publisher(path) as out:
            publish(out, abandoned, range(6))
        params, _ = feed.update(at_least=5)
        with sk.Publisher(path) as out:
            publish(out, resumed, [3])
            params = follow_until(feed, params, 3)
            assert_weights(params, resumed[3])
            with pytest.raises(TimeoutError):
                feed.update(params, at_least=5, timeout=0.05)
            publish(out, resumed, [4, 5])
            assert_weights(feed.update(params, at_least=5)[0], resumed[5])


def test_a_number_that_is_published_again_is_another_version(path, following):
    abandoned, resumed = History(), History(branch=1)
    with sk.Subscriber(path) as feed:
        with sk.Publisher(path) as out:
            publish(out, abandoned, range(3))
        params, _ = feed.update(at_least=2)
        following.pause()
        with sk.Publisher(path) as out:
            publish(out, resumed, [1, 2])
        following.set()
        eventually(lambda: feed.update(params)[0] is not params)
        assert_weights(feed.update(params)[0], resumed[2])


def test_a_sampler_follows_a_folder_that_starts_anew(path, following):
    with sk.Subscriber(path) as feed:
        with sk.Publisher(path) as out:
            publish(out, History(), range(2))
        params, _ = feed.update(at_least=1)
        following.pause()
        shutil.rmtree(path)
        with sk.Publisher(path) as out:
            publish(out, History(branch=1), [6, 7])
        following.set()
        assert_weights(feed.update(params, at_least=7)[0], History(branch=1)[7])


@pytest.mark.parametrize("is_claim_swept", [False, True])
def test_a_new_publisher_stops_the_old_one(path, is_claim_swept):
    old_history, new_history = History(), History(branch=1)
    with sk.Publisher(path) as old, sk.Publisher(path, full_every=1) as new:
        publish(old, old_history, range(2))
        last = 4 if is_claim_swept else 1
        publish_with_fulls(new, new_history, range(1, last + 1))
        for number in (2, 3):
            with pytest.raises(sk.AlreadyExistsError, match="another publisher has taken over"):
                old.publish(number, old_history[number]).result()
        publish(new, new_history, [last + 1])
    with sk.Subscriber(path) as feed:
        assert_weights(feed.update()[0], new_history[last + 1])


def test_a_new_publisher_in_an_emptied_folder_stops_the_old_one(path):
    old_history = History()
    new_history = History(branch=1)
    with sk.Publisher(path) as old, sk.Publisher(path) as new:
        publish(old, old_history, range(5))
        shutil.rmtree(path)
        publish(new, new_history, range(2))
        for number in (5, 6):
            with pytest.raises(sk.AlreadyExistsError, match="another publisher has taken over"):
                old.publish(number, old_history[number]).result()
        publish(new, new_history, [2])
    with sk.Subscriber(path) as feed:
        assert_weights(feed.update()[0], new_history[2])


def test_an_error_that_nobody_has_read_is_raised_by_the_next_call(path):
    path.write_text("a file")
    with pytest.raises(sk.StorageError), sk.Publisher(path) as out:
        out.publish(0, {"w": 1})
        with pytest.raises(sk.StorageError):
            out.publish(1, {"w": 1})
        out.publish(1, {"w": 1})
    assert path.read_text() == "a file"


def test_the_folder_keeps_two_full_versions_and_all_that_is_not_ours(path):
    history = History(shapes={"w": (64, 64)})
    foreign = [path / "notes.txt", path / "1.record", path / "patches/000000000001-x.patch"]
    (path / "patches").mkdir(parents=True)
    sk.save(path / "7", {"w": 1})
    for file in foreign:
        file.write_text("mine")
    with sk.Publisher(path, full_every=3) as out:
        publish_with_fulls(out, history, [0])
        foreign.append(full(path, 0) / "notes.txt")
        foreign[-1].write_text("mine")
        publish_with_fulls(out, history, range(1, 14))
    assert all(file.read_text() == "mine" for file in foreign) and sk.load(path / "7") == {"w": 1}
    assert list(records(path)) == [9, 10, 11, 12, 13]
    assert len(list(path.glob("*.full/root.shardkeep"))) == 2
    assert len(list((path / "patches").iterdir())) == 1 + 5
    assert_weights(sk.load(full(path, 12)), history[12])
    assert sk.describe(full(path, 12)).metadata == {"version": 12}


def test_by_default_a_full_version_comes_once_the_patches_add_up(path):
    history = History(share=0.3, shapes={"w": (256, 256)})
    with sk.Publisher(path) as out:
        publish_with_fulls(out, history, range(10))
    sizes = [sum(file.stat().st_size for file in parts(path, n)) for n in range(1, 10)]
    due = 1 + int(np.argmax(2 * np.cumsum(sizes) > history[0]["w"].nbytes))
    assert 1 < due < 9
    assert sorted(path.glob("*.full")) == [full(path, 0), full(path, due)]


def test_patches_go_on_while_a_full_version_is_written(path, monkeypatch):
    history, may_write = History(), threading.Event()
    write = sk._save.native.FolderDestination.write
    with sk.Publisher(path, full_every=2) as out, sk.Subscriber(path) as feed:
        publish(out, history, [0])
        monkeypatch.setattr(
            sk._save.native.FolderDestination, "write", lambda it: may_write.wait(60) and write(it)
        )
        publish(out, history, range(1, 6))
        assert_weights(feed.update(at_least=5)[0], history[5])
        with sk.Subscriber(path) as late:
            assert_weights(late.update()[0], history[5])
        may_write.set()
    assert_weights(sk.load(full(path, 2)), history[2])


@pytest.mark.parametrize(("share", "way"), [(0.01, "patches"), (0.45, "full")])
def test_a_sampler_that_is_far_behind_takes_the_cheaper_way(path, following, share, way):
    history = History(share=share)
    with sk.Publisher(path, full_every=12) as out, sk.Subscriber(path) as feed:
        publish(out, history, [0])
        params, _ = feed.update()
        following.pause()
        publish_with_fulls(out, history, range(1, 14))
        subscription = feed._follower.subscription
        before = subscription.fetched_bytes()
        threading.Event().wait(1.05)
        following.set()
        assert_weights(feed.update(params, at_least=13)[0], history[13])
        needed = range(1, 14) if way == "patches" else [13]
        expected = sum(file.stat().st_size for n in needed for file in parts(path, n))
        expected += (way == "full") * sum(x.nbytes for x in history[0].values())
        assert subscription.fetched_bytes() - before == expected


DAMAGE = {
    "flipped part": lambda path: flip(parts(path, 2)[0], 100),
    "empty part": lambda path: parts(path, 2)[0].write_bytes(b""),
    "missing part": lambda path: parts(path, 2)[0].unlink(),
    "flipped record": lambda path: flip(sorted(path.glob("*.record"))[3], 80),
    "missing record": lambda path: sorted(path.glob("*.record"))[3].unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_patch_raises_until_a_full_version_leads_around_it(path, following, damage):
    history = History()
    with sk.Publisher(path, full_every=4) as out, sk.Subscriber(path) as feed:
        publish(out, history, range(2))
        params, _ = feed.update(at_least=1)
        following.pause()
        publish(out, history, [2, 3])
        DAMAGE[damage](path)
        following.set()
        with pytest.raises(sk.CorruptError):
            feed.update(params, at_least=2)
        with pytest.raises(sk.CorruptError):
            feed.update(params)
        assert_weights(params, history[1])
        publish_with_fulls(out, history, [4])
        assert_weights(feed.update(params, at_least=2)[0], history[4])


def test_a_patch_that_is_intact_but_gives_other_values_is_noticed(path, following):
    """Its record is rewritten to name another history's version as its base."""
    import xxhash

    histories = {path: History(), path.with_name("other"): History(branch=1)}
    for folder, history in histories.items():
        with sk.Publisher(folder) as out:
            publish(out, history, [1] if folder == path else [1, 2])
    with sk.Subscriber(path) as feed:
        params, _ = feed.update()
        following.pause()
        file, version = records(path.with_name("other"))[2]
        body = file.read_bytes().split(b"\n", 1)[1]
        body = body.replace(version["patch"]["base"].encode(), records(path)[1][1]["id"].encode())
        shutil.copytree(file.parent / "patches", path / "patches", dirs_exist_ok=True)
        line = f"shardkeep {xxhash.xxh3_128_hexdigest(body)}\n"
        (path / file.name).write_bytes(line.encode() + body)
        following.set()
        with pytest.raises(sk.CorruptError, match="does not give the values of"):
            feed.update(params, at_least=2)
        assert_weights(params, histories[path][1])


def test_a_record_whose_name_is_only_claimed_is_no_damage(path, following):
    """Without an exclusive rename or hard links, an empty file comes before each record."""
    history = History()
    with sk.Publisher(path) as out:
        publish(out, history, range(3))
    last = records(path)[2][0]
    contents = last.read_bytes()
    last.write_bytes(b"")
    with sk.Subscriber(path) as feed:
        params, version = feed.update()
        assert version == 1
        last.with_name("staged").write_bytes(contents)
        last.with_name("staged").replace(last)
        assert_weights(feed.update(params, at_least=2)[0], history[2])

    # One publisher was killed there, and the next has claimed the folder but has no version yet.
    last.write_bytes(b"")
    with sk.Publisher(path, dtype=np.float16) as out, pytest.raises(sk.MismatchError):
        out.publish(2, {"w": np.full(2, 1e6)}).result()
    assert max(path.glob("*.record")) > last
    with sk.Subscriber(path) as feed:
        assert_weights(feed.update()[0], history[1])


def test_a_subscriber_whose_thread_has_died_does_not_pass_for_up_to_date(path, monkeypatch):
    class Panic(BaseException):
        pass

    def panic(*_):
        raise Panic

    with sk.Publisher(path) as out, sk.Subscriber(path) as feed:
        out.publish(0, {"w": 1})
        params, _ = feed.update()
        monkeypatch.setattr(Follower, "_attempt", panic)
        assert feed._follower._ended.wait(60)
        for at_least in (0, 1):
            with pytest.raises(Panic):
                feed.update(params, at_least=at_least, timeout=5)


def test_a_late_sampler_gets_around_a_damaged_full_version(path, caplog):
    history = History()
    with sk.Publisher(path, full_every=2) as out:
        publish_with_fulls(out, history, range(4))
    flip(largest_pack(full(path, 2)), 1000)
    with sk.Subscriber(path) as feed:
        assert_weights(feed.update()[0], history[3])
    assert "found a way around" in caplog.text and "fails its checksum" in caplog.text


def test_a_sampler_whose_full_version_is_removed_under_it_takes_the_next(path, monkeypatch):
    history, calls, rehearse = History(), [], Rehearsal.run
    with sk.Publisher(path, full_every=1) as out:

        def rehearse_slowly(*arguments):
            calls.append(arguments)
            if len(calls) == 1:
                publish_with_fulls(out, history, range(1, 4))
            rehearse(*arguments)

        publish(out, history, [0])
        monkeypatch.setattr(Rehearsal, "run", rehearse_slowly)
        with sk.Subscriber(path) as feed:
            assert_weights(feed.update()[0], history[3])
    assert len(calls) == 2


def test_a_patch_that_is_swept_from_under_a_slow_sampler_is_no_damage(path, following, caplog):
    history = History()
    with sk.Publisher(path, full_every=4) as out, sk.Subscriber(path) as feed:
        publish(out, history, [0])
        params, _ = feed.update()
        following.pause()
        publish_with_fulls(out, history, range(1, 4))
        # After a second without a look, it plans its way through all three patches.
        time.sleep(1.1)
        assert feed._follower.subscription.advance(None, _engine.Monitor())
        publish_with_fulls(out, history, range(4, 9))
        following.set()
        assert_weights(feed.update(params, at_least=8)[0], history[8])
    assert "found a way around" not in caplog.text


def test_a_sampler_returns_to_a_full_version_that_it_found_unfinished(path, monkeypatch, caplog):
    history = History()
    with sk.Publisher(path, full_every=1) as out:
        publish_with_fulls(out, history, range(2))
    older = full(path, 0)
    root = full(path, 1) / "root.shardkeep"
    # Until a save commits, its root has the name of a marker.
    save_id = records(path)[1][1]["id"]
    unfinished = root.rename(root.with_name(f"{save_id}-{0:016x}-1.pending"))
    rehearse = Rehearsal.run

    def rehearse_slowly(*arguments):
        if unfinished.exists():
            unfinished.rename(root)
            shutil.rmtree(older)
        rehearse(*arguments)

    monkeypatch.setattr(Rehearsal, "run", rehearse_slowly)
    with sk.Subscriber(path) as feed:
        assert_weights(feed.update()[0], history[1])
    assert not older.exists()
    assert "cannot get the newest version" not in caplog.text


def test_a_full_version_stays_while_a_reader_holds_it(path):
    history = History(shapes={"w": (64, 64)})
    with sk.Publisher(path, full_every=1) as out:
        publish(out, history, [0])
        first = full(path, 0)
        hold = _engine.Hold(str(first))
        publish_with_fulls(out, history, range(1, 4))
        assert_weights(sk.load(first), history[0])
        hold.release()
        publish(out, history, [4])
        assert not first.exists()


def command(*words):
    words = [sys.executable, "-m", "shardkeep", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True)


@pytest.mark.processes
def test_the_command_lists_versions_and_harms_none(path):
    history = History()
    with sk.Publisher(path, full_every=2) as out:
        reports = publish(out, history, [10, 20, 30])
    files = sorted(path.rglob("*"))
    rows = json.loads(command("ls", path, "--json").stdout)["versions"]
    assert [row["version"] for row in rows] == [10, 20, 30]
    assert [row["checkpoint"] for row in rows] == [full(path, 10).name, None, full(path, 30).name]
    assert rows[1]["patch_bytes"] == sum(file.stat().st_size for file in parts(path, 20))
    assert rows[1]["nbytes"] == reports[1].nbytes and rows[0]["patch_bytes"] is None
    assert command("ls", path).stdout.split()[:4] == ["version", "size", "patch", "full"]
    for words in (["verify", path], ["rm", path], ["cp", path, path.with_name("copy")]):
        done = command(*words)
        assert done.returncode > 1 and "holds live weights" in done.stderr, done.stderr
    assert command("rm", path, "--after", 10).returncode > 1
    assert command("clean", path).returncode == command("verify", full(path, 30)).returncode == 0
    with pytest.raises(sk.NotFoundError, match="holds live weights"):
        sk.load(path)
    with pytest.raises(sk.CheckpointError), sk.Checkpointer(path) as ckpt:
        ckpt.restore_or(lambda: history[0])
    assert sorted(path.rglob("*")) == files


@pytest.mark.processes
def test_exit_finishes_a_version_and_a_forked_child_can_use_neither_side(path):
    out, err = scripts.run(
        """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        out, feed = sk.Publisher(sys.argv[1], full_every=1), sk.Subscriber(sys.argv[1])
        tree = {"w": np.zeros(1000)}
        out.publish(0, tree)
        feed.update()
        if os.fork() == 0:
            for call in (lambda: out.publish(1, tree), feed.update):
                try:
                    call()
                except sk.MismatchError as error:
                    print(error)
            out.close(), feed.close()
            sys.exit()
        assert os.wait()[1] == 0
        tree["w"][7] = 1
        out.publish(1, tree)
        """,
        path,
    )
    assert out.count("a forked process cannot use") == 2 and not err
    assert kinds(path) == {0: "full", 1: "patch"}
    assert sk.load(full(path, 1))["w"].nonzero()[0].tolist() == [7]


@pytest.mark.processes
def test_ctrl_c_ends_a_wait_and_leaves_the_subscriber_working(path):
    out, _ = scripts.run(
        """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with sk.Subscriber(sys.argv[1]) as feed, sk.Publisher(sys.argv[1]) as out:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                feed.update(timeout=None)
            except KeyboardInterrupt:
                out.publish(3, {"w": 1})
            print(feed.update())
        """,
        path,
    )
    assert out == "({'w': 1}, 3)\n"


def test_a_subscriber_that_is_dropped_ends_its_thread(path):
    ended = sk.Subscriber(path)._follower._ended
    assert ended.wait(60)
