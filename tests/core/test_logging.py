"""The engine's events reach the `shardkeep` logger."""

import logging
import threading

import numpy as np
import pytest

import shardkeep as sk
from tests.support import proxy, scripts
from tests.support.buckets import KEY, SECRET

TREE = {"w": np.ones(3)}


def test_events_are_logged_on_the_callers_thread_while_the_level_allows(path, tmp_path, caplog):
    sk.save(path, TREE)
    with caplog.at_level(logging.DEBUG, "shardkeep"):
        sk.convert(path, tmp_path / "a\x1b%s.safetensors")
        sk.describe(tmp_path / "a\x1b%s.safetensors")
    for text in "opened a checkpoint", "converting", "recognised a file", "format=safetensors":
        assert text in caplog.text
    assert all(message.isprintable() for message in caplog.messages)
    origins = {(record.name, record.thread) for record in caplog.records}
    assert origins == {("shardkeep", threading.get_ident())}

    caplog.clear()
    with caplog.at_level(logging.INFO, "shardkeep"):
        sk.describe(path)
    assert not caplog.records


def test_a_retry_is_logged_before_the_save_returns_and_no_credential_is(s3, caplog):
    def is_commit(request):
        return request.method == "PUT" and request.path.endswith("/root.shardkeep")

    with proxy.Proxy(s3.endpoint) as flaky, caplog.at_level(1, "shardkeep"):
        flaky.rule = proxy.when(is_commit, proxy.fail, times=1)
        s3.behind(flaky).save("a", TREE)
        assert "trying again" in caplog.text
        s3.behind(flaky).load("a")
    assert s3 / "a" in caplog.text
    assert KEY not in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.processes
def test_silent_by_default_and_safe_in_a_fork_and_at_exit(path):
    code = """
        import atexit, logging, threading, warnings
        sk.save(sys.argv[1], {"w": np.ones(3)})
        sk.load(sys.argv[1])
        logging.basicConfig(stream=sys.stdout, format="%(process)d %(message)s")
        logging.getLogger("shardkeep").setLevel(logging.DEBUG)

        def describe_until_stopped():
            while not stop.is_set():
                sk.describe(sys.argv[1])

        stop = threading.Event()
        thread = threading.Thread(target=describe_until_stopped)
        sk.save(sys.argv[1] + "-child", 1)
        thread.start()
        warnings.simplefilter("ignore", DeprecationWarning)
        for _ in range(10):
            if (child := os.fork()) == 0:
                lines = []
                logging.getLogger("shardkeep").addFilter(lambda r: lines.append(r.getMessage()))
                sk.describe(sys.argv[1] + "-child")
                os._exit(0 if lines and all("-child" in line for line in lines) else 1)
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
        thread.join()
        atexit.register(sk.describe, sys.argv[1] + "-child")
    """
    out, err = scripts.run(code, path)
    assert not err
    assert "-child" in out.splitlines()[-1]


def test_a_warning_names_a_caller_whose_folder_starts_with_the_packages_name(tmp_path):
    np.save(tmp_path / "unchecked.npy", np.ones(3))
    caller = f"{sk.__path__[0]}_experiments/train.py"
    with pytest.warns(RuntimeWarning) as caught:
        exec(
            compile("sk.verify(path)", caller, "exec"),
            {"sk": sk, "path": tmp_path / "unchecked.npy"},
        )
    assert [warning.filename for warning in caught] == [caller]
