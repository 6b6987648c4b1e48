"""One process of a job that `_local.py` starts. It lives until it is killed."""

import dataclasses
import json
import os
import signal
import sys
import threading
import traceback
from typing import Any

import yaml

from shardkeep import multihost
from shardkeep._errors import CheckpointError
from shardkeep.bench import _machine, _run, _suite


def _end_with_parent(orders: int) -> None:
    os.read(orders, 1)
    os.killpg(0, signal.SIGKILL)


def main(coordinator: str, rank: int) -> None:
    order = yaml.safe_load(json.loads(sys.stdin.readline()))
    threading.Thread(target=_end_with_parent, args=[os.dup(0)]).start()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Whatever a benchmark prints goes to standard error, and not among the reports.
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def report(**content: Any) -> None:
        sys.stdout.flush()
        print(json.dumps(content), file=reports, flush=True)

    try:
        suite, cases = _suite.parse(order["suite"])
        _run.use_cpu_devices(suite)
        if suite.processes > 1:
            _run.join(coordinator, suite.processes, rank)
        runner = _run.Runner(suite, order["run_id"])
        hardware = _machine.hardware(_run.scratch_folder(suite, order["run_id"]))
        for number in order["cases"]:
            outcome = runner.run(number, cases[number])
            sys.stdout.flush()
            if multihost.process_index() == 0:
                report(outcome=dataclasses.asdict(outcome), hardware=hardware)
            # No process may report a failure of the next case before this one is reported.
            multihost.sync_global_processes("reported")
    except BaseException as error:
        if not isinstance(error, CheckpointError | KeyboardInterrupt):
            traceback.print_exc()
        place = f"process {rank}: " if order["suite"].get("processes", 1) > 1 else ""
        report(failure=f"{place}{type(error).__name__}: {error}")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Event().wait()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
