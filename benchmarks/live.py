"""The benchmarks of `live.yaml`. The trainer and the sampler share a process and its cores."""

import dataclasses
import statistics
import tempfile
import time

import jax
import numpy as np

import shardkeep as sk
from shardkeep import bench
from shardkeep.bench import _contenders
from shardkeep.bench._check import Expected
from tests.support import accelerators


@dataclasses.dataclass(frozen=True)
class Options(bench.Options):
    changed: float = 0.01
    # Each time is the median over so many versions, or saves.
    rounds: int = 5


def nudged(tree, share, seed):
    """The tree once a random `share` of its values have moved by one step, and their number."""
    rng = np.random.default_rng(seed)
    counts = []

    def nudge(array):
        values = np.array(array)
        words = values.reshape(-1).view(np.int16)
        chosen = rng.choice(words.size, round(share * words.size), replace=False, shuffle=False)
        words[chosen] += rng.choice(np.int16([-1, 1]), chosen.size)
        counts.append(chosen.size)
        return jax.device_put(values, array.sharding)

    return jax.block_until_ready(jax.tree.map(nudge, tree)), sum(counts)


def abstract(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


def timed(call, *arguments, **options):
    began = time.perf_counter()
    result = jax.block_until_ready(call(*arguments, **options))
    return time.perf_counter() - began, result


def wait_for_arrival(feed, version):
    """As `update(at_least=version)` waits, but it loads nothing."""
    while (arrived := feed._follower.arrived) is None or arrived.number < version:
        assert feed._follower.failure is None, feed._follower.failure
        time.sleep(0.005)


def save_and_restore(name, folder, tree, rounds):
    contender = _contenders.get(name)
    like = abstract(tree)

    def once(path):
        contender.start_save(path, tree)()
        return contender.load(path, like)

    return statistics.median(timed(once, folder / f"{name}{n}")[0] for n in range(rounds))


def warm_load(tree, rounds):
    like = abstract(tree)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        sk.save(f"{folder}/tree", tree)
        return statistics.median(timed(sk.load, f"{folder}/tree", like)[0] for _ in range(rounds))


@bench.benchmark(Options)
def handover(context, metrics):
    """Odd versions are timed from `publish` to the devices, and even ones for their pause."""
    options = context.options
    state = context.pytree
    like = abstract(state)
    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    folder = context.path / "policy"
    latencies = []
    pauses = []
    changed = written = 0
    with sk.Publisher(folder) as out, sk.Subscriber(folder, like) as feed:
        out.publish(0, state)
        params, _ = feed.update()
        at_start = feed._follower.subscription.fetched_bytes()
        for version in range(1, 2 * options.rounds + 1):
            state, count = nudged(state, options.changed, version)
            began = time.perf_counter()
            publishing = out.publish(version, state)
            if version % 2:
                params, _ = jax.block_until_ready(feed.update(params, at_least=version))
                latencies.append(time.perf_counter() - began)
            else:
                publishing.result()
                wait_for_arrival(feed, version)
                pause, (params, got) = timed(feed.update, params)
                assert got == version
                pauses.append(pause)
            changed += count
            written += publishing.result().written_bytes
        read = feed._follower.subscription.fetched_bytes() - at_start
    Expected(state).check(params, like)
    del params

    metrics.record("written for each changed value", written / changed)
    metrics.record("parts read for each changed value", read / changed)
    metrics.record("weights over written", nbytes * 2 * options.rounds / written)
    # Orbax cannot be pointed at the bucket on loopback.
    peer = "shardkeep" if "://" in context.path else "orbax"
    latency = statistics.median(latencies)
    checkpoint = save_and_restore(peer, context.path, state, min(options.rounds, 3))
    metrics.record("publish to sampler", latency, "s")
    metrics.record(f"save and restore by {peer}", checkpoint, "s")
    metrics.record("publish over save and restore", latency / checkpoint)
    pause = statistics.median(pauses)
    load = warm_load(state, options.rounds)
    metrics.record("pause", pause, "s")
    metrics.record("warm load", load, "s")
    metrics.record("pause over warm load", pause / load)


@bench.benchmark(Options)
def device_memory(context, metrics):
    """The most that one simulated GPU holds during an update, apart from the trainer's arrays."""
    if "://" in context.path:
        raise bench.Skip("the storage makes no difference")
    like = abstract(context.pytree)
    sizes = [leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(context.pytree)]
    states = [context.pytree, nudged(context.pytree, context.options.changed, 0)[0]]
    folder = context.path / "policy"
    expected = Expected(states[1])
    on_host = [jax.tree.map(np.array, state) for state in states]
    params = None
    with (
        accelerators.simulated("gpu") as link,
        sk.Publisher(folder) as out,
        sk.Subscriber(folder, like) as feed,
    ):
        for version, state in enumerate(on_host):
            out.publish(version, state).result()
            params, _ = feed.update(params, at_least=version)
        peak = max(link.peak.values())
    expected.check(params, like)
    metrics.record("weights", sum(sizes), "bytes")
    metrics.record("largest leaf", max(sizes), "bytes")
    metrics.record("peak", peak, "bytes")
    metrics.record("peak less the leaf, over weights", (peak - max(sizes)) / sum(sizes))
