"""The job that `test_model.py` drives and kills. It takes one call a line from standard input."""

import json
import os
import sys
import warnings

import jax  # noqa: F401  Each job would otherwise import it anew.
import numpy as np

import shardkeep as sk


def tree(serial, is_poisoned):
    """What the save with this serial number holds."""
    return {
        "serial": serial,
        "frozen": np.arange(5000),
        "w": np.arange(5000) * (serial + 2),
        "scale": np.array([serial, np.nan if is_poisoned else 1.0]),
        "mask": np.array([0.0, -np.inf]),
    }


def open_run(directory, local=None):
    """With `local`, even steps go there too."""
    hosts = {} if local is None else {"local": local, "local_every": 2, "replicas": 0}
    keep = [sk.Last(2), sk.Best(1, "loss")]
    return sk.Checkpointer(directory, keep=keep, incremental=True, handle_sigterm=False, **hosts)


def launch_jobs():
    """Starts a job, and another whenever that is killed. Each begins by printing its id."""
    while (job := os.fork()) != 0:
        if not os.WIFSIGNALED(os.waitpid(job, 0)[1]):
            return
    print(os.getpid())
    serve()


def serve():
    # The test's own readers check the warnings.
    warnings.simplefilter("ignore", RuntimeWarning)
    for line in sys.stdin:
        call, *arguments = json.loads(line)
        print("started")
        if call == "open":
            ckpt = open_run(*arguments)
            ckpt.restore_or(tree(0, is_poisoned=False))
        elif call in ("save", "maybe_save"):
            step, serial, is_poisoned, metrics = arguments
            getattr(ckpt, call)(step, tree(serial, is_poisoned), metrics)
        else:
            getattr(ckpt, call)(*arguments)
        ckpt.wait()
        sys.stdout.write("done\n")  # In one piece, since a kill may come at any time.
