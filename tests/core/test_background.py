import asyncio
import concurrent.futures
import os
import re
import signal
import threading

import jax
import numpy as np
import pytest

import shardkeep as sk
from shardkeep import _threads
from shardkeep._save import pending, snapshot
from tests.support import scripts
from tests.support.oracle import assert_bits, assert_same, sharded, weights

pytestmark = pytest.mark.posed


@pytest.fixture
def gate(path):
    """An earlier save to `path`, behind which later ones wait until the test ends it."""
    earlier = _threads.Future()
    (fed := _threads.Event()).set()
    pending.register(str(path), earlier, fed)
    yield earlier
    if not earlier.done():
        earlier.set_result(None)


def test_the_values_at_the_call_are_saved(path, gate):
    value = weights((1024, 512))
    donated, deleted = (jax.device_put(value, sharded(["x"])) + 0 for _ in range(2))
    tree = {"donated": donated, "deleted": deleted, "numpy": value.copy(), "list": [1]}
    pending = sk.save_async(path, tree)
    step = jax.jit(lambda x: x * 0 + 7, donate_argnums=0)
    step(step(donated)).block_until_ready()
    deleted.delete()
    jax.block_until_ready([jax.device_put(value, sharded(["x"])) * 0 for _ in range(4)])
    tree["numpy"][:] = 7
    tree["list"].append(2)
    assert not pending.done()
    gate.set_result(None)
    assert isinstance(pending, concurrent.futures.Future)
    assert set(pending.result().seconds) == {"snapshot", "begin", "write", "commit", "total"}
    expected = {"donated": value + 0, "deleted": value + 0, "numpy": value, "list": [1]}
    assert_same(sk.load(path), expected)


def test_an_array_too_large_to_copy_is_safe_on_return_too(path):
    value = weights((4000, 2000))
    array = value.copy()
    pending = sk.save_async(path, array, memory_limit=1 << 20)
    array[::-1] = 0
    pending.result()
    assert_bits(sk.load(path, memory_limit=1), value)


def test_saves_to_one_path_commit_in_the_order_of_their_calls(path):
    futures = [sk.save_async(path, tree, overwrite=True) for tree in (weights((3000, 3000)), 1, 2)]
    assert [future.exception() for future in futures] == [None] * 3
    assert sk.load(path) == 2


def test_an_interrupted_save_does_not_let_a_later_one_jump_the_queue(path, gate, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(snapshot, "feed", interrupt)
        sk.save(path, 1)
    (link := path.with_name("link")).symlink_to(path.parent)
    later = sk.save_async(link / path.name, 2)
    assert concurrent.futures.wait([later], 0.2).not_done
    gate.set_result(None)
    assert sk.load(path) == 2


def test_a_signal_handler_can_save_to_the_path_of_the_save_that_it_interrupts(path, monkeypatch):
    def handler(*_, **__):
        monkeypatch.undo()
        sk.save(path, "from the handler", overwrite=True)
        raise SystemExit

    monkeypatch.setattr(snapshot, "feed", handler)
    with pytest.raises(SystemExit):
        sk.save(path, np.ones(3), overwrite=True)
    assert sk.load(path) == "from the handler"


@pytest.mark.parametrize("compression", ["none", "float"])
def test_an_array_that_another_thread_changes_never_makes_a_damaged_checkpoint(path, compression):
    array, stop = np.arange(4_000_000), threading.Event()

    def churn():
        while not stop.is_set():
            np.add(array, 1, out=array)

    (thread := threading.Thread(target=churn)).start()
    try:
        for _ in range(10):
            sk.save(path, array, overwrite=True, compression=compression)
            sk.verify(path)
    finally:
        stop.set()
        thread.join()


def test_paths_are_fixed_at_the_call(tmp_path, path, gate, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    pending = sk.save_async("ckpt", 1)
    monkeypatch.chdir("/")
    gate.set_result(None)
    pending.result()
    sk.save(f"file://{tmp_path}/a%20b", 1)
    for spelling in (path, f"{path}/", "~/ckpt", f"file://{path}", tmp_path / "a b"):
        assert sk.load(spelling) == 1
    for url in ("hdfs://host/key", "ftp:/host/key", "file://elsewhere/a"):
        with pytest.raises(sk.UnsupportedError, match=url[:5]):
            sk.save(url, 1)


def test_a_failure_raises_from_result(tmp_path):
    (tmp_path / "file").touch()
    pending = sk.save_async(tmp_path / "file/ckpt", np.ones(3))
    with pytest.raises(sk.StorageError, match="file/ckpt"):
        pending.result()


@pytest.mark.processes
def test_exit_waits_for_saves_and_reports_failures_that_nobody_asked_about(tmp_path):
    code = """
        import atexit
        atexit.register(sk.save_async, sys.argv[1] + "/at-exit", np.ones(2))
        sk.save_async(sys.argv[1] + "/a", np.arange(8_000_000))
        sk.save_async(sys.argv[1] + "/a", 2)
    """
    with scripts.start(code, tmp_path) as process:
        _, err = process.communicate(timeout=200)
    assert process.returncode == 1
    assert re.fullmatch(r"The save to .*/a failed\. AlreadyExistsError: .*\nshardkeep: .*\n", err)
    assert_bits(sk.load(tmp_path / "a"), np.arange(8_000_000))
    assert_bits(sk.load(tmp_path / "at-exit"), np.ones(2))


@pytest.mark.processes
@pytest.mark.parametrize("call", ["save", "save_async"])
def test_ctrl_c_stops_a_save_and_commits_nothing(path, call):
    sk.save(path, "old")
    # 256 GiB of zeros: the save would take long, and fill no disk.
    code = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        zeros = np.broadcast_to(np.zeros(1 << 17), (1 << 18, 1 << 17))
        sk.{call}(sys.argv[1], zeros, overwrite=True)
    """
    with scripts.start(code, path) as process:
        while not list(path.glob("*.pending")) and process.poll() is None:
            pass
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate()[1]
    assert os.listdir(path) == ["root.shardkeep"]
    assert sk.load(path) == "old"


@pytest.mark.processes
def test_ctrl_c_stops_a_read(path):
    sk.save(path, np.broadcast_to(np.zeros(1 << 17), (1 << 14, 1 << 17)))
    code = """
        import threading
        from shardkeep import _engine
        source, monitor = _engine.Source(sys.argv[1]), _engine.Monitor()
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupt():
            while not monitor.progress()[0]:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        os.environ["SHARDKEEP_THREADS"] = "1"
        try:
            source.verify(monitor)
        except KeyboardInterrupt:
            done, total = monitor.progress()
            print(done < total)
    """
    assert scripts.run(code, path)[0] == "True\n"


def test_it_works_in_a_running_event_loop(path):
    async def cell():
        await asyncio.wrap_future(sk.save_async(path, 1))
        return sk.load(path)

    assert asyncio.run(cell()) == 1


def test_progress_shows_bytes_rate_and_time_left(path, capsys):
    sk.save(path, weights((1024, 1024)), progress=True)
    sk.load(path, progress=True)
    sk.verify(path, progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    for verb in ("Saving", "Loading", "Verifying"):
        assert re.search(rf"{verb} .* 4\.0/4\.0 MiB [\d.]+ [kMGT]B/s 0:00:00", err)


@pytest.mark.processes
def test_import_has_no_side_effects_and_loading_needs_no_jax(path):
    value = weights((16, 4), jax.numpy.bfloat16)
    sk.save(path, {"w": jax.device_put(value, sharded(["x"])), "key": jax.random.key(0)})
    code = """
        import logging, threading
        assert "jax" not in sys.modules and threading.active_count() == 1
        assert not logging.root.handlers and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        sys.modules["jax"] = None
        tree = sk.load(sys.argv[1])
        sk.save(sys.argv[1], sk.load(sys.argv[1], tree), overwrite=True)
        print(tree["w"].tobytes().hex())
    """
    assert scripts.run(code, path)[0].strip() == value.tobytes().hex()
