"""The time of a round against JAX's own barrier, with real clients in threads.

Run it with `PYTHONPATH=.`, and optionally the numbers of clients. They all share this process's
GIL and this machine's cores with the coordinator, which in a real job they would not.
"""

import concurrent.futures
import os
import resource
import socket
import statistics
import subprocess
import sys
import threading
import time

from jaxlib import _jax

from tests.support.coordinators import SimulatedProcess, Watched

# Seconds after which JAX gives up on a client.
PATIENCE = 600
REPEATS = 3
ROUNDS = 3
# As many bytes as a save sends to the primary.
MESSAGE = bytes(200)


def connect(pool, count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    service = _jax.get_distributed_runtime_service(address, count, heartbeat_timeout=PATIENCE)
    clients = [
        _jax.get_distributed_runtime_client(
            address, rank, heartbeat_timeout=PATIENCE, use_compression=True
        )
        for rank in range(count)
    ]
    list(pool.map(lambda client: client.connect(), clients))
    return service, clients


def seconds(pool, count, work):
    """From the moment that all threads start `work(rank)` until the last has ended it."""
    starts = []
    together = threading.Barrier(count, action=lambda: starts.append(time.perf_counter()))

    def run(rank):
        together.wait()
        work(rank)
        return time.perf_counter()

    return max(pool.map(run, range(count))) - starts[0]


def measure(count):
    # Otherwise each of the hundreds of threads that wait for the GIL wakes up every 5 ms.
    sys.setswitchinterval(1.0)
    pool = concurrent.futures.ThreadPoolExecutor(count)
    _service, clients = connect(pool, count)
    primary = Watched(clients[0])
    processes = [
        SimulatedProcess(client, rank, count) for rank, client in enumerate([primary, *clients[1:]])
    ]
    operations = {}

    def barriers(rank):
        for round in range(ROUNDS):
            clients[rank].wait_at_barrier(f"{repeat} {round}", 600_000)

    def decide(operation):
        assert operation.decide("round", MESSAGE, lambda all: b"%d" % len(all)) == b"%d" % count

    def whole_call(rank):
        with processes[rank].operation() as operation:
            decide(operation)

    def join(rank):
        operations[rank] = processes[rank].operation()
        decide(operations[rank])

    def rounds(rank):
        for _ in range(ROUNDS):
            decide(operations[rank])

    figures = []
    for repeat in range(REPEATS):  # noqa: B007
        barrier = seconds(pool, count, barriers) / ROUNDS
        seconds(pool, count, join)
        round = seconds(pool, count, rounds) / ROUNDS
        seconds(pool, count, lambda rank: operations[rank].leave())
        before = len(primary.log)
        call = seconds(pool, count, whole_call)
        figures.append((barrier, round, call, len(primary.log) - before))
    barrier, round, call, requests = map(statistics.median, zip(*figures, strict=True))
    print(
        f"{count:7} {barrier:10.3f} {round:8.3f} {round / barrier:6.1f} {call:13.3f} {requests:19}",
        flush=True,
    )
    # Hundreds of clients take long to disconnect, and end the process if the service goes first.
    os._exit(0)


def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if sys.argv[1:2] == ["--one"]:
        measure(int(sys.argv[2]))
    print("clients  barrier s  round s  ratio  whole call s  primary's requests", flush=True)
    for count in sys.argv[1:] or ["64", "128", "256", "512"]:
        quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "2"}
        subprocess.run([sys.executable, __file__, "--one", count], env=quiet, check=True)


if __name__ == "__main__":
    main()
