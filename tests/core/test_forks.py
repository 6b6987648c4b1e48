"""A forked child, such as a data loader's worker, beside a save that is under way."""

import os
import signal

import numpy as np
import pytest

import shardkeep as sk
from tests.support import scripts
from tests.support.jobs import Job, coordinator_keys, spread
from tests.support.oracle import assert_bits

pytestmark = [pytest.mark.processes, pytest.mark.stress]


# Each save is held between writing its data and committing, until all children have ended.
CHILDREN = """
    import multiprocessing, threading
    from tests.support import internals

    folder, value, parent = sys.argv[1], np.arange(1_000_000), os.getpid()
    written = threading.Semaphore(0)
    release = threading.Event()

    def hold():
        if os.getpid() == parent:
            written.release()
            release.wait()

    def refused(call):
        try:
            call()
        except sk.MismatchError as error:
            return "forked" in str(error)

    def loads():
        assert sk.load(f"{folder}/one") == "old" and ckpt.load() == "old" and ckpt.steps() == [0]

    def saves():
        sk.save_async(f"{folder}/child", value, overwrite=True)
        with sk.Checkpointer(f"{folder}/own", keep=sk.Last(1), overwrite=True) as own:
            own.save(1, value)

    def waits():
        assert refused(pending.result) and refused(lambda: ckpt.save(5, 0))

    sk.save(f"{folder}/one", "old")
    with sk.Checkpointer(f"{folder}/run", keep=sk.Last(1)) as ckpt:
        ckpt.save(0, "old").result()
        internals.COMMIT.before(hold).start()
        ckpt.save(1, value)
        pending = sk.save_async(f"{folder}/one", value, overwrite=True)
        written.acquire(), written.acquire()
        try:
            for work in [lambda: os._exit(0), sys.exit, loads, saves, waits]:
                if (child := os.fork()) == 0:
                    signal.alarm(60)
                    work()
                    sys.exit()
                assert os.waitpid(child, 0)[1] == 0, work
                worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
                worker.start()
                worker.join(60)
                assert worker.exitcode == 0, work
        finally:
            release.set()
        pending.result()
"""


def test_a_child_that_exits_loads_saves_or_waits_neither_hangs_nor_harms(tmp_path):
    scripts.run(CHILDREN, tmp_path)
    for name in ["one", "run/1", "child", "own/1"]:
        assert_bits(sk.load(tmp_path / name), np.arange(1_000_000))
        assert len(os.listdir(tmp_path / name)) == 3
    assert sorted(os.listdir(tmp_path / "run")) == ["1", "run.shardkeep"]


def test_children_that_are_forked_at_any_moment_of_a_save_can_load_and_save(tmp_path):
    code = """
        folder, value = sys.argv[1], np.arange(1_000_000)
        sk.save(f"{folder}/small", value[:100_000])
        for number in range(12):
            pending = sk.save_async(f"{folder}/parent", value + number, overwrite=True)
            time.sleep(number / 2000)
            if (child := os.fork()) == 0:
                signal.alarm(60)
                sk.save(f"{folder}/{number}", sk.load(f"{folder}/small"))
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            pending.result()
            assert (sk.load(f"{folder}/parent") == value + number).all()
            assert (sk.load(f"{folder}/{number}") == value[:100_000]).all()
    """
    scripts.run(code, tmp_path)


def test_the_child_of_a_process_in_a_job_is_no_part_of_the_job(tmp_path):
    def work(rank, folder):
        pending = sk.save_async(folder / "job", spread(np.arange(8, dtype="f4"), ["x"]))
        if (child := os.fork()) == 0:
            try:
                signal.alarm(60)
                sk.save(folder / str(rank), rank)
                os._exit(sk.load(folder / str(rank)) + 10 * sk.multihost.process_count())
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        pending.result()
        return status, coordinator_keys()

    with Job(2) as job:
        assert job.run(work, tmp_path) == [(10, []), (11, [])]
    assert_bits(sk.load(tmp_path / "job"), np.arange(8, dtype="f4"))


def test_a_child_can_ask_a_future_whose_lock_a_thread_of_the_parent_holds(path):
    code = """
        import threading
        saving = sk.save_async(sys.argv[1], 1)
        report = saving.result()
        holder = threading.Thread(target=saving._condition.acquire)
        holder.start(), holder.join()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if saving.done() and saving.result() == report else 1)
        assert os.waitpid(child, 0)[1] == 0
    """
    scripts.run(code, path)


def test_engine_threads_return_arrays_to_their_own_save_and_not_to_a_global_list(path):
    # A child could inherit the lock of pyo3's global list, which any call into the engine empties.
    # So this keeps the GIL, and makes such calls while the engine's threads let go of an array.
    code = """
        import weakref
        from shardkeep import _engine
        from shardkeep._save import snapshot

        monitor, events = _engine.Monitor(), []

        def feed(save, contents, **_):
            save.push([(0, [0], np.zeros(1))], False)
            while not monitor.progress()[0]:
                time.sleep(0.001)
            array = large.view()
            weakref.finalize(array, events.append, "freed")
            save.push([(1, [0], array)], False)
            del array
            events.append("calling")
            while monitor.progress()[0] < large.nbytes + 8:
                pass
            monitor.progress()
            events.append("called")

        snapshot.feed, _engine.Monitor = feed, lambda: monitor
        large = np.broadcast_to(0.0, 1 << 23)
        sys.setswitchinterval(1000)
        sk.save(sys.argv[1], [np.zeros(1), large])
        assert events[events.index("calling") + 1] == "called" and "freed" in events, events
    """
    scripts.run(code, path)
