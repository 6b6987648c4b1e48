"""On a bad network: right data or a clear error, and never a root without its data."""

import concurrent.futures
import dataclasses
import email.utils
import json
import signal
import subprocess
import sys
import threading
import time

import pytest

import shardkeep as sk
from shardkeep._save import pending
from tests.support import old_orbax, proxy as faults, scripts
from tests.support.oracle import assert_bits, noise
from tests.support.proxy import when

pytestmark = [pytest.mark.engine, pytest.mark.stress]


SMALL, OLD = noise((200, 200)), noise((100,), seed=1)
# It takes two parts.
LARGE = noise((2200, 1024))


@pytest.fixture
def proxy(s3):
    with faults.Proxy(s3.endpoint) as proxy:
        yield proxy


@pytest.fixture
def flaky(s3, proxy):
    return s3.behind(proxy)


def is_commit(request):
    return request.method == "PUT" and request.path.endswith("/root.shardkeep")


def is_part(request):
    return "partNumber" in request.query


def is_pack_read(request):
    return request.method == "GET" and request.path.endswith(".pack")


def first_of_each(rule):
    """`rule` for each request that has not been seen before."""
    seen = set()

    def is_new(request):
        key = (
            request.method,
            request.target,
            len(request.body),
            request.headers.get("range", "")[-6:],
        )
        return key not in seen and not seen.add(key)

    return when(is_new, rule)


def kinds(s3):
    return sorted(name.rpartition(".")[2] for name in s3.names())


def age(proxy, request):
    reply = proxy.forward(request)
    reply.headers["last-modified"] = email.utils.formatdate(time.time() - 86400, usegmt=True)
    return reply


def reclaim_after_a_day(s3, name):
    """Cleans up as a process would to which every marker looks a day old."""
    with faults.Proxy(s3.endpoint) as proxy:
        proxy.rule = age
        scripts.clean(s3 / name, s3.behind(proxy).env)


def paused_at(matches, action):
    """A rule that runs `action` while the first request that matches is on its way."""
    return when(matches, lambda proxy, request: (action(), proxy.forward(request))[1], times=1)


@pytest.mark.parametrize(
    "fault", [faults.throttle, faults.fail, faults.reset, faults.lose_reply, faults.cut]
)
def test_every_request_survives_a_fault(s3, flaky, proxy, fault):
    proxy.rule = first_of_each(fault)
    flaky.save("a", OLD)
    flaky.save("a", LARGE, overwrite=True, compression="none")
    assert flaky.save("b", LARGE, base=s3 / "a").written_bytes < 10_000
    assert_bits(flaky.load("b"), LARGE)
    assert sum(map(is_commit, proxy.rule.hits)) >= 2
    assert sum(map(is_part, proxy.rule.hits)) == 2
    assert kinds(s3) == sorted(["index", "pack", "shardkeep"] * 2)


@pytest.mark.parametrize("fault", [faults.stall, faults.hang])
def test_a_stalled_transfer_is_tried_again(flaky, proxy, fault):
    flaky = flaky.using(stall_timeout=0.5)
    proxy.rule = when(is_part, faults.hang, times=1)
    flaky.save("a", LARGE, compression="none")
    assert proxy.rule.hits
    proxy.rule = when(is_pack_read, fault, times=1)
    assert_bits(flaky.load("a"), LARGE)
    assert proxy.rule.hits


def test_a_broken_read_goes_on_from_where_it_ended(s3, flaky, proxy):
    s3.save("a", LARGE, compression="none")
    proxy.rule = when(is_pack_read, faults.cut, times=1)
    assert_bits(flaky.load("a"), LARGE)
    first, last = proxy.rule.hits[0].headers["range"].split("-")
    starts = [r.headers["range"].split("-")[0] for r in proxy.log if last in r.headers["range"]]
    assert starts[0] == first != starts[-1]


def test_bytes_that_change_on_the_way_fail_their_checksum(s3, flaky, proxy):
    def garble(proxy, request):
        reply = proxy.forward(request)
        return dataclasses.replace(reply, body=reply.body[:-1] + bytes([reply.body[-1] ^ 1]))

    s3.save("a", SMALL)
    proxy.rule = when(is_pack_read, garble)
    with pytest.raises(sk.CorruptError, match="fails its checksum"):
        flaky.load("a")


@pytest.mark.parametrize(
    ("victim", "fault", "message"),
    [
        (lambda r: r.query.get("partNumber") == "2", faults.fail, "500 InternalError. Gave up on"),
        (lambda r: r.method == "POST" and "uploadId" in r.query, faults.deny, "403 AccessDenied"),
        (lambda r: r.path.endswith(".index"), faults.reset, "connection to .* broke"),
        (is_commit, faults.throttle, "cannot commit .* 503 SlowDown"),
        (is_commit, faults.deny, "cannot commit .* 403 AccessDenied"),
    ],
)
def test_a_failed_save_leaves_the_old_checkpoint_and_nothing_else(
    s3, flaky, proxy, victim, fault, message
):
    s3.save("a", OLD)
    before = s3.names()
    proxy.rule = when(victim, fault)
    with pytest.raises(sk.StorageError, match=message):
        flaky.using(retry_timeout=0.3).save("a", LARGE, overwrite=True, compression="none")
    assert (s3.names(), s3.unfinished_uploads()) == (before, [])
    assert_bits(s3.load("a"), OLD)


def test_a_failing_server_is_not_mistaken_for_an_empty_run(s3, flaky, proxy):
    s3.save("run/1", OLD)
    proxy.rule = when(lambda request: "/run/1/" in request.path, faults.fail)
    ckpt = sk.Checkpointer(s3 / "run", storage_options=flaky.using(retry_timeout=0.1).options)
    with ckpt, pytest.raises(sk.StorageError, match="500 InternalError"):
        ckpt.restore_or(OLD)


def test_a_commit_is_one_conditional_put(flaky, proxy):
    flaky.save("a", OLD)
    flaky.save("a", SMALL, overwrite=True)
    first, second = filter(is_commit, proxy.log)
    assert first.headers["if-none-match"] == "*"
    assert second.headers["if-match"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_saves_that_race_one_is_whole(s3, flaky, proxy, overwrite, monkeypatch):
    # As in two processes, which do not wait for each other.
    monkeypatch.setattr(pending, "saves_to", lambda *_: [])
    proxy.rule = paused_at(is_commit, lambda: s3.save("a", OLD))
    if overwrite:
        flaky.save("a", SMALL, overwrite=True)
    else:
        with pytest.raises(sk.AlreadyExistsError, match="another save committed"):
            flaky.save("a", SMALL)
    assert_bits(s3.load("a"), SMALL if overwrite else OLD)
    assert kinds(s3) == ["index", "pack", "shardkeep"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_clean_up_at_any_request_of_a_save_stops_it_or_spares_it(s3, flaky, proxy, overwrite):
    outcomes = []
    for turn in range(10):
        name = str(turn)
        proxy.log.clear()
        proxy.rule = paused_at(
            lambda _, turn=turn: len(proxy.log) > turn, lambda n=name: reclaim_after_a_day(s3, n)
        )
        if overwrite:
            s3.save(name, OLD)
        try:
            flaky.save(name, SMALL, overwrite=overwrite)
        except sk.StorageError:
            outcomes.append("stopped")
            assert len(s3.names(name)) == (3 if overwrite else 0)
            if overwrite:
                assert_bits(s3.load(name), OLD)
        else:
            outcomes.append("at commit" if any(map(is_commit, proxy.rule.hits)) else "spared")
            assert_bits(s3.load(name), SMALL)
    assert set(outcomes) == {"stopped", "at commit", "spared"}


@pytest.mark.parametrize("is_superseded", [False, True])
def test_a_commit_that_arrives_after_its_save_gave_up_finds_its_data_or_fails(
    s3, flaky, proxy, is_superseded
):
    s3.save("a", OLD)
    proxy.rule = when(is_commit, faults.reset)
    with pytest.raises(sk.StorageError, match="may still arrive"):
        flaky.using(retry_timeout=0.1).save("a", SMALL, overwrite=True)
    reclaim_after_a_day(s3, "a")
    assert_bits(s3.load("a"), OLD)
    if is_superseded:
        s3.save("a", 5, overwrite=True)
        reclaim_after_a_day(s3, "a")
        assert kinds(s3) == ["shardkeep"]
    assert proxy.forward(proxy.rule.hits[0]).status == (412 if is_superseded else 200)
    if is_superseded:
        assert s3.load("a") == 5
    else:
        assert_bits(s3.load("a"), SMALL)


@pytest.mark.processes
def test_a_dry_run_does_not_list_a_save_whose_commit_may_arrive(s3, flaky, proxy):
    proxy.rule = when(is_commit, faults.reset)
    with pytest.raises(sk.StorageError, match="may still arrive"):
        flaky.using(retry_timeout=0.1).save("a", SMALL)
    proxy.rule = age
    command = [sys.executable, "-m", "shardkeep", "clean", s3 / "a", "--dry-run", "--json"]
    answer = subprocess.check_output(command, env=scripts.ENVIRONMENT | flaky.env)
    assert json.loads(answer)["bytes"] == 0


def test_a_slow_request_that_fails_is_tried_again(s3, flaky, proxy):
    proxy.rule = when(is_commit, lambda *_: time.sleep(0.3), times=1)
    flaky.using(retry_timeout=0.2).save("a", SMALL)
    assert_bits(s3.load("a"), SMALL)


def test_a_failing_server_does_not_hide_that_an_orbax_save_is_unfinished(s3, flaky, proxy):
    s3.upload(old_orbax.GOLDEN / "0.11.5/run/7", "7")
    s3.request("PUT", "7/_CHECKPOINT_METADATA", b'{"init_timestamp_nsecs": 1}')
    with pytest.raises(sk.NotFoundError, match="has not finished"):
        flaky.load("7/default")
    proxy.rule = when(lambda request: request.path.endswith("7/_CHECKPOINT_METADATA"), faults.fail)
    with pytest.raises(sk.StorageError, match="InternalError"):
        flaky.using(retry_timeout=0.1).load("7/default")


def test_a_load_starts_again_if_the_checkpoint_is_replaced(s3, flaky, proxy):
    s3.save("a", SMALL)
    proxy.rule = paused_at(is_pack_read, lambda: s3.save("a", OLD, overwrite=True))
    assert_bits(flaky.load("a"), OLD)


def test_the_steps_of_a_run_are_looked_at_side_by_side(s3, flaky, proxy):
    for step in range(6):
        s3.save(f"run/{step}", step)
    together = threading.Barrier(6, timeout=60)
    proxy.rule = when(
        lambda request: request.path.endswith("root.shardkeep"),
        lambda proxy, request: (together.wait(), proxy.forward(request))[1],
        times=6,
    )
    with sk.Checkpointer(s3 / "run", storage_options=flaky.options) as ckpt:
        assert ckpt.steps() == list(range(6))
    assert not together.broken


def test_the_first_retention_pass_looks_at_steps_side_by_side(s3, flaky, proxy):
    for step in range(4):
        s3.save(f"run/{step}", step)
    together = threading.Barrier(4, timeout=60)
    proxy.rule = when(
        lambda request: any(f"run%2F{step}%2F" in request.target for step in range(4)),
        lambda proxy, request: (together.wait(), proxy.forward(request))[1],
        times=4,
    )
    with sk.Checkpointer(s3 / "run", keep=sk.Last(2), storage_options=flaky.options) as ckpt:
        ckpt.save(4, 4)
        assert ckpt.steps() == [3, 4]
    assert len(proxy.rule.hits) == 4
    assert not together.broken


@pytest.mark.processes
def test_retention_still_runs_when_the_program_ends_during_a_save(s3, monkeypatch):
    for step in range(3):
        s3.save(f"run/{step}", step)
    monkeypatch.setattr(scripts, "ENVIRONMENT", scripts.ENVIRONMENT | s3.env)
    scripts.run("sk.Checkpointer(sys.argv[1], keep=sk.Last(1)).save(3, 3)", s3 / "run")
    assert s3.names("run") == ["3/root.shardkeep", "run.shardkeep"]


@pytest.mark.processes
def test_ctrl_c_ends_any_wait_and_aborts_the_upload(s3, flaky, proxy, monkeypatch):
    script = """
        url, large = sys.argv[1], np.arange(3 << 20, dtype=np.float32)
        options = {"storage_options": {"retry_timeout": 10_000, "stall_timeout": 10_000}}
        for call in (
            lambda: sk.save(f"{url}/b", large, compression="none", **options),
            lambda: sk.save(f"{url}/b", 1, **options),
            lambda: sk.load(f"{url}/a", **options),
            lambda: sk.load(f"{url}/a", **options),
            lambda: sk.Checkpointer(url, **options).steps(),
        ):
            input()
            try:
                call()
            except KeyboardInterrupt:
                print("interrupted")
    """
    s3.save("a", SMALL)
    before = s3.names()
    monkeypatch.setattr(scripts, "ENVIRONMENT", scripts.ENVIRONMENT | flaky.env)
    waits = [
        (is_part, faults.hang),
        (lambda request: True, faults.throttle),
        (lambda request: True, faults.throttle),
        (is_pack_read, faults.stall),
        (lambda request: True, faults.hang),
    ]
    with (
        concurrent.futures.ThreadPoolExecutor(1) as pool,
        scripts.start(script, s3.url, stdin=-1, stderr=None) as process,
    ):
        try:
            for victim, fault in waits:
                proxy.rule = when(victim, fault)
                print(file=process.stdin, flush=True)
                while not proxy.rule.hits and process.poll() is None:
                    time.sleep(0.01)
                process.send_signal(signal.SIGINT)
                assert pool.submit(process.stdout.readline).result(100) == "interrupted\n"
        finally:
            process.kill()
    assert (s3.names(), s3.unfinished_uploads()) == (before, [])
