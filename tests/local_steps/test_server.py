"""The server that lets other hosts read a local folder: its token, its paths and its limits."""

import contextlib
import http.client
import os
import time

import pytest

import shardkeep as sk
from shardkeep import _engine

TOKEN, DIRECTORY, SAVE = "a-token-for-this-test", 7, "ab" * 16
STEP = f"40-{DIRECTORY:016x}-{1:016x}-0-{SAVE}"
PACK = f"/{STEP}/{SAVE}-p0-0.pack"
LARGEST = 4 << 20
DATA = os.urandom(LARGEST + 100)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "local" / STEP).mkdir(parents=True)
    (tmp_path / f"local{PACK}").write_bytes(DATA)
    return tmp_path / "local"


def serve(folder, ip="127.0.0.1", token=TOKEN):
    return _engine.PeerServer(str(folder), DIRECTORY, [1], f"{ip}:0", token)


def ask(address, path=PACK, method="GET", span="bytes=10-19", token=f"Bearer {TOKEN}", **more):
    headers = {"Range": span, "Authorization": token} | more
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        body = b"new" if method in ("PUT", "POST") else None
        connection.request(method, path, body, {k: v for k, v in headers.items() if v is not None})
        reply = connection.getresponse()
        return reply.status, reply.read()


def test_it_serves_ranges_up_to_its_limit(folder):
    server = serve(folder)
    assert ask(server.address) == (206, DATA[10:20])
    assert ask(server.address, span=f"bytes=100-{LARGEST + 99}") == (206, DATA[100:])
    past_end = f"bytes={len(DATA) - 1}-{len(DATA)}"
    for span in [None, f"bytes=0-{LARGEST}", past_end, "bytes=5-", "bytes=9-3", "bytes=0-1,4-5"]:
        assert ask(server.address, span=span) == (416, b"")


def test_it_answers_only_with_the_token(folder):
    server = serve(folder)
    wrong = [
        None,
        "",
        "Bearer ",
        TOKEN,
        f"Bearer {TOKEN[:-1]}",
        f"Bearer {TOKEN}x",
        f"Basic {TOKEN}",
    ]
    for token in wrong:
        for path, method in [(PACK, "GET"), (PACK, "HEAD"), ("/missing", "GET")]:
            assert ask(server.address, path, method, token=token) == (401, b"")


def test_it_serves_only_the_checkpoint_files_of_its_run(folder):
    other_run = f"40-{8:016x}-{2:016x}-0-{SAVE}"
    present = ["notes.txt", f"{STEP}/notes.txt", f"{STEP}/{'cd' * 16}-p0-0.pack"]
    for name in [*present, f"{other_run}/root.shardkeep", "../root.shardkeep"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(DATA[:100])
    server = serve(folder)
    refused = [
        *present,
        f"{other_run}/root.shardkeep",
        "",
        STEP,
        "../root.shardkeep",
        f"{STEP}/../../root.shardkeep",
        f"{STEP}/%2e%2e/notes.txt",
        str(folder.parent / "root.shardkeep"),
    ]
    assert [ask(server.address, f"/{path}") for path in refused] == [(403, b"")] * len(refused)
    assert ask(server.address, f"/{STEP}/root.shardkeep") == (404, b"")

    (folder / STEP / "root.shardkeep").symlink_to(folder.parent / "root.shardkeep")
    (folder / f"5{STEP}").symlink_to(folder.parent)
    for step in (STEP, f"5{STEP}"):
        assert ask(server.address, f"/{step}/root.shardkeep") == (404, b"")


def test_it_stores_nothing_and_bounds_a_requests_head(folder):
    server = serve(folder)
    for method in ("PUT", "POST", "DELETE"):
        assert ask(server.address, method=method) == (405, b"")
    with contextlib.suppress(ConnectionError):
        assert ask(server.address, padding="x" * 20_000) == (431, b"")
    assert ask(server.address) == (206, DATA[10:20])
    assert [file.name for file in (folder / STEP).iterdir()] == [PACK.rpartition("/")[2]]


def test_it_needs_one_address_and_a_token(folder):
    for options in ({"ip": "0.0.0.0"}, {"ip": "[::]"}, {"token": ""}):
        with pytest.raises(sk.StorageError, match="needs one address and a token"):
            serve(folder, **options)


def test_its_port_closes_when_it_is_dropped(folder):
    address, deadline = serve(folder).address, time.monotonic() + 60
    with contextlib.suppress(ConnectionError):
        while ask(address):
            assert time.monotonic() < deadline
