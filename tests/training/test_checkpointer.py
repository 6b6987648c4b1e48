"""The loop's calls: what is due, what fails, and what the arguments may be."""

import inspect
import signal
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import shardkeep as sk
from tests.support import internals, scripts
from tests.support.oracle import assert_bits, assert_same, sharded
from tests.support.runs import state

pytestmark = pytest.mark.posed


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


def test_init_runs_only_on_a_fresh_run(path):
    init = jax.jit(lambda: {"w": jax.numpy.arange(8.0)}, out_shardings=sharded(["x"]))
    with sk.Checkpointer(path) as ckpt:
        fresh, last = ckpt.restore_or(init.eval_shape(), init)
        assert (fresh["w"].tolist(), last) == (list(range(8)), None)
        ckpt.save(4, {"w": fresh["w"] + 1})
        got, last = ckpt.restore_or(like=init.eval_shape(), init=pytest.fail)
        assert (got["w"].tolist(), last) == (list(range(1, 9)), 4)
        assert got["w"].sharding == fresh["w"].sharding


@pytest.mark.processes
def test_the_version_is_the_commands():
    printed = subprocess.check_output([sys.executable, "-m", "shardkeep", "--version"], text=True)
    assert printed.split() == ["shardkeep", sk.__version__]


def test_a_step_that_saves_nothing_touches_neither_tree_nor_metrics(path):
    class Untouchable:
        def __getattribute__(self, name):
            raise AssertionError(name)

    with sk.Checkpointer(path, every=10) as ckpt:
        assert not ckpt.maybe_save(np.int64(3), Untouchable(), metrics=Untouchable())


@jax.tree_util.register_pytree_node_class
class SlowTree:
    """A tree that takes two seconds to save, by a clock of the test's own."""

    def __init__(self, clock):
        self.clock = clock
        self.saved_at = clock.now + 2

    def tree_flatten(self):
        self.clock.now = self.saved_at
        return [0], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return children


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"every_seconds": 10}, [9, 17, 25, 33, 41, 49]),
        ({"max_overhead": 0.1}, [0, 18, 36]),
        ({"every": 25, "every_seconds": 20}, [0, 18, 25, 43]),
    ],
)
def test_saves_by_the_clock(path, options, expected):
    """Each step takes a second, and each save stalls the loop for two."""
    clock = types.SimpleNamespace(now=0.0)
    with internals.training_clock(lambda: clock.now), sk.Checkpointer(path, **options) as ckpt:
        for step in range(50):
            clock.now += 1
            ckpt.maybe_save(step, SlowTree(clock))
            ckpt.wait()
        assert ckpt.steps() == expected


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
        (lambda p: sk.Checkpointer(p).restore_or(), "like"),
        (lambda p: sk.Checkpointer(p).restore_or(0, init={}), "init must be a function"),
        (lambda p: sk.Best(1, "loss", mode="lowest"), "mode must be"),
        (lambda p: sk.Last(0), "n must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(path, make, message):
    with pytest.raises((sk.CheckpointError, TypeError), match=message):
        make(path)
    assert not path.exists()


def keywords(function):
    found = inspect.signature(function).parameters.values()
    return {one.name: one.default for one in found if one.kind is one.KEYWORD_ONLY}


def test_the_keywords_are_those_of_save_and_load():
    assert keywords(sk.save).items() <= keywords(sk.Checkpointer).items()
    of_load = keywords(sk.Checkpointer.load)
    # Their one default stands for the checkpointer's own value.
    inherited = dict.fromkeys(["memory_limit", "timeout", "progress"], of_load["timeout"])
    # The processes are those of the run.
    assert of_load | {"processes": None} == keywords(sk.load) | inherited
    # There `init` may also be passed by its position.
    assert keywords(sk.Checkpointer.restore_or) | {"init": None} == of_load


@pytest.mark.parametrize(
    ("method", "seam"), [("load", internals.LOAD_STEP), ("restore_or", internals.RESTORE_STEP)]
)
def test_every_keyword_reaches_the_load(path, method, seam):
    seen = []
    call = getattr(sk.Checkpointer(path, memory_limit=1000, timeout=5, progress=True), method)
    given = {name: object() for name in keywords(sk.Checkpointer.load)} | {"init": lambda: 0}
    with seam.set(lambda *arguments: seen.append(vars(arguments[-1]))):
        call(0, **given)
        call(0, timeout=None)
    assert seen[0].items() >= given.items()
    inherited = {"memory_limit": 1000, "timeout": None, "progress": True}
    assert seen[1].items() >= (keywords(sk.load) | inherited).items()


def test_a_checkpointer_without_a_schedule_saves_and_leaves_sigterm_alone(path):
    before = signal.getsignal(signal.SIGTERM)
    with sk.Checkpointer(path, keep=sk.Last(2)) as ckpt:
        for step in range(4):
            ckpt.save(step, state(step), metrics={"n": step})
        assert (ckpt.steps(), ckpt.metrics(2)) == ([2, 3], {"n": 2})
        assert_same(ckpt.restore_or(state(0)), (state(3), 3))
        assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.processes
def test_a_program_without_tiers_imports_no_http_client(path):
    code = """
        with sk.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.save(0, 0)
        print("http.client" in sys.modules)
    """
    assert scripts.run(code, path)[0] == "False\n"


@pytest.mark.parametrize("is_refused", [True, False])
def test_an_earlier_error_is_still_raised_if_the_save_for_a_preemption_fails(path, is_refused):
    def fail(write, destination):
        raise sk.StorageError(f"cannot write step {destination.path[-1]}")

    with (
        internals.HAS_ANSWERED_SIGTERM.set(False),
        internals.WRITE.wrap(fail),
        sk.Checkpointer(path, every=10, handle_sigterm=False) as ckpt,
    ):
        ckpt.save(1, 1)
        internals.pretend_sigterm(ckpt)
        with pytest.raises(sk.UnsupportedError if is_refused else sk.StorageError) as raised:
            ckpt.save(2, object() if is_refused else 2)
        assert "step 1" not in str(raised.value)
        with pytest.raises(sk.StorageError, match="cannot write step 1"):
            ckpt.wait()
        ckpt.wait()
