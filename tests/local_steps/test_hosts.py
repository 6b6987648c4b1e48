"""Four real processes, each with a local folder of its own."""

import contextlib
import dataclasses
import json
import os
import resource
import shutil
import signal
import threading
import time
import warnings
from unittest import mock

import numpy as np
import pytest

import shardkeep as sk
from shardkeep._distributed.operation import Operation
from shardkeep._training.local import network, roster
from shardkeep._training.open_run import OpenRun
from tests.local_steps.runs import assert_state, expected, state_at, train, trained
from tests.support import internals
from tests.support.jobs import coordinator_keys, spread
from tests.support.oracle import assert_bits, flip, noise


def test_each_host_keeps_the_newest_step_with_its_own_share_and_one_other(job, run):
    assert trained(job, run, 15) == (None, [10, 14], [])
    assert sorted(os.listdir(run.directory)) == ["10", "run.shardkeep"]
    assert [os.listdir(run.folder(host)) for host in range(4)] == [[run.step_folder(0).name]] * 4
    assert [run.shares(host) for host in range(4)] == [[0, 3], [0, 1], [1, 2], [2, 3]]
    for share in range(4):
        original, copy = run.packs(share).values()
        assert original.read_bytes() == copy.read_bytes()
    # Together the hosts' files are an ordinary checkpoint.
    for host in range(4):
        shutil.copytree(run.step_folder(host), run.top / "merged", dirs_exist_ok=True)
    assert_bits(sk.load(run.top / "merged")["w"], expected(14))
    assert job.run(lambda _: coordinator_keys()) == [[]] * 4


def test_every_host_can_be_replaced_in_turn_with_other_ranks_and_another_mesh(job, run):
    trained(job, run, 14)
    shutil.rmtree(run.directory / "10")
    for lost, order in enumerate([(3, 2, 1, 0), (1, 3, 0, 2), (0, 1, 2, 3), (2, 0, 3, 1)]):
        run.wipe(lost)
        assert trained(job, run.on(*order), 0, ("y", "x"), (2, 4)) == (14, [14], [])
        assert [len(run.packs(share)) for share in range(4)] == [2] * 4
    assert trained(job, run, 21) == (14, [20], [])


def test_a_job_with_fewer_processes_resumes(job, run):
    def save(rank, run):
        with run.open(rank) as ckpt:
            ckpt.maybe_save(2, spread(expected(2), ["x"]))

    def resume(rank, run):
        if rank < 3:
            with run.using(processes=[0, 1, 2]).open(rank) as ckpt:
                like = spread(expected(0), processes=[0, 1, 2])
                weights, last = ckpt.restore_or(like)
            assert last == 2
            assert_bits(weights, expected(2))

    job.run(save, run)
    job.run(resume, run.on(3, 0, 1))


@pytest.mark.parametrize("pattern", ["*-p1-0.pack", "*-p1.index", "root.shardkeep"])
def test_a_flipped_bit_is_read_from_the_other_copy_and_mended(job, run, pattern):
    trained(job, run, 4)
    (file,) = run.step_folder(1).glob(pattern)
    intact = file.read_bytes()
    flip(file, 30)
    assert trained(job, run) == (4, [4], [])
    assert file.read_bytes() == intact


def test_only_what_no_host_has_intact_is_read_from_the_directory(job, run):
    trained(job, run, 10)
    for pack in run.packs(2).values():
        flip(pack, 30)
    for share in (0, 1, 3):
        for pack in (run.directory / "10").glob(f"*-p{share}-*.pack"):
            pack.write_bytes(bytes(pack.stat().st_size))
    resumed_from, _, (warning,) = trained(job, run)
    assert resumed_from == 10
    assert "repair of local step 10 failed" in warning

    run.wipe(2)
    next(run.step_folder(3).glob("*-p2.index")).unlink()
    resumed_from, _, (warning,) = trained(job, run)
    assert resumed_from == 10
    assert "Local step 10 has lost more copies" in warning


def test_a_step_that_is_damaged_on_all_its_hosts_gives_way_to_the_directory(job, run):
    trained(job, run, 14)
    for pack in run.packs(2).values():
        flip(pack, 30)
    resumed_from, steps, (damage, outcome) = trained(job, run)
    assert (resumed_from, steps) == (10, [10])
    assert "Local step 14 is damaged" in damage
    assert "fails its checksum" in damage
    assert "training resumes from step 10" in outcome


def test_losing_too_many_hosts_warns_and_they_cannot_bring_the_step_back_later(job, run):
    trained(job, run, 18)
    for host in range(4):
        shutil.copytree(run.folder(host), run.folder(10 + host))
    run.wipe(1, 2)
    resumed_from, steps, (warning,) = trained(job, run)
    assert (resumed_from, steps) == (10, [10])
    assert "Local step 18 has lost more copies than `replicas` allows" in warning
    # A job that saved nothing has changed nothing.
    assert trained(job, run.on(0, 11, 2, 3)) == (18, [10, 18], [])

    run.wipe(1, 2)
    assert trained(job, run, 12)[:2] == (10, [10, 12])
    resumed_from, _, (warning,) = trained(job, run.on(10, 11, 12, 13))
    assert resumed_from == 10
    assert "No host has local step 12" in warning


@pytest.mark.parametrize("lost", [(0, 1), (0, 1, 2, 3)])
def test_it_never_starts_from_scratch(job, run, lost):
    trained(job, run, 4)
    run.wipe(*lost)
    for error in job.attempt(train, run, 2, ("x",), (-1,), None):
        assert isinstance(error, sk.MismatchError)
        assert "ocal step 4" in str(error)


def test_a_step_on_hosts_that_do_not_answer_is_not_taken_for_damaged(job, run):
    def resume(rank, run):
        join = roster.join

        def join_and_hang_up(*arguments):
            return dataclasses.replace(join(*arguments), server=None)

        with mock.patch.object(roster, "join", join_and_hang_up), run.open(rank) as ckpt:
            ckpt.restore_or(state_at(0, rank))

    trained(job, run, 14)
    for error in job.attempt(resume, run):
        assert "the host does not answer" in str(error)
    assert trained(job, run) == (14, [10, 14], [])


def test_a_folder_that_is_wiped_during_a_save_fails_only_that_save(job, run):
    def save(rank, run):
        def wipe_and_fetch(fetch, job, *arguments):
            if rank == 0:
                run.wipe(0)
            job.operation.barrier("wiped")
            fetch(job, *arguments)

        with run.open(rank) as ckpt, pytest.warns(RuntimeWarning, match="local step 2 .* failed"):
            with internals.LOCAL_FETCH.wrap(wipe_and_fetch):
                ckpt.maybe_save(2, state_at(2, rank))
                ckpt.wait()
            ckpt.maybe_save(4, state_at(4, rank))

    job.run(save, run)
    assert trained(job, run) == (4, [4], [])


def test_a_share_that_a_failed_process_has_removed_is_not_taken_for_damage(job, run):
    def save(rank, run):
        def fail_or_fetch_late(fetch, *arguments):
            if rank == 1:
                raise sk.StorageError("stopped")
            if rank == 2:
                deadline = time.monotonic() + 100
                while run.held(1):
                    assert time.monotonic() < deadline
                    time.sleep(0.01)
            fetch(*arguments)

        def keep_draft(abort, destination):
            if rank != 0:
                abort(destination)

        with (
            # No process hears of the failure until it asks, or begins the next round.
            internals.SECONDS_TO_LINGER.set(100),
            internals.LOCAL_FETCH.wrap(fail_or_fetch_late),
            internals.LOCAL_DISCARD.wrap(keep_draft),
            warnings.catch_warnings(action="ignore"),
            run.open(rank) as ckpt,
        ):
            ckpt.maybe_save(2, state_at(2, rank))
            ckpt.wait()
            # Process 1 goes on serving its empty folder.
            sk.multihost.sync_global_processes("failed")

    errors = job.attempt(save, run)
    assert isinstance(errors[2], sk.PeerError), errors[2]
    assert all("stopped" in str(error) for error in errors)


def test_two_replicas_survive_two_lost_hosts(job, run):
    run = run.using(replicas=2)
    trained(job, run, 4)
    run.wipe(1, 2)
    assert trained(job, run) == (4, [4], [])
    assert [len(run.packs(share)) for share in range(4)] == [3] * 4


def test_halves_of_two_saves_of_one_step_are_never_joined(job, run):
    def save(rank, run):
        with run.open(rank) as ckpt:
            ckpt.maybe_save(14, state_at(99, rank))

    trained(job, run, 14)
    job.run(save, run.on(4, 5, 6, 7))
    resumed_from, _, (warning,) = trained(job, run.on(0, 1, 6, 7))
    assert resumed_from == 10
    assert "Local step 14 has lost" in warning


def test_processes_that_share_a_folder_count_as_one_host(job, run):
    run = run.on(0, 1, 0, 1)
    trained(job, run, 4)
    assert [run.shares(0), run.shares(1)] == [[0, 1, 2, 3]] * 2
    run.wipe(0)
    assert trained(job, run.on(1, 1, 0, 0), 6) == (4, [6], [])


def test_copies_go_to_another_slice(job, run):
    def save(rank, run):
        with mock.patch.object(roster, "_own_slice", lambda: rank // 2), run.open(rank) as ckpt:
            ckpt.maybe_save(2, state_at(2, rank))

    job.run(save, run)
    run.wipe(0, 1)
    assert trained(job, run) == (2, [2], [])


def test_containers_with_folders_of_their_own_survive_the_loss_of_their_machine(job, run):
    def save(rank, run):
        with (
            mock.patch.object(roster, "host_id", lambda: str(rank // 2)),
            # Real machines could not meet on loopback.
            mock.patch.object(network, "check_reachable"),
            run.open(rank) as ckpt,
        ):
            ckpt.maybe_save(2, state_at(2, rank))

    job.run(save, run)
    run.wipe(0, 1)
    assert trained(job, run) == (2, [2], [])


def test_a_rollback_covers_hosts_that_are_away(job, run):
    def roll_back(rank, run):
        with run.open(rank) as ckpt:
            ckpt.rollback(10)
            return ckpt.steps()

    trained(job, run, 24)
    for host in range(4):
        shutil.copytree(run.folder(host), run.folder(10 + host))
    assert job.run(roll_back, run) == [[10]] * 4
    assert [run.held(host) for host in range(4)] == [[]] * 4
    assert trained(job, run.on(10, 11, 12, 13)) == (10, [10], [])
    assert trained(job, run, 14) == (10, [10, 14], [])
    assert trained(job, run.on(0, 1, 2, 13)) == (14, [10, 14], [])


def test_a_deletion_that_sees_only_one_host_leaves_its_copies_of_other_steps(job, run):
    trained(job, run, 14)
    with run.open() as ckpt:
        ckpt.delete(10)
    assert run.held(0) == [14]
    run.wipe(1)
    assert trained(job, run) == (14, [14], [])


def test_a_local_step_loads_in_all_processes_or_in_one(job, run):
    def load(rank, run):
        with run.open(rank) as ckpt:
            assert ckpt.latest_step() == 14
            with pytest.raises(sk.NotFoundError, match="step 14 is only on the hosts"):
                ckpt.load(at="step")
            assert ckpt.load(10, at="step") == 10
            assert_state(ckpt.load(like=state_at(0, rank)), 14, rank)
            if rank == 2:
                assert_bits(ckpt.load(14, at="w"), expected(14))
            assert_state(ckpt.load(10, like=state_at(0, rank)), 10, rank)
            sk.multihost.sync_global_processes("loaded")
        assert_state(ckpt.load(14, like=state_at(0, rank)), 14, rank)
        with pytest.raises(sk.NotFoundError, match="step 14 is only on the hosts"):
            ckpt.load(at="step")

    trained(job, run, 14)
    job.run(load, run)


def test_all_processes_turn_to_the_hosts_if_one_finds_the_step_deleted(job, run):
    def load(rank, run):
        def delete():
            if rank == 1:
                run.take_from_directory(10)

        with run.open(rank) as ckpt, internals.OPEN.before(delete):
            assert_state(ckpt.load(10, like=state_at(0, rank)), 10, rank)

    trained(job, run, 10)
    job.run(load, run)
    assert (run.top / "taken").exists()


def test_processes_load_one_copy_though_their_listings_would_differ(job, run):
    def load(rank, run):
        with (
            mock.patch.object(OpenRun, "numbers", return_value=[10] if rank % 2 else []),
            run.using(timeout=30).open(rank) as ckpt,
        ):
            for step in (None, 10):
                assert_state(ckpt.load(step, like=state_at(0, rank)), 10, rank)

    trained(job, run, 10)
    job.run(load, run)


def test_a_process_that_finds_damage_raises_that_though_the_others_fail_first(job, run):
    def load(rank, run):
        with (
            run.open(rank) as ckpt,
            internals.failing_in_turn(is_last=rank == 2),
            pytest.raises(sk.CorruptError if rank == 2 else sk.PeerError),
        ):
            ckpt.load(like={"own": state_at(0, rank)["own"]}, extra="ignore")

    def save(rank, run):
        with run.open(rank) as ckpt:
            ckpt.maybe_save(2, {"own": state_at(2, rank)["own"]})

    job.run(save, run)
    for pack in run.packs(2).values():
        flip(pack, 0)
    job.run(load, run)


def test_a_job_removes_its_own_probes_and_old_ones_but_not_those_of_a_job_that_is_starting(
    job, run
):
    run.folder(0).mkdir()
    prefix = f".{roster.directory_hash(str(run.directory)):016x}-probe-"
    live = run.folder(0) / f"{prefix}{'1' * 16}"
    old = run.folder(0) / f"{prefix}{'2' * 16}"
    live.touch()
    old.touch()
    os.utime(old, (0, 0))
    trained(job, run.on(0, 0, 1, 1))
    assert list(run.top.glob("host*/*")) == [live]


def test_a_step_that_is_due_for_both_has_one_snapshot_and_waits_for_no_directory(job, run):
    def train(rank, run):
        may_go_on = threading.Event()
        feed = mock.Mock()
        with (
            internals.WRITE.before(may_go_on.wait),
            internals.FEED.before(feed),
            run.open(rank) as ckpt,
        ):
            try:
                durable = ckpt.save(10, state_at(10, rank))
                for step in (12, 14):
                    assert ckpt.should_save(step)
                    assert ckpt.save(step, state_at(step, rank)).result().is_local
                assert (feed.call_count, durable.done()) == (3, False)
            finally:
                may_go_on.set()
            assert not durable.result().is_local

    job.run(train, run)
    assert trained(job, run) == (14, [10, 14], [])
    assert_bits(sk.load(run.directory / "10")["w"], expected(10))


def test_a_full_folder_fails_only_local_saves_and_with_a_warning(job, run):
    def train(rank, run):
        """Process 1 has room for its own share, which is small, and not for process 0's."""
        handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)

        def state(step):
            return {"step": step, "own": sk.PerProcess(noise((1 if rank else 1 << 20,)))}

        with warnings.catch_warnings(record=True) as caught, run.open(rank) as ckpt:
            warnings.simplefilter("always")
            ckpt.maybe_save(8, state(8))
            ckpt.wait()
            try:
                if rank == 1:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limit[1]))
                for step in range(9, 13):
                    ckpt.maybe_save(step, state(step))
                assert ckpt.steps() == [8, 10]
                assert run.held(rank) == [8]
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limit)
                signal.signal(signal.SIGXFSZ, handler)
            ckpt.maybe_save(14, state(14))
            assert ckpt.steps() == [10, 14]
        return [str(warning.message) for warning in caught]

    for first, second in job.run(train, run):
        assert "The save of local step 10 " in first
        assert "File too large" in second
    assert sk.load(run.directory / "10")["step"] == 10


def test_trees_that_differ_are_an_error_and_no_mere_warning(job, run):
    def train(rank, run):
        with run.open(rank) as ckpt:
            ckpt.maybe_save(2, np.zeros(1 + rank // 3))

    for error in job.attempt(train, run):
        assert isinstance(error, sk.MismatchError)
        assert "different trees" in str(error)


def test_an_error_that_one_process_raises_and_survives_keeps_local_saves_in_step(job, run):
    def train(rank, run):
        def on_save(step, report):
            if (rank, step) == (1, 1):
                raise ZeroDivisionError

        raised_at = []
        with run.using(local_every=1, on_save=on_save, timeout=20).open(rank) as ckpt:
            ckpt.maybe_save(1, {"step": 1})
            deadline = time.monotonic() + 100
            # Until the vote has picked the step at which to raise the error.
            while not internals.has_voted(ckpt):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            for step in (2, 3):
                try:
                    ckpt.maybe_save(step, {"step": step})
                except ZeroDivisionError:
                    raised_at.append(step)
        return raised_at, run.held(rank)

    assert job.run(train, run) == [([], [3]), ([2], [3]), ([], [3]), ([], [3])]


def save_until_stopped(rank, run, step, victim, rounds, cleans_up):
    """One process fails just before it would take part in a round."""
    decide = Operation.decide

    def failing(operation, *arguments):
        if (operation.kind, rank, operation.round) == ("local save", victim, rounds):
            raise sk.StorageError("stopped")
        return decide(operation, *arguments)

    with (
        mock.patch.object(Operation, "decide", failing),
        contextlib.nullcontext() if cleans_up else internals.leave_local_files(),
        warnings.catch_warnings(action="ignore"),
        # `close` raises the failure too.
        contextlib.suppress(sk.StorageError, sk.PeerError),
        run.open(rank) as ckpt,
    ):
        ckpt.restore_or(state_at(0, rank))
        assert ckpt.should_save(step)
        is_saved = ckpt.save(step, state_at(step, rank)).exception() is None
    return is_saved


def test_a_save_that_stops_at_any_round_leaves_a_step_that_survives_a_lost_host(job, run):
    run, last = run.using(every=None), 2
    trained(job, run, last)
    for rounds in range(6):
        for victim, cleans_up in [(rounds % 2 * 2, False), (1, True)]:
            step = last + 2
            (is_saved,) = set(job.run(save_until_stopped, run, step, victim, rounds, cleans_up))
            assert is_saved == (rounds == 5)
            run.wipe((rounds + victim) % 4)
            resumed_from, _, warned = trained(job, run)
            assert warned == []
            assert resumed_from in ([step] if is_saved else [last, step])
            last = resumed_from


def test_preemption_saves_to_the_hosts_first_and_then_to_the_directory(job, run):
    def train(rank, run):
        def wait_for_local_commit():
            deadline = time.monotonic() + 100
            while not list(run.folder(rank).glob("*/root.shardkeep")):
                assert time.monotonic() < deadline
                time.sleep(0.01)

        options = {"local": run.folder(rank), "local_every": 10**9, "handle_sigterm": False}
        with (
            internals.WRITE.before(wait_for_local_commit),
            sk.Checkpointer(run.directory, **options) as ckpt,
        ):
            for step in range(1, 10**5):
                time.sleep(0.005)
                if (rank, step) == (1, 3):
                    internals.pretend_sigterm(ckpt)
                ckpt.maybe_save(step, {"step": step})
                if ckpt.preempted:
                    return step, run.held(rank)

    (step, held), *others = job.run(train, run)
    assert others == [(step, [step])] * 3
    assert held == [step]
    assert sk.load(run.directory / str(step)) == {"step": step}


def test_a_process_listens_on_the_coordinators_route_and_only_until_it_closes(job, run):
    def addresses(rank, run):
        with run.open(rank) as ckpt:
            ckpt.restore_or(0)
            joined = internals.hosts_of(ckpt).roster
            found = json.dumps(joined.hosts), joined.token
            del joined
        assert not internals.hosts_of(ckpt).is_serving
        return found

    ((hosts, token),), ((_, next_token),) = (set(job.run(addresses, run)) for _ in range(2))
    assert [address.split(":")[0] for _, (address,), _ in json.loads(hosts)] == ["127.0.0.1"] * 4
    assert len(token) == 64
    assert token != next_token
