"""Living with other programs: rival jobs, killed ones, event loops and new versions of JAX."""

import ast
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import shardkeep as sk
from tests.support import scripts
from tests.support.oracle import assert_same

# It stops with its data written, until its standard input closes.
HELD_SAVE = """
    from tests.support import internals

    def hold():
        print("written")
        sys.stdin.read()

    internals.COMMIT.before(hold).start()
    try:
        sk.save(sys.argv[1], [np.full(300_000, int(sys.argv[2])) for _ in range(3)])
    except sk.AlreadyExistsError:
        sys.exit(7)
"""


@pytest.mark.processes
def test_of_two_jobs_that_have_both_written_their_data_one_wins_whole(path):
    jobs = [scripts.start(HELD_SAVE, path, number, stdin=-1) for number in range(2)]
    with jobs[0], jobs[1]:
        assert [job.stdout.readline() for job in jobs] == ["written\n"] * 2
        for job in jobs:
            job.stdin.close()
        codes = [job.wait() for job in jobs]
    assert sorted(codes) == [0, 7]
    assert_same(sk.load(path), [np.full(300_000, codes.index(0))] * 3)
    assert len(os.listdir(path)) == 3


@pytest.mark.processes
def test_a_killed_first_save_is_an_error_and_frees_its_path(path):
    with scripts.start(HELD_SAVE, path, 1, stdin=-1) as job:
        assert job.stdout.readline() == "written\n"
        job.send_signal(signal.SIGKILL)
    for call in (sk.load, sk.verify, sk.describe):
        with pytest.raises(sk.NotFoundError, match="has not finished"):
            call(path)
    sk.save(path, 1)
    assert os.listdir(path) == ["root.shardkeep"]


@pytest.mark.processes
def test_saving_needs_no_asyncio_and_leaves_logging_and_warnings_alone(path):
    code = """
        import logging, warnings
        sys.modules["asyncio"] = None
        settings = lambda: (logging.root.level, logging.root.handlers[:], warnings.filters[:])
        before = settings()
        with sk.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.save(1, np.arange(3))
            assert ckpt.load().tolist() == [0, 1, 2]
        assert settings() == before and logging.getLoggerClass() is logging.Logger
    """
    scripts.run(code, path)


def test_private_parts_of_jax_are_named_in_one_module_and_imported_only_on_use():
    package = Path(sk.__file__).parent
    private = re.compile(r"\bjax(lib)?(\.\w+)*(\.| import )_[a-z]")
    naming = [file for file in package.rglob("*.py") if private.search(file.read_text())]
    assert naming == [package / "_jax_private.py"]
    top = ast.parse(naming[0].read_text()).body
    imports = [ast.unparse(node) for node in top if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    assert not any("jax" in line for line in imports)
