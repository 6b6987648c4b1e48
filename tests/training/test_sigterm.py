"""SIGTERM in one process."""

import signal

import pytest

import shardkeep as sk
from tests.support import scripts
from tests.support.oracle import assert_same
from tests.support.runs import state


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


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_sigterm_outlasts_any_error_in_its_save(path, error):
    class Failing:
        def state_dict(self):
            raise error

        def load_state_dict(self, state): ...

    with sk.Checkpointer(path, every=100) as ckpt:
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(error):
            ckpt.maybe_save(1, {"data": Failing()})
        assert ckpt.maybe_save(2, 2) and ckpt.preempted


@pytest.mark.parametrize("every", [None, 2])
def test_the_signal_can_be_left_alone(path, every):
    before = signal.getsignal(signal.SIGTERM)
    with sk.Checkpointer(path, every=every, handle_sigterm=False) as ckpt:
        assert ckpt.maybe_save(2, 2)
        assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.processes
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


LOOP = """
    with sk.Checkpointer(sys.argv[1], every=1000) as ckpt:
        for step in range(1, 10):
            if step in (2, 6):
                # The second of a pair comes before the save, and so must not end the process.
                signal.raise_signal(signal.SIGTERM)
                signal.raise_signal(signal.SIGTERM)
            ckpt.maybe_save(step, step)
            if sys.argv[2] == "reads":
                ckpt.preempted
"""


@pytest.mark.processes
@pytest.mark.parametrize(
    ("habit", "code", "steps", "warnings"),
    [("ignores", -signal.SIGTERM, ["2"], 1), ("reads", 0, ["2", "6"], 0)],
)
def test_a_later_sigterm_ends_a_loop_that_ignores_preempted(path, habit, code, steps, warnings):
    with scripts.start(LOOP, path, habit) as process:
        _, log = process.communicate(timeout=200)
    assert (process.returncode, sorted(step.name for step in path.glob("[0-9]*"))) == (code, steps)
    assert log.count("ckpt.preempted") == warnings
    assert sk.load(path / "2") == 2
