"""A save in the background gives way to the program, until the program needs it."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time

import numpy as np
import pytest

import shardkeep as sk
from shardkeep import _threads
from shardkeep._save.driver import SaveJob
from shardkeep.serialization._writing import Commit
from tests.support.oracle import assert_bits, noise


@contextlib.contextmanager
def held_saves(monkeypatch):
    """Saves start their work only once they have no reason to yield, or the block has ended."""
    monitors = []
    ended = threading.Event()
    work = SaveJob.work

    def held(job):
        monitors.append(job.operation.monitor)
        job.fed.wait()
        noted.wait()
        while job.operation.monitor.should_yield() and not ended.is_set():
            time.sleep(0.001)
        return work(job)

    def yielding_save(start):
        future = start()
        while not monitors:
            time.sleep(0.001)
        assert monitors[0].should_yield()
        noted.set()
        return future

    noted = threading.Event()
    monkeypatch.setattr(SaveJob, "work", held)
    try:
        yield yielding_save
    finally:
        noted.set()
        ended.set()


@pytest.mark.parametrize(
    "wait",
    [lambda future: future.result(60), lambda future: concurrent.futures.wait([future], 60)],
    ids=["result", "concurrent.futures"],
)
def test_a_save_yields_until_the_program_waits_for_it(path, monkeypatch, wait):
    with held_saves(monkeypatch) as yielding_save:
        future = yielding_save(lambda: sk.save_async(path, {"w": np.arange(4)}))
        wait(future)
        assert future.done()


def test_only_the_programs_own_waits_end_the_yielding():
    monitor = sk._engine.Monitor()
    assert not monitor.should_yield()
    monitor.send_to_background()
    event = _threads.Event()
    ours = _threads.submit(event.wait, "waits")
    time.sleep(0.05)
    assert monitor.should_yield()
    event.set()
    ours.result()

    async def await_a_commit():
        commit = Commit()
        task = asyncio.ensure_future(commit)
        await asyncio.sleep(0)
        during = monitor.should_yield()
        commit.set_result(None)
        await task
        return during, monitor.should_yield()

    assert asyncio.run(await_a_commit()) == (False, True)


@pytest.mark.parametrize("threads", ["1", "200"])
def test_a_save_that_keeps_changing_its_priority_is_whole(path, monkeypatch, threads):
    monkeypatch.setenv("SHARDKEEP_THREADS", threads)
    tree = {"w": noise((4096, 2048))}
    future = sk.save_async(path, tree)
    while not future.wait(0.001):
        time.sleep(0.001)
    future.result()
    assert_bits(sk.load(path)["w"], tree["w"])
