"""Runs a suite in processes on this machine, and outlives their failures.

Process 0 of a job reports each finished case on its standard output, as a line of JSON. A process
that fails reports that instead. Its job is then killed, and a new one takes the remaining cases.
"""

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Generator, Iterator
from typing import Any

import yaml

from shardkeep.bench import _fields, _folder, _run
from shardkeep.bench._results import Outcome
from shardkeep.bench._suite import Case, Suite


def run(
    data: dict[str, Any], suite: Suite, cases: list[Case], chosen: list[int], run_id: int
) -> Generator[tuple[Outcome, dict[str, Any]]]:
    """Each chosen case's outcome in turn, with the hardware as its job saw it."""
    scratch = _run.scratch_folder(suite, run_id)
    waiting = list(chosen)
    # A folder that cannot be reached should fail once, and not for each case.
    _folder.create(scratch)
    _folder.size(scratch)
    while waiting:
        batch = waiting[: 1 if suite.isolate else None]
        order = {"suite": data, "run_id": run_id, "cases": batch}
        try:
            with _job(order, suite.processes) as reports:
                for _ in batch:
                    case = cases[waiting.pop(0)]
                    report = reports.get()
                    if "failure" in report:
                        yield case.outcome(status="failed", reason=report["failure"]), {}
                        break
                    yield _fields.build(Outcome, report["outcome"], ""), report["hardware"]
        finally:
            _folder.remove(scratch)


@contextlib.contextmanager
def _job(order: dict[str, Any], count: int) -> Iterator[queue.SimpleQueue[dict[str, Any]]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    reports: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    workers: list[subprocess.Popen[str]] = []
    listeners = []

    def listen(rank: int, worker: subprocess.Popen[str]) -> None:
        assert worker.stdin is not None and worker.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(yaml.safe_dump(order, sort_keys=False)), file=worker.stdin, flush=True)
        for line in worker.stdout:
            if line.endswith("\n"):
                reports.put(json.loads(line))
        code = worker.wait()
        how = f"was killed: {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
        reports.put({"failure": f"process {rank} {how}"})

    try:
        for rank in range(count):
            # In a session of its own, so that whatever a benchmark starts ends with it.
            worker = subprocess.Popen(
                [sys.executable, "-m", "shardkeep.bench._worker", coordinator, str(rank)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            workers.append(worker)
            listeners.append(threading.Thread(target=listen, args=[rank, worker], daemon=True))
            listeners[-1].start()
        yield reports
    except KeyboardInterrupt:
        # A benchmark gets a moment to remove what it has made outside the run's folder.
        for worker in workers:
            worker.send_signal(signal.SIGINT)
        with contextlib.suppress(queue.Empty):
            for _ in workers:
                reports.get(timeout=5)
        raise
    finally:
        # The coordinator goes last, or the others would complain of its loss.
        for worker in reversed(workers):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
        for worker, listener in zip(workers, listeners, strict=False):
            listener.join(5)
            with contextlib.suppress(BrokenPipeError):
                assert worker.stdin is not None
                worker.stdin.close()
