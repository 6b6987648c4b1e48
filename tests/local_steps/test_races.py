"""Retention, another job or another thread acts at the worst moment. Each test forces the order."""

import queue
import threading
from unittest import mock

import pytest

import shardkeep as sk
from shardkeep import _threads
from shardkeep._training.steps import run_file
from shardkeep._training.steps.folder import FolderPlace
from tests.support import internals


@pytest.mark.parametrize(
    "read",
    [lambda ckpt: ckpt.load(10), lambda ckpt: ckpt.metrics(10)],
    ids=["load", "metrics"],
)
def test_the_hosts_stand_in_for_a_step_that_leaves_the_directory_as_it_is_read(run, read):
    reading = FolderPlace.reading

    def delete_and_read(place, copy):
        run.take_from_directory(10)
        return reading(place, copy)

    with run.using(replicas=0).open() as ckpt:
        ckpt.maybe_save(10, {"step": 10}, {"step": 10})
        ckpt.wait()
        with mock.patch.object(FolderPlace, "reading", delete_and_read):
            assert read(ckpt) == {"step": 10}
    assert (run.top / "taken").exists()


def test_the_hosts_do_not_stand_in_for_a_step_that_a_user_deletes_as_it_is_loaded(run):
    def delete_once():
        if (run.directory / "10").exists():
            sk.Checkpointer(run.directory).delete(10)

    with run.using(replicas=0).open() as ckpt:
        ckpt.maybe_save(10, {"step": 10})
        ckpt.wait()
        with internals.OPEN.before(delete_once), pytest.raises(sk.NotFoundError):
            ckpt.load(10)
    assert run.held(0) == [10]


def test_a_commit_is_noted_though_the_last_update_of_the_run_file_is_only_just_ending(run):
    submit = _threads.submit
    updates = queue.SimpleQueue()
    may_end = threading.Event()

    def submit_and_linger(work, name, **options):
        def linger():
            work()
            updates.put(run_file.read(internals.hosts_of(ckpt).directory).newest_local_step)
            may_end.wait()

        return submit(linger if name == "shardkeep-run-file" else work, name, **options)

    with (
        internals.SECONDS_BETWEEN_NOTES.set(0),
        mock.patch.object(_threads, "submit", submit_and_linger),
        run.using(replicas=0).open() as ckpt,
    ):
        try:
            for step in (2, 4):
                ckpt.maybe_save(step, step)
                ckpt.wait()
                assert updates.get(timeout=30) == step
        finally:
            may_end.set()
