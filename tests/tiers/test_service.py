"""The tier service and its client, when nothing fails."""

import concurrent.futures
import contextlib
import http.client
import http.server
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import requests
import safetensors.numpy

import shardkeep as sk
from shardkeep.tiers import Client
from tests.support import scripts
from tests.support.oracle import assert_same, largest_pack, size_of, weights
from tests.support.paths import ROOT
from tests.support.tier_service import tree, until

pytestmark = pytest.mark.engine


@pytest.mark.filterwarnings("ignore:Use `.*` instead:DeprecationWarning")
def test_a_plain_http_client_saves_with_orbax(service):
    from orbax.checkpoint import v1 as ocp

    service.start("--capacity", "0")
    url, xid, state = f"{service.url}/", 1766657396, {"w": weights((64, 64)), "n": np.arange(5)}

    def post(name, step):
        ids = {"execution_id": xid, "step": step}
        return requests.post(f"{url}/{name}", json=ids, proxies={"http": ""}, timeout=100)

    for step in (0, 1):
        path = post("resolve", step).json()["path"]
        assert not os.path.exists(path)
        ocp.save_pytree(path, state)
        assert post("finalize", step).json() == post("finalize", step).json() == {"status": "ok"}
        assert_same(sorted(ocp.load_pytree(path, state).items()), sorted(state.items()))
    # The newest step stays, as its writer may still be reading it.
    service.settles({0: "evicted", 1: "durable"}, xid)
    path = post("resolve", 0).json()["path"]
    assert path == f"{service.durable}/{xid}/0"
    assert_same(sorted(ocp.load_pytree(path, state).items()), sorted(state.items()))

    ocp.save_pytree(path := post("resolve", 2).json()["path"], state)
    files = [file for file in Path(path).rglob("d/*") if file.is_file()]
    max(files, key=lambda file: file.stat().st_size).unlink()
    assert post("finalize", 2).status_code == 409

    service.lose_database()
    service.start().prefetch(xid, 0)
    assert service.client.wait(xid, 0).path == f"{service.fast}/{xid}/0"
    assert_same(ocp.load_pytree(f"{service.fast}/{xid}/0", state)["w"], state["w"])


def test_all_callers_get_one_path_and_one_copy(service):
    client = service.start()
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        (path,) = set(pool.map(lambda n: client.resolve([7, "7"][n % 2], 3), range(64)))
        sk.save(path, tree(3))
        list(pool.map(lambda _: client.finalize(np.int32(7), 3), range(64)))
    step = client.wait(7, 3)
    assert (step.state, step.path, step.bytes) == ("durable", path, size_of(Path(path)))
    assert_same(sk.load(step.durable_path), tree(3))
    assert service.metric("copied_bytes_total") == step.bytes
    assert service.metric('requests_total{endpoint="finalize",code="200"}') == 64
    assert client.health()["status"] == "ok"

    client.delete(7, 3)
    service.settles({}, 7)
    assert os.listdir(service.fast / "7") == os.listdir(service.durable / "7") == []
    service.process.send_signal(signal.SIGTERM)
    assert service.process.wait() == 0


def test_finalize_refuses_what_is_not_complete(service):
    client = service.start()
    path = Path(client.resolve("run", 1))

    def refused(why):
        with pytest.raises(sk.MismatchError, match=why):
            client.finalize("run", 1)
        assert service.states() == {1: "reserved"}

    refused("does not exist")
    sk.save(path, tree(1))
    (path / "link").symlink_to(service.state)
    refused("only plain files")
    (path / "link").unlink()
    pack = largest_pack(path)
    os.truncate(pack, 100)
    refused("is truncated")
    pack.unlink()
    refused("is missing")
    (path / "root.shardkeep").unlink()
    refused("root.shardkeep")


def test_the_least_recently_used_step_is_evicted_and_can_be_prefetched(service):
    client = service.start("--capacity", "900kB", "--lease", "0")
    for step in range(3):
        service.save(step)
        client.wait("run", step)
    client.resolve("run", 0)
    service.save(3)
    service.settles({0: "durable", 1: "evicted", 2: "durable", 3: "durable"})
    assert sorted(os.listdir(service.fast / "run")) == ["0", "2", "3"]
    assert_same(sk.load(client.resolve("run", 1)), tree(1))

    client.prefetch("run", 1)
    service.settles({0: "durable", 1: "durable", 2: "evicted", 3: "durable"})
    assert client.resolve("run", 1) == f"{service.fast}/run/1"
    assert_same(sk.load(service.fast / "run/1"), tree(1))


def test_a_lease_holds_a_step_even_across_a_restart(service):
    service.start()
    for step in range(3):
        service.save(step)
    service.client.resolve("run", 0)
    service.start("--capacity", "0")
    service.settles({0: "durable", 1: "evicted", 2: "durable"})


def test_the_client_renews_a_lease_until_its_block_ends(service):
    service.start("--lease", "0")
    service.save(0)
    with service.start("--lease", "1").lease("run", 0) as path:
        until(lambda: service.metric('requests_total{endpoint="lease",code="200"}') >= 3)
        assert_same(sk.load(path), tree(0))
    until(lambda: not service.client.steps()[0].leased)


def test_a_step_that_is_saved_anew_is_copied_anew(service):
    client = service.start("--lease", "0")
    service.save(0)
    client.wait("run", 0)
    sk.save(client.resolve("run", 0), tree(1), overwrite=True)
    client.finalize("run", 0)
    assert_same(sk.load(client.wait("run", 0).durable_path), tree(1))
    assert sorted(os.listdir(service.durable / "run/0")) == sorted(
        os.listdir(service.fast / "run/0")
    )
    # Eviction notices it too, if nobody finalizes.
    sk.save(client.resolve("run", 0), tree(2), overwrite=True)
    service.start("--capacity", "0")
    service.settles({0: "evicted"})
    assert_same(sk.load(service.durable / "run/0"), tree(2))


def test_abandoned_reservations_expire_and_take_only_their_debris(service):
    def half_written(folder, written=0):
        (folder / "d").mkdir(parents=True)
        (folder / "d/0").write_bytes(b"data")
        os.utime(folder / "d/0", (written, written))

    half_written(service.fast / "run/4")
    client = service.start()
    paths = [Path(client.resolve("run", step)) for step in range(5)]
    service.kill()
    half_written(paths[1].with_name("1.orbax-checkpoint-tmp"))
    half_written(paths[2], written=time.time() + 3600)
    sk.save(paths[3], tree(3))
    with contextlib.closing(sqlite3.connect(service.state)) as database, database:
        database.execute("UPDATE steps SET leased_until = leased_until - 3600")
    service.start("--reservation", "1").resolve("run", 5)
    service.settles({2: "reserved", 3: "durable"})
    assert sorted(os.listdir(service.fast / "run")) == ["2", "3", "4"]


def ask(service, method, target, body=None, **headers):
    connection = http.client.HTTPConnection(service.url.removeprefix("http://"), timeout=100)
    try:
        connection.request(method, target, body, headers)
        response = connection.getresponse()
        return response.status, json.load(response).get("error")
    finally:
        connection.close()


def test_bad_requests_get_a_reason(service):
    client = service.start()

    def ids(execution_id="run", step=1, **more):
        return json.dumps({"execution_id": execution_id, "step": step} | more)

    bad_ids = ["..", ".", "../x", "a/b", "/etc", "", "a\0", "a\n", "é", "x" * 129, 1.5, None, True]
    cases = [
        *(("/resolve", body, 400, "JSON") for body in ["", "{", '["run", 1]', "null", b"\xff"]),
        *(("/resolve", ids(name), 400, "execution_id") for name in bad_ids),
        *(("/resolve", ids(step=n), 400, "step") for n in [-1, 1.5, "1", "..", None, 2**63]),
        *((f"/{n}", ids(), 404, "no step run/1") for n in ["finalize", "prefetch", "lease"]),
        ("/delete", ids(), 404, "no step run/1"),
        ("/resolve", '{"step": 1}', 400, "execution_id"),
        ("/resolve", "[" * 10_000, 400, "JSON"),
        ("/delete", ids(aftre=1), 400, "aftre"),
        ("/resolve", ids("x" * 20_000), 413, "larger"),
        ("/resolve", ids("x" * 20_000_000), 413, "larger"),
        ("/resolves", ids(), 404, "POST /resolve"),
        ("/list", "", 405, "GET"),
    ]
    secret = json.loads(Path(f"{service.state}.token").read_text())["token"]
    for target, body, status, why in cases:
        got, reason = ask(service, "POST", target, body, Authorization=f"Bearer {secret}")
        assert (got, why in reason) == (status, True), (target, body[:100], reason)
    assert ask(service, "GET", "/list?execution_id=..")[0] == 400
    assert ask(service, "POST", "/resolve", ids(), Origin="http://localhost")[0] == 403
    assert client.steps() == os.listdir(service.fast) == []

    with pytest.raises(sk.NotFoundError, match="no step run/1"):
        client.finalize("run", 1)
    for execution_id, step in [("../x", 1), (1.5, 1), (True, 1), ("run", -1)]:
        with pytest.raises(sk.MismatchError):
            client.resolve(execution_id, step)
    for url in ["127.0.0.1:1", "ftp://127.0.0.1", "http://", "http://127.0.0.1:x", None]:
        with pytest.raises(sk.MismatchError, match="HOST:PORT"):
            Client(url)


def test_with_a_token_every_request_needs_it(service, monkeypatch):
    service.start("--token", "secret")
    for given in ["", "Bearer", "Bearer secre", "Bearer secrets", "Bearer secreT", "Basic secret"]:
        assert ask(service, "GET", "/list", Authorization=given)[0] == 401
    with pytest.raises(sk.StorageError, match="token"):
        Client(service.url).resolve("run", 1)
    assert Client(service.url, token="secret").steps() == []
    monkeypatch.setenv("SHARDKEEP_TOKEN", "secret")
    assert Client(service.url).steps() == []


def test_the_client_retries_and_times_out():
    statuses = [503, None, 200, 503, 503, None, 404]

    class Flaky(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if status := statuses.pop(0):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(b'{"path": "/there", "error": "busy"}')

    with http.server.HTTPServer(("127.0.0.1", 0), Flaky) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert Client(url).resolve(1, 1) == "/there"
        with pytest.raises(sk.StorageError, match="503: busy"):
            Client(url, retries=1).resolve(1, 1)
        Client(url).delete(1, 1)
        server.shutdown()
    assert statuses == []
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = Client(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.05, retries=1)
        with pytest.raises(sk.StorageError, match="timed out"):
            client.health()


def test_an_answer_that_never_ends_times_out():
    class Endless(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            with contextlib.suppress(OSError):
                while self.wfile.write(b" "):
                    time.sleep(0.001)

    with http.server.HTTPServer(("127.0.0.1", 0), Endless) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        client = Client(f"http://127.0.0.1:{server.server_port}", timeout=0.5, retries=0)
        with pytest.raises(sk.StorageError, match="timed out"):
            client.health()


@pytest.mark.processes
@pytest.mark.parametrize(
    ("script", "says"),
    [
        (["examples/tiers.py"], "resumed from step 40"),
        (["benchmarks/tier_clients.py", "--rounds", "1"], "1000 clients, 1 answer, 0 errors"),
    ],
)
def test_the_example_and_the_benchmark_run(script, says):
    done = subprocess.run(
        [sys.executable, *script], cwd=ROOT, env=scripts.ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert says in done.stdout


def test_formats_without_a_commit_marker_are_checked_and_copied_too(service):
    client, state = service.start("--capacity", "0", "--lease", "0"), {"w": weights((64, 64))}
    (path := Path(client.resolve("run", 0))).mkdir(parents=True)
    whole = safetensors.numpy.save(state)
    (path / "model.safetensors").write_bytes(whole[:-1])
    with pytest.raises(sk.MismatchError, match=r"model\.safetensors"):
        client.finalize("run", 0)
    (path / "model.safetensors").write_bytes(whole)
    client.finalize("run", 0)
    service.settles({0: "evicted"})
    service.lose_database()
    assert_same(sk.load(service.start().resolve("run", 0)), state)
