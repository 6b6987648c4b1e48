"""A `jax.distributed` job of real processes on loopback, which run functions on request."""

import builtins
import importlib
import marshal
import multiprocessing.connection
import os
import pickle
import socket
import subprocess
import sys
import traceback
import types
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from _pytest.assertion import rewrite

from shardkeep._jax_private import bind_collectives_to_loopback
from tests.support.scripts import ENVIRONMENT

# What the asserts in a function refer to, once pytest has rewritten them.
PYTEST_NAMES = {"@pytest_ar": rewrite, "@py_builtins": builtins}


class Launch(NamedTuple):
    """How one process starts. Only a process in a network namespace of its own leaves loopback."""

    # The words before its command.
    prefix: Sequence[str] = ()
    coordinator: str = "127.0.0.1"
    bind: str = "127.0.0.1"


class Job:
    def __init__(self, processes, devices=2, launches=None):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        environment = ENVIRONMENT | {
            "JAX_PLATFORMS": "cpu",
            "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
        }
        self.processes, self._pipes = [], []
        for rank, launch in enumerate(launches or [Launch()] * processes):
            ours, theirs = multiprocessing.Pipe()
            addresses = [f"{launch.coordinator}:{port}", f"{launch.bind}:{port}"]
            arguments = map(str, [*addresses, processes, rank, theirs.fileno()])
            self.processes.append(
                subprocess.Popen(
                    [*launch.prefix, sys.executable, "-m", __name__, *arguments],
                    env=environment,
                    pass_fds=[theirs.fileno()],
                )
            )
            theirs.close()
            self._pipes.append(ours)

    def attempt(self, function, *arguments):
        """By rank, what `function(rank, *arguments)` returns or raises. It can have no closure."""
        for pipe in self._pipes:
            pipe.send((function.__module__, marshal.dumps(function.__code__), arguments))
        outcomes = []
        for pipe in self._pipes:
            assert pipe.poll(200), f"process {len(outcomes)} hangs, after {outcomes}"
            try:
                outcomes.append(pipe.recv())
            except (EOFError, ConnectionError):
                outcomes.append(ChildProcessError("died"))
        return outcomes

    def run(self, function, *arguments):
        """As `attempt`, but every process must succeed."""
        outcomes = self.attempt(function, *arguments)
        failures = [x for x in outcomes if isinstance(x, BaseException)]
        assert not failures, "\n".join(str(getattr(x, "__notes__", [x])[-1]) for x in failures)
        return outcomes

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()


def spread(value, spec=(), shape=(-1,), processes=None):
    """In a job: `value` as an array on the devices of `processes`, by default of all."""
    import jax

    devices = [d for d in jax.devices() if processes is None or d.process_index in processes]
    mesh = jax.sharding.Mesh(np.array(devices).reshape(shape), tuple("xy"[: len(shape)]))
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])


def coordinator_keys():
    """In a job: Shardkeep's keys in the coordinator, once every process has got here."""
    from jax._src.distributed import global_state

    global_state.client.wait_at_barrier("before counting", 60_000)
    keys = [key for key, _ in global_state.client.key_value_dir_get_bytes("shardkeep/")]
    global_state.client.wait_at_barrier("after counting", 60_000)
    return keys


def portable(error):
    """`error`, or a stand-in if it would not survive the pipe, as pytest's own failures do not."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        stand_in = AssertionError(f"{type(error).__name__}: {error}")
        stand_in.__notes__ = error.__notes__
        return stand_in


def serve(address, bind_address, processes, rank, descriptor):
    import jax

    jax.distributed.initialize(
        address,
        processes,
        rank,
        coordinator_bind_address=bind_address,
        cluster_detection_method="deactivate",
    )
    bind_collectives_to_loopback()
    if os.environ.get("SHARDKEEP_POSE_AS"):
        importlib.import_module("tests.support.accelerators").guard_transfers()
    pipe = multiprocessing.connection.Connection(descriptor)
    while True:
        try:
            module, code, arguments = pipe.recv()
        except EOFError:
            os._exit(0)
        function = types.FunctionType(
            marshal.loads(code), vars(importlib.import_module(module)) | PYTEST_NAMES
        )
        try:
            pipe.send(function(rank, *arguments))
        except BaseException as error:
            error.add_note(traceback.format_exc())
            pipe.send(portable(error))


if __name__ == "__main__":
    serve(*sys.argv[1:3], *map(int, sys.argv[3:]))
