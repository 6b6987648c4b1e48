"""Many clients resolve one new step at once. Fails unless all get one answer, without an error.

Each client has a connection of its own, opened as part of the timing, and makes one attempt.
"""

import argparse
import asyncio
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time


async def resolve(port: int, step: int, began: float) -> tuple[str, float]:
    body = json.dumps({"execution_id": 1, "step": step})
    headers = f"Host: 127.0.0.1\r\nContent-Length: {len(body)}\r\nConnection: close"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"POST /resolve HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        head, _, answer = (await asyncio.wait_for(reader.read(), 120)).partition(b"\r\n\r\n")
    finally:
        writer.close()
    if not head.startswith(b"HTTP/1.1 200"):
        raise OSError(f"refused: {answer!r}")
    return json.loads(answer)["path"], time.perf_counter() - began


async def stampede(port: int, step: int, clients: int) -> None:
    began = time.perf_counter()
    calls = (resolve(port, step, began) for _ in range(clients))
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if errors:
        sys.exit(f"{clients} clients, {len(errors)} errors, such as {errors[0]!r}")
    paths, seconds = zip(*outcomes, strict=True)
    if len(set(paths)) != 1:
        sys.exit(f"{clients} clients got {len(set(paths))} different answers")
    print(
        f"{clients} clients, 1 answer, 0 errors: half had it after"
        f" {statistics.median(seconds) * 1e3:.0f} ms, and all after {max(seconds) * 1e3:.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", help="where the tiers and the database go")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        command = [sys.executable, "-m", "shardkeep", "serve", "--listen", "127.0.0.1:0"]
        command += [f"--{name}={folder}/{name}" for name in ("fast", "durable", "state")]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:
            try:
                port = int(service.stdout.readline().rpartition(":")[2])
                for step in range(options.rounds):
                    asyncio.run(stampede(port, step, options.clients))
            finally:
                service.terminate()


if __name__ == "__main__":
    main()
