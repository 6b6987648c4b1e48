"""A trainer and a sampler of several processes each, as groups of one job, and through a bucket."""

import contextlib
import shutil
import time
from unittest import mock

import numpy as np
import pytest

import shardkeep as sk
from shardkeep._live.follower import Follower
from shardkeep._load.matching import Matcher
from shardkeep._load.objects import Like
from tests.live.histories import History, assert_weights, eventually, kinds, parts, publish
from tests.support import proxy
from tests.support.jobs import spread
from tests.support.oracle import assert_bits

SHAPES = {"embed": (1024, 512), "whole": (512, 1024), "host": (96,)}
TRAINER, SAMPLER = [0, 1], [2, 3]


def spread_for(processes, tree, spec):
    return {
        "embed": spread(tree["embed"], spec, processes=processes),
        "whole": spread(tree["whole"], processes=processes),
        "host": tree["host"],
    }


@pytest.mark.posed
def test_all_of_a_samplers_processes_get_one_version(job, path):
    def play(rank, path):
        history = History(shapes=SHAPES)
        if rank in TRAINER:
            with sk.Publisher(path, full_every=4, processes=TRAINER) as out:
                for step in range(12):
                    out.publish(step, spread_for(TRAINER, history[step], ["x"]))
                    # The sweeps would spare the first full version while a sampler reads it.
                    eventually(path.with_name("has a version").exists)
                    time.sleep(0.03)
            return None
        attempt = Follower._attempt
        # One process lags, by more and less than a version.
        if rank == 3:
            Follower._attempt = lambda *a: time.sleep(np.random.uniform(0, 0.1)) or attempt(*a)
        like = spread_for(SAMPLER, history[0], [None, "x"])
        params, seen = None, [-1]
        with sk.Subscriber(path, like, processes=SAMPLER) as feed:
            while seen[-1] < 11:
                params, version = feed.update(params)
                path.with_name("has a version").touch()
                assert_weights(params, history[version])
                seen.append(version)
            with pytest.raises(TimeoutError):
                feed.update(params, at_least=12, timeout=0.1 * rank)
        Follower._attempt = attempt
        return seen

    *_, first, second = job.run(play, path)
    assert first == second == sorted(first)
    assert kinds(path)[11] == "patch" and len(list(path.glob("*.full"))) == 2
    for checkpoint in path.glob("*.full"):
        version = sk.describe(checkpoint).metadata["version"]
        assert_weights(sk.load(checkpoint), History(shapes=SHAPES)[version])


def test_a_process_fetches_only_the_parts_of_its_own_shards(job, path):
    def play(rank, path):
        history = History(shapes={"w": (1024, 512)})
        like = spread(history[0]["w"], ["x"])
        with sk.Publisher(path) as out, sk.Subscriber(path, like) as feed:
            fetched = []
            for step in range(2):
                out.publish(step, spread(history[step]["w"], ["x"]))
                assert_bits(feed.update(at_least=step)[0], history[step]["w"])
                fetched.append(feed._follower.subscription.fetched_bytes())
        return fetched

    for rank, (first, both) in enumerate(job.run(play, path)):
        own = [file for file in parts(path, 1) if f"-p{rank}-" in file.name]
        assert first == 1024 * 512 * 2 // 4
        assert both - first == sum(file.stat().st_size for file in own)


def test_processes_agree_again_after_an_update_that_failed_in_only_one(job, path):
    def play(rank, path):
        history = History(shapes={"w": (64, 64)})
        with sk.Publisher(path) as out, sk.Subscriber(path, history[0]) as feed:
            out.publish(0, history[0])
            params, _ = feed.update()
            out.publish(1, history[1])
            if rank == 1:
                # This comes after the last exchange of the update.
                failing = mock.patch.object(Like, "rebuild", side_effect=KeyboardInterrupt)
                with failing, pytest.raises(KeyboardInterrupt):
                    feed.update(params, at_least=1)
            else:
                with contextlib.suppress(sk.PeerError):
                    params, _ = feed.update(params, at_least=1)
            params, version = feed.update(params)
            assert_weights(params, history[1])
        return version

    assert job.run(play, path) == [1] * 4


def test_every_process_hears_of_its_donation_when_another_fails(job, path):
    def play(rank, path):
        history = History(shapes={"w": (64, 64)})
        params = spread(history[5]["w"], ["x"])
        deleted = path.with_name("deleted")
        deleted.mkdir(exist_ok=True)

        def fail_in_one(_):
            (deleted / str(rank)).touch()
            if rank == 1:
                eventually(lambda: len(list(deleted.iterdir())) == 4)
                raise MemoryError

        with sk.Publisher(path) as out, sk.Subscriber(path, params) as feed:
            out.publish(0, history[0]["w"])
            with (
                mock.patch.object(Matcher, "check_copies", fail_in_one),
                pytest.raises(MemoryError if rank == 1 else sk.PeerError) as raised,
            ):
                feed.update(params)
            assert_bits(feed.update(params)[0], history[0]["w"])
        assert params.is_deleted()
        return getattr(raised.value, "__notes__", [])

    assert all("has been donated" in "".join(notes) for notes in job.run(play, path))


def test_processes_that_disagree_publish_nothing_and_can_go_on(job, path):
    def play(rank, path):
        tree = {"w": np.zeros(1000), "x": np.zeros(4)}
        with sk.Publisher(path) as out:
            out.publish(0, tree).result()
            with pytest.raises(sk.MismatchError, match="x: process 1 has other values"):
                out.publish(1, tree | {"x": np.full(4, rank, float)}).result()
            with pytest.raises(sk.MismatchError, match="version 5"):
                out.publish(5 + rank, tree).result()
            for step in (10, 11):
                out.publish(step, tree | {"x": np.full(4, step, float)})

    job.run(play, path)
    assert kinds(path) == {0: "full", 10: "full", 11: "patch"}
    with sk.Subscriber(path) as feed:
        assert_bits(feed.update()[0]["x"], np.full(4, 11.0))


def test_every_process_hears_that_another_publisher_has_taken_an_emptied_folder(job, path):
    def play(rank, path):
        tree = {"w": np.zeros(1000)}
        with sk.Publisher(path) as out:
            for step in range(4):
                out.publish(step, tree).result()
            if rank == 0:
                shutil.rmtree(path)
                with sk.Publisher(path, processes=[0]) as rival:
                    rival.publish(0, tree)
            with pytest.raises(sk.AlreadyExistsError, match="another publisher has taken over"):
                out.publish(4, tree).result()

    job.run(play, path)
    assert kinds(path) == {0: "full"}


@pytest.mark.engine
def test_through_a_bucket_a_patch_takes_one_request_for_each_part_and_its_record(s3):
    history = History()
    with proxy.Proxy(s3.endpoint) as writes, proxy.Proxy(s3.endpoint) as reads:
        url, options = s3 / "policy", s3.behind(writes).options
        with (
            sk.Publisher(url, full_every=2, storage_options=options) as out,
            sk.Subscriber(url, storage_options=s3.behind(reads).options) as feed,
        ):
            publish(out, history, [0])
            params, _ = feed.update()
            writes.log.clear()
            reads.log.clear()
            [report] = publish(out, history, [1])
            params, _ = feed.update(params, at_least=1)
            assert_weights(params, history[1])
            puts = [request for request in writes.log if request.method == "PUT"]
            assert sum(request.body for request in puts) == report.written_bytes
            assert puts[-1].path.endswith(".record")
            gets = [request.path for request in reads.log if request.path.endswith(".patch")]
            assert sorted(gets) == sorted(request.path for request in puts[:-1])

            # The commit takes effect, and its reply is lost.
            writes.rule = proxy.when(lambda r: r.path.endswith(".record"), proxy.lose_reply, 1)
            for step in range(2, 8):
                publish(out, history, [step])
                assert out._outlet.background.outcome() is None
            assert_weights(feed.update(params, at_least=7)[0], history[7])
    assert len([name for name in s3.names("policy") if name.endswith("root.shardkeep")]) == 2
