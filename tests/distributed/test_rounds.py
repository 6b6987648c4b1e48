"""What coordination costs in requests, and how it gets over calls and requests that go astray."""

import concurrent.futures
import itertools
import math
import re
import time

import numpy as np
import pytest

import shardkeep as sk
from shardkeep import multihost
from shardkeep._distributed import heartbeat, kv_store
from shardkeep._distributed.heartbeat import Pace
from shardkeep._distributed.rounds import Rounds
from tests.support.coordinators import MemoryClient, SimulatedProcess, Watched, watching
from tests.support.jobs import coordinator_keys, spread
from tests.support.oracle import assert_bits, noise

pytestmark = [pytest.mark.slow, pytest.mark.stress]


VALUE = noise((64, 1024))


def in_threads(work, items):
    with concurrent.futures.ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def open_calls(store):
    return [key for key in store.values if key.startswith("shardkeep/")]


def count_requests(size):
    """For a call of two rounds, without heartbeats: the primary's, another's, and those of all."""
    store = MemoryClient()
    clients = [Watched(store) for _ in range(size)]
    processes = [SimulatedProcess(client, rank, size) for rank, client in enumerate(clients)]
    # All but two processes only send, so that they need no threads.
    calls = [process.next_call() for process in processes[2:]]
    for call, round in itertools.product(calls, (1, 2)):
        group = call.series.group
        Rounds(call.join(), group, print).send(round, b"%d" % group.rank)

    def work(process):
        with process.operation() as operation:
            for _ in range(2):
                verdict = operation.decide("sum", b"%d" % operation.rank, b",".join)
                assert verdict == ",".join(map(str, range(size))).encode()

    in_threads(work, processes[:2])
    for call in calls:
        call.leave()
    assert open_calls(store) == []
    # Once in a job, a process lists itself under its host, and reads that list.
    assert [sum("/hosts/" in key for _, key in client.log) for client in clients[:2]] == [2, 2]
    counts = [
        sum("heartbeats" not in key and "/hosts/" not in key for _, key in client.log)
        for client in clients
    ]
    return counts[0], counts[1], sum(counts)


@pytest.mark.parametrize("size", [4, 4096])
def test_the_requests_of_each_process_do_not_grow_with_the_job(size):
    primary, other, total = count_requests(size)
    assert primary <= 18 and other <= 13 and total <= 13 * size + 5


def test_two_operations_of_4096_processes_beat_with_under_1000_requests_a_second():
    store, size = MemoryClient(), 4096
    for rank in (0, 1):
        client = Watched(store)
        process = SimulatedProcess(client, rank, size)
        heartbeats = heartbeat.Heartbeats(process.next_call().join(), process.group)
        client.log.clear()
        heartbeats.listen()
        heartbeats.beat("write", 1, 0, None)
        for timeout in (1, 600, math.inf):
            assert 2 * size * len(client.log) / Pace.of(size, timeout).interval < 1000
    assert [round(Pace.of(n, 600).silence) for n in (2, 512, 4096)] == [20, 20, 91]


def test_the_limit_on_silence_can_be_set(monkeypatch):
    monkeypatch.setenv("SHARDKEEP_SILENCE_SECONDS", "1")
    store = MemoryClient()
    primary, other = (SimulatedProcess(store, rank, 2) for rank in range(2))
    # It sends its first message, and is not heard of again.
    Rounds(other.next_call().join(), other.group, print).send(1, b"")
    with pytest.raises(sk.PeerError, match="process 1 died"), primary.operation(timeout=10) as call:
        call.barrier("first")
        call.barrier("second")
    monkeypatch.setenv("SHARDKEEP_SILENCE_SECONDS", "soon")
    with pytest.raises(sk.MismatchError, match="SHARDKEEP_SILENCE_SECONDS must be a number"):
        primary.operation()


def test_the_last_process_to_stop_knows_it_whoever_has_left():
    for order in itertools.permutations(range(3)):
        store = MemoryClient()
        first, second, last = (SimulatedProcess(store, rank, 3).operation() for rank in order)
        first.say_stopped()
        assert not first.wait_until_alone(0)
        first.leave()
        assert not second.wait_until_alone(0)
        assert last.wait_until_alone(0) and second.wait_until_alone(60)
        second.leave()
        last.leave()
        assert open_calls(store) == []


def test_waiting_10_seconds_for_a_late_process_takes_few_requests(job, tmp_path):
    def work(rank, folder):
        # In one pair the primary is late, and in the other it waits.
        time.sleep(10 if rank in (0, 3) else 0)
        with watching() as log:
            sk.save(folder / str(rank // 2), 1, processes=[rank & 2, rank | 1])
        return len(log)

    assert max(job.run(work, tmp_path)) <= 40


def test_an_idle_loop_sends_no_requests_and_a_resume_takes_three_rounds(job, path):
    def work(rank, path):
        with watching() as log, sk.Checkpointer(path, every=10**9) as ckpt:
            ckpt.save(1, {"w": spread(VALUE, ["x"])}).result()
            while "summons" not in str(log):
                time.sleep(0.01)
            log.clear()
            for step in range(2, 100):
                time.sleep(0.01)
                assert not ckpt.should_save(step)
            assert log == []
            got, _ = ckpt.restore_or({"w": spread(0 * VALUE)})
            assert_bits(got["w"], VALUE)
            return len({match[0] for _, key in log if (match := re.match(r".*/sent/\d+", key))})

    assert job.run(work, path) == [3] * 4


def test_a_vote_does_not_hold_the_loops_for_a_process_that_is_late(job, path):
    def work(rank, path):
        flag, step = path.parent / "went on", 0
        while rank == 3 and not flag.exists():
            time.sleep(0.01)
        with watching() as log, sk.Checkpointer(path, every_seconds=0.01, timeout=60) as ckpt:
            asked_during_vote = 0
            while not ckpt.maybe_save(step, {"step": step}):
                time.sleep(0.002)
                step += 1
                if any("/sent/" in key for _, key in log):
                    asked_during_vote += 1
                if (rank, asked_during_vote) == (0, 50):
                    flag.touch()
        return step

    (step,) = set(job.run(work, path))
    assert step > 50


@pytest.mark.parametrize("strays", [[0], [2], [0, 1, 3]])
def test_a_call_that_only_some_made_spoils_no_later_one(job, path, strays):
    def work(rank, path, strays):
        if rank in strays:
            with pytest.raises(sk.PeerError, match="`processes=`") as caught:
                sk.save(path, 1, timeout=1.5)
            assert caught.value.rank not in strays
        coordinator_keys()
        sk.save(path, {"w": spread(VALUE, ["x"])})
        assert coordinator_keys() == []

    job.run(work, path, strays)
    assert_bits(sk.load(path)["w"], VALUE)


def test_several_stray_calls_are_passed_over_and_a_late_call_is_not():
    store = MemoryClient()
    primary, other = (SimulatedProcess(store, rank, 2) for rank in range(2))

    def call(process, subject, timeout=60):
        with process.operation(subject, timeout=timeout) as operation:
            return operation.decide("join", subject.encode(), b"+".join)

    for subject in "abc":
        with pytest.raises(sk.PeerError, match="process 1 made no progress"):
            call(primary, subject, timeout=0.1)
    with pytest.raises(sk.PeerError, match="process 1 made no progress"):
        call(other, "c")
    assert in_threads(lambda process: call(process, "d"), [primary, other]) == [b"d+d"] * 2
    assert open_calls(store) == []


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("death", ["between calls", "before a call that fails", "within a call"])
def test_a_process_that_replaces_a_dead_one_takes_up_the_count(victim, death):
    store = MemoryClient()
    processes = [SimulatedProcess(store, rank, 3) for rank in range(3)]
    survivors = processes[:victim] + processes[victim + 1 :]

    def call(process, timeout=60):
        try:
            with process.operation("same", timeout=timeout) as operation:
                return operation.decide("join", b"%d" % operation.rank, b"".join)
        except sk.PeerError as error:
            return error.rank

    for _ in range(3):
        assert in_threads(call, processes) == [b"012"] * 3
    if death == "before a call that fails":
        assert in_threads(lambda process: call(process, 0.5), survivors) == [victim] * 2
    if death == "within a call":
        dying = processes[victim]
        heartbeat.Heartbeats(dying.next_call().join(), dying.group).beat("start", 0, 0, None)
    processes[victim] = SimulatedProcess(store, victim, 3)

    def go_on(process):
        if death == "within a call" and process in survivors:
            assert call(process) == victim
        return [call(process), call(process)]

    assert in_threads(go_on, processes) == [[b"012"] * 2] * 3
    assert open_calls(store) == []


@pytest.mark.parametrize("takes_effect", [False, True])
def test_every_request_survives_a_passing_error(job, path, takes_effect):
    def work(rank, path, takes_effect):
        seen = set()

        def fail_once(method, key, send):
            # The count of those that have left is never sent twice.
            if (method, key) in seen or key.endswith("/left"):
                return send()
            seen.add((method, key))
            if takes_effect:
                send()
            raise RuntimeError("UNAVAILABLE: the connection was reset")

        time.sleep(0.1 * rank)
        with watching(rule=fail_once):
            sk.save(path, {"w": spread(VALUE, ["x"])})
            assert multihost.all_gather(rank) == [0, 1, 2, 3]

    job.run(work, path, takes_effect)
    assert_bits(sk.load(path)["w"], VALUE)


def test_a_coordinator_that_stays_away_is_named(monkeypatch):
    def refuse(*_):
        raise RuntimeError("UNAVAILABLE: connection refused\nand more")

    monkeypatch.setattr(kv_store, "RETRY_SECONDS", 0.1)
    process = SimulatedProcess(Watched(MemoryClient(), refuse), 1, 2)
    message = "coordinator at loopback does not answer: UNAVAILABLE: connection refused$"
    with pytest.raises(sk.PeerError, match=message), process.operation() as operation:
        operation.barrier("first")


def test_a_failure_reaches_a_process_that_is_between_rounds():
    store = MemoryClient()
    primary, other = (SimulatedProcess(store, rank, 2).operation() for rank in range(2))
    in_threads(lambda operation: operation.barrier("first"), [primary, other])
    other.leave(OSError("the disk is full"))
    while primary.failure is None:
        time.sleep(0.01)
    primary.leave()
    assert "process 1 failed in this call. OSError: the disk is full" in str(primary.failure)
    assert open_calls(store) == []


def test_all_gather_fetches_all_values_with_one_request(job):
    def work(rank):
        with watching() as log:
            assert np.array_equal(multihost.all_gather(np.full(1000, rank))[3], np.full(1000, 3))
        return sum("get" in method and "/from/" in key for method, key in log)

    assert job.run(work) == [1, 0, 0, 0]
