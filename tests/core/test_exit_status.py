"""A program cannot exit with 0 while it has not seen that a save of its own failed."""

import sys
import textwrap

import pytest

from tests.support import scripts

pytestmark = pytest.mark.processes


# Files can hold `small`, but not `large`, as on a disk that is nearly full.
FULL_DISK = """
import atexit, resource

folder, small = sys.argv[1], {"w": np.ones(2)}
large = {"w": np.random.default_rng(0).random(1 << 16)}
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 14, 1 << 14))
"""
ORBAX = "import shardkeep.orbax as ocp\n"
SERIALIZER = """
import jax
from shardkeep.serialization import GlobalAsyncCheckpointManager

manager = GlobalAsyncCheckpointManager()
manager.serialize_with_paths([jax.device_put(large["w"])], [folder])
"""


def run(program, folder):
    with scripts.start(FULL_DISK + textwrap.dedent(program), folder) as process:
        out, err = process.communicate(timeout=200)
    return process.returncode, out, err


@pytest.mark.parametrize(
    "program",
    [
        "sk.save_async(folder, large)",
        "sk.save_async(folder, large).add_done_callback(id); sk.save(folder + ' 2', small)",
        "atexit.register(sk.save_async, folder, large)",
        "sk.Checkpointer(folder, keep=sk.Last(1), on_save=print).save(1, large)",
        "sk.Checkpointer(folder, local=folder + ' host', replicas=0).maybe_save(1, large)",
        "with sk.Checkpointer(folder) as ckpt: ckpt.save(1, large); sys.exit(0)",
        """
        try:
            with sk.Checkpointer(folder) as ckpt:
                ckpt.save(1, large)
                raise StopIteration
        except StopIteration:
            pass
        """,
        ORBAX + "ocp.StandardCheckpointer().save(folder, large)",
        ORBAX + "ocp.CheckpointManager(folder).save(1, args=ocp.args.StandardSave(large))",
        ORBAX + "with ocp.StandardCheckpointer() as c: c.save(folder, large); sys.exit(0)",
        ORBAX
        + "with ocp.CheckpointManager(folder) as manager:"
        + " manager.save(1, args=ocp.args.StandardSave(large)); sys.exit(0)",
        ORBAX
        + "with ocp.v1.training.Checkpointer(folder) as c: c.save_async(1, large); sys.exit(0)",
        ORBAX + "ocp.v1.save_async(folder, large).on_complete(print)",
        ORBAX + "ocp.v1.training.Checkpointer(folder).save_async(1, large).on_complete(print)",
        SERIALIZER,
    ],
)
def test_a_failure_that_the_program_has_not_seen_makes_it_exit_with_1(path, program):
    status, _, err = run(program, path)
    assert status == 1 and "File too large" in err, err


def test_failures_that_the_program_has_seen_or_made_up_for_leave_the_status_alone(path):
    program = """
import contextlib
import jax
import shardkeep.orbax as ocp
from shardkeep.serialization import GlobalAsyncCheckpointManager

handling = lambda: contextlib.suppress(OSError)
assert sk.save_async(f"{folder}/read", large).exception()
sk.save_async(f"{folder}/retried", large)
sk.save(f"{folder}/retried", small)
with handling():
    sk.Checkpointer(f"{folder}/unclosed").save(1, large).result()
with handling(), sk.Checkpointer(f"{folder}/closed") as ckpt:
    ckpt.save(1, large)
with handling(), sk.Checkpointer(f"{folder}/raised in the block") as ckpt:
    ckpt.save(1, large).result()
with handling(), ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(f"{folder}/orbax", large)
with handling(), ocp.CheckpointManager(f"{folder}/manager") as manager:
    manager.save(1, args=ocp.args.StandardSave(large))
with handling():
    ocp.v1.save_async(f"{folder}/v1", large).result()
with handling():
    manager = GlobalAsyncCheckpointManager()
    manager.serialize_with_paths([jax.device_put(large["w"])], [f"{folder}/zarr"])
    manager.wait_until_finished()
atexit.register(sk.save_async(f"{folder}/read in a hook", large).exception)
"""
    status, _, err = run(program, path)
    assert status == 0 and err.count("File too large") == 10, err


@pytest.mark.parametrize(("asked", "status"), [(0, 1), (3, 3)])
def test_hooks_and_buffers_still_run_and_another_status_stays(path, asked, status):
    program = f"""
    import ctypes

    atexit.register(print, "early hook")
    unflushed = open(folder + ".log", "w")
    unflushed.write("buffered")
    ctypes.CDLL(None).printf(b"from C")
    saving = sk.save_async(folder, large)
    atexit.register(print, "late hook")
    sys.exit({asked})
    """
    got, out, _ = run(program, path)
    assert got == (status if sys.platform == "linux" else 1)
    assert all(text in out for text in ("early hook", "late hook", "from C"))
    assert path.with_suffix(".log").read_text() == "buffered"


def test_a_forked_child_is_not_charged_with_its_parents_failure(path):
    program = """
    import concurrent.futures

    concurrent.futures.wait([sk.save_async(folder, large)])
    if (child := os.fork()) == 0:
        sys.exit(0)
    print(os.waitpid(child, 0)[1])
    """
    assert run(program, path)[:2] == (1, "0\n")
