"""Ctrl-C at every point of a call at which Python can deliver it."""

import concurrent.futures
import threading

import pytest

import shardkeep as sk
from shardkeep import _threads
from tests.support import scripts

pytestmark = pytest.mark.stress

# A signal handler runs when a Python function starts or a built-in one returns. A profiler sees
# both, and what it raises comes out at the same place. The sweep ends by itself once `call` has
# fewer points than the one that is due. The exit of the process shows that no thread is stuck.
SWEEP = """
    import faulthandler, itertools, threading

    def sweep(call, check, files):
        def interrupt(frame, event, argument):
            nonlocal left
            if event in ("call", "c_return") and any(f in frame.f_code.co_filename for f in files):
                left -= 1
                if left < 0:
                    raise KeyboardInterrupt

        call(0)
        for point in itertools.count(1):
            faulthandler.dump_traceback_later(60, exit=True)
            left = point - 1
            try:
                sys.setprofile(interrupt)
                call(point)
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            check(point)
            for thread in threading.enumerate():
                while thread.name == "shardkeep" and thread in threading.enumerate():
                    time.sleep(0.001)
            if left >= 0:
                return print(point)

    FILES = ["threading.py", "concurrent/", "logging/"]
    FILES += ["_threads", "job.py", "driver.py", "pending.py", "queue.py", "operation.py"]
    folder = sys.argv[1]
"""


def points(code, folder):
    out, _ = scripts.run(SWEEP + code, folder)
    return [int(line) for line in out.split()]


@pytest.mark.processes
def test_a_save_ends_wherever_it_is_interrupted_and_leaves_a_whole_checkpoint(path):
    code = """
    def blocking(n):
        sk.save(folder, np.full(3, n), overwrite=True)

    def in_the_background(n):
        saving = sk.save_async(folder, np.full(3, n), overwrite=True)
        saving.add_done_callback(id), saving.done()
        sk.load(folder)
        saving.result()

    def check(n):
        global stored
        now = sk.load(folder).tolist()
        assert now in (stored, [n] * 3) and len(os.listdir(folder)) == 3
        stored = now

    for call in (blocking, in_the_background):
        stored = [0] * 3
        sweep(call, check, [*FILES, "_save/"])
    """
    assert min(points(code, path)) > 50


@pytest.mark.processes
def test_a_forced_save_in_orbaxs_format_leaves_a_whole_checkpoint_wherever_it_is_interrupted(path):
    code = """
    from tests.support.orbax_items import save_step

    def call(n):
        save_step(folder, [n], lambda inside: (inside / str(n)).touch(), force=True)

    def check(n):
        global stored
        step = sk.load(folder)
        assert step["state"] in ([stored], [n]) and len(os.listdir(f"{folder}/..")) == 1
        (stored,) = step["state"]
        assert list(step["own"]) == [str(stored)]

    stored = 0
    sweep(call, check, ["job.py", "driver.py", "destination.py", "pending.py", "handlers.py"])
    """
    assert min(points(code, path)) > 30


# `open_run`, `save`, `wait` and `steps` are those of one kind of manager. Each save is kept from
# ending until the interrupted call is over. In a second sweep it then fails.
MANAGER_SWEEP = """
    from tests.support import internals

    def finish_late(work_and_leave, job):
        if threading.current_thread().name == "shardkeep":
            while is_calling and job.operation.failure is None:
                time.sleep(0.001)
        jobs.append(job)
        if fails and job.operation.failure is None:
            job.operation.fail(OSError("the disk is full"))
        return work_and_leave(job)

    def call(n):
        global is_calling
        try:
            is_calling = True
            save(n)
        finally:
            is_calling = False
        if n == 0:
            check(n)

    def check(n):
        try:
            wait()
            has_raised = False
        except OSError:
            has_raised = True
        # Nothing is left running, and no error is raised twice.
        for thread in threading.enumerate():
            if thread.name == "shardkeep":
                was_done = all(job.future.done() for job in jobs)
                seen = len(jobs)
                # A thread whose start was interrupted is listed before it can be joined.
                while thread in threading.enumerate():
                    time.sleep(0.001)
                assert was_done and seen == len(jobs), n
        wait()
        errors = [job.future.error() for job in jobs]
        assert has_raised == any(isinstance(error, OSError) for error in errors), (n, errors)
        assert (n in steps()) == (None in errors), (n, errors)
        jobs.clear()
        # An interrupted call may delete no step, and more steps would make for more points.
        for step in steps()[:-2]:
            manager.delete(step)

    jobs = []
    internals.JOB_WORK.wrap(finish_late).start()
    logging.disable()
    for fails in (False, True):
        manager = open_run(f"{folder}/{fails}")
        sweep(call, check, files)
        manager.close()
"""


@pytest.mark.processes
def test_a_checkpointer_waits_for_its_save_and_raises_its_error_wherever_it_is_interrupted(path):
    code = """
    import logging

    open_run = lambda directory: sk.Checkpointer(directory, keep=sk.Last(2), every=1)
    save = lambda n: manager.maybe_save(n, n)
    wait, steps = lambda: manager.wait(), lambda: manager.steps()
    files = ["job.py", "queue.py", "saver.py", "failures.py", "loop.py", "retention.py", "_threads"]
    """
    assert min(points(code + MANAGER_SWEEP, path)) > 50


@pytest.mark.processes
@pytest.mark.parametrize(
    "options",
    [
        "every_seconds=1e-9",
        "local=folder + ' host', replicas=0",
        "every=1, local=folder + ' host', local_every=1, replicas=0",
    ],
)
def test_a_checkpointer_goes_on_saving_wherever_it_is_interrupted(path, options):
    code = f"""
    def check(n):
        ckpt.wait()
        assert ckpt.maybe_save(2 * n + 1, n), n
        assert ckpt.load() == n
        ckpt.wait()

    files = ["checkpointer.py", "loop.py", "schedule.py", "saver.py", "local/steps.py"]
    files += ["queue.py", "job.py", "driver.py", "feeds.py"]
    with sk.Checkpointer(folder, keep=sk.Last(1), {options}) as ckpt:
        sweep(lambda n: ckpt.maybe_save(2 * n, n), check, files)
    """
    assert min(points(code, path)) > 20


@pytest.mark.processes
def test_an_orbax_manager_waits_for_its_save_and_raises_its_error_wherever_it_is_interrupted(path):
    code = """
    import logging
    import shardkeep.orbax as ocp

    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    open_run = lambda directory: ocp.CheckpointManager(directory, options=options)
    save = lambda n: manager.save(n, args=ocp.args.StandardSave([n]))
    wait, steps = lambda: manager.wait_until_finished(), lambda: manager.all_steps()
    files = ["_save/job.py", "queue.py", "manager.py", "run.py", "_saving.py", "_threads"]
    """
    assert min(points(code + MANAGER_SWEEP, path)) > 50


@pytest.mark.processes
def test_serialization_ends_wherever_it_is_interrupted_and_the_next_call_works(path):
    code = """
    import jax
    from shardkeep import serialization as s

    array, manager = jax.numpy.arange(3), s.GlobalAsyncCheckpointManager()
    specs = [s.get_tensorstore_spec(f"{folder}/{name}") for name in "ab"]

    def managed(n):
        manager.serialize([array], specs[:1])
        manager.wait_until_finished()

    def queued(n):
        commits = []
        for _ in s.async_serialize(array, specs[1], commits).__await__():
            pass
        commits[0].result()

    def read(n):
        got = s.run_deserialization([array.sharding] * 2, specs)
        assert np.array_equal(got, [[0, 1, 2]] * 2)

    for call in (managed, queued, read):
        sweep(call, call, [*FILES, "_writing.py", "_manager.py"])
    """
    assert min(points(code, path)) > 20


@pytest.mark.processes
def test_a_signal_handler_can_wait_for_a_save_wherever_it_interrupts_one(path):
    code = """
    import faulthandler, itertools
    folder = sys.argv[1]

    def handler(frame, event, argument):
        global left
        if event in ("call", "c_return") and "shardkeep" in frame.f_code.co_filename:
            left -= 1
            if left == 0:
                sk.load(folder)

    sk.save(folder, 0)
    for point in itertools.count(1):
        faulthandler.dump_traceback_later(60, exit=True)
        left = point
        sys.setprofile(handler)
        sk.save(folder, point, overwrite=True)
        sys.setprofile(None)
        if left > 0:
            break
    """
    scripts.run(code, path)
    assert sk.load(path) > 50


def test_a_future_wakes_every_kind_of_waiter():
    future = _threads.Future()
    with pytest.raises(TimeoutError):
        future.result(0.01)
    assert future.running() and not future.cancel()
    waits = [future.result, future.result, future.exception]
    waits.append(lambda: concurrent.futures.wait([future]).done)
    waits.append(lambda: next(concurrent.futures.as_completed([future])))
    with concurrent.futures.ThreadPoolExecutor(len(waits)) as pool:
        waiting = [pool.submit(wait) for wait in waits]
        threading.Timer(0.05, future.set_result, [7]).start()
        assert [waiter.result() for waiter in waiting] == [7, 7, None, {future}, future]
