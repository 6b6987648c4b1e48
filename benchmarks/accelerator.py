"""Checks Shardkeep on this host's accelerators, and times it beside what the hardware allows.

It needs only the wheel and JAX. Orbax and safetensors join in where they are installed. With
`SHARDKEEP_POSE_AS=gpu` it runs on CPU devices, which shows that it works and measures no GPU.
On several hosts, run it on each with `--distributed` and a `--dir` that they share.
"""

import argparse
import concurrent.futures
import contextlib
import mmap
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import shardkeep as sk
from shardkeep import _jax_private, _threads, multihost
from shardkeep._save import pending
from shardkeep.bench import _contenders
from shardkeep.bench._definition import Skip

MIB = 1 << 20
LAYERS = 8
BLOCK = 8 * MIB
POOL_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
# How long a save that is held back may block its caller, before it is let go.
LONGEST_HOLD = 120


def sharding(*spec, memory_kind=None):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    return jax.NamedSharding(mesh, jax.P(*spec), memory_kind=memory_kind)


def make_state(mib, place):
    """Weights in bfloat16 with two float32 moments."""
    side = 8 * jax.device_count()
    side *= max(1, round((mib * MIB / LAYERS / 10) ** 0.5 / side))
    base = np.random.default_rng(0).standard_normal((side, side), np.float32)
    state = {}
    for layer in range(LAYERS):
        noise = np.roll(base, layer + 1)
        state[f"w{layer}"] = (noise * 0.02).astype(jnp.bfloat16)
        state[f"mu{layer}"] = noise * 1e-3
        state[f"nu{layer}"] = noise * noise * 1e-6
    placed = {
        name: jax.make_array_from_callback(value.shape, place, value.__getitem__)
        for name, value in state.items()
    }
    return state, copied(placed)


def copied(tree):
    """New buffers, for which JAX has no cached host value."""
    places = jax.tree.map(lambda array: array.sharding, tree)
    return jax.block_until_ready(jax.device_put(tree, places, may_alias=False))


def abstract(tree, place):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), tree)


def require_bits(what, got, want):
    for name, value in want.items():
        for shard in got[name].addressable_shards:
            if np.asarray(shard.data).tobytes() != value[shard.index].tobytes():
                sys.exit(f"FAILED: {what}: {name} has other bits on {shard.device}")


def donating_step(state, place):
    """A compiled step that overwrites every buffer of a state in the memory of `place`."""

    def negate(array):
        return jax.device_put(-jax.device_put(array, place.with_memory_kind("device")), place)

    step = jax.jit(lambda state: jax.tree.map(negate, state), donate_argnums=0, out_shardings=place)
    return step.lower(state).compile()


@contextlib.contextmanager
def held_back(path):
    """A save to `path` writes nothing until the block ends, as if an earlier one were running."""
    earlier = _threads.Future()
    has_ended = threading.Event()
    fed = _threads.Event()
    fed.set()
    pending.register(str(path), earlier, fed)

    def hold():
        has_ended.wait(LONGEST_HOLD)
        earlier.set_result(None)

    threading.Thread(target=hold).start()
    try:
        yield
        if earlier.done():
            sys.exit(f"FAILED: {path.name}: the save or the step blocked for {LONGEST_HOLD} s")
    finally:
        has_ended.set()


def remove(path):
    multihost.sync_global_processes(f"remove {path.name}")
    if jax.process_index() == 0:
        shutil.rmtree(path)


def check_donation(path, mib, place, *, memory_limit=None, snapshot="host", meanwhile=None):
    """Saves, donates the state, and compares the checkpoint with the state as it was."""
    what = path.name
    values, state = make_state(mib, place)
    step = donating_step(state, place)
    # Under a small limit the call has to write most of the state before it returns.
    is_held = memory_limit is None
    with held_back(path) if is_held else contextlib.nullcontext():
        saving = sk.save_async(path, state, memory_limit=memory_limit, snapshot=snapshot)
        jax.block_until_ready(step(state))
        if meanwhile is not None:
            meanwhile()
        if is_held and saving.done():
            sys.exit(f"FAILED: {what}: the save ended before the step")
    if not all(array.is_deleted() for array in state.values()):
        sys.exit(f"FAILED: {what}: the step did not donate the state")
    saving.result()
    like = abstract(values, place)
    require_bits(what, sk.load(path, like, memory_limit=memory_limit), values)
    remove(path)
    when = "before the save wrote any of it" if is_held else "once the call had returned"
    print(f"ok: {what}, donated {when}", flush=True)


def check_small_pool(folder, mib):
    """With pools of 1 GiB, a larger state must leave room for a step that offloads half of that."""
    device = jax.local_devices()[0]
    mesh = jax.sharding.Mesh(np.array([device]), ("x",))
    place = jax.NamedSharding(mesh, jax.sharding.PartitionSpec())
    activations = jax.device_put(np.zeros(min(512, mib) * MIB, np.uint8), place)

    def offload():
        jax.device_put(activations, place.with_memory_kind("pinned_host")).block_until_ready()

    check_donation(folder / "state above a small pool", mib, place, meanwhile=offload)


def check(folder, mib):
    rows = sharding("x")
    check_donation(folder / "sharded state", mib, rows)
    check_donation(folder / "replicated state", mib, sharding())
    check_donation(folder / "offloaded state", mib, sharding("x", memory_kind="pinned_host"))
    check_donation(folder / "state with a snapshot on the devices", mib, rows, snapshot="device")
    limit = mib * MIB // 64
    check_donation(folder / "shards above the memory limit", mib, sharding(), memory_limit=limit)
    values, state = make_state(mib, rows)
    with sk.Checkpointer(folder / "run") as run:
        run.save(1, state)
    with sk.Checkpointer(folder / "run") as run:
        like = abstract(values, sharding(None, "x"))
        state, _ = run.restore_or(like, init=lambda: sys.exit("FAILED: the resume found no step"))
    require_bits("a resume", state, values)
    print("ok: a resume onto another sharding")


def seconds(action):
    began = time.perf_counter()
    result = jax.block_until_ready(action())
    return time.perf_counter() - began, result


def peak_mib():
    """The most memory that this process has had resident, pinned memory included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def first_saves(folder, mib):
    """The first save of a process grows XLA's pools within its stall, so this must run first."""
    _, state = make_state(mib, sharding("x"))
    before = peak_mib()
    stalls = []
    for _ in range(2):
        stall, saving = seconds(lambda: sk.save_async(folder / "first", state))
        saving.result()
        stalls.append(stall)
        remove(folder / "first")
    print(f"The first save stalls for {stalls[0]:.3f} s, and the second for {stalls[1]:.3f} s.")
    print(f"They raise the peak resident memory from {before} MiB to {peak_mib()} MiB.", flush=True)


def across_hosts(folder, mib):
    """Loads a replicated state with and without a broadcast, which compiles the first time."""
    values, state = make_state(mib, sharding())
    path = folder / "replicated"
    sk.save(path, state)
    del state
    like = abstract(values, sharding())
    taken = []
    for broadcast in (False, True, True):
        evict(path)
        multihost.sync_global_processes("load")
        load, loaded = seconds(lambda b=broadcast: sk.load(path, like, broadcast=b))
        require_bits(f"a load with broadcast={broadcast}", loaded, values)
        del loaded
        taken.append(load)
    print(f"ok: a broadcast among {jax.process_count()} processes")
    print("A cold load takes {:.3f} s, and by broadcast {:.3f} s, then {:.3f} s.".format(*taken))


class DeviceSnapshot(_contenders.Contender):
    def start_save(self, path, tree):
        return sk.save_async(path, tree, snapshot="device").result

    def load(self, path, like):
        return sk.load(path, like)


def files_in(folder):
    return [file for file in folder.rglob("*") if file.is_file()]


def evict(folder):
    os.sync()
    for file in files_in(folder):
        with open(file, "rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bare_read(folder):
    """Reads all files and keeps nothing, by direct I/O if the file system has it."""
    own = threading.local()

    def read(file, offset):
        if not hasattr(own, "buffer"):
            own.buffer = mmap.mmap(-1, BLOCK)
        try:
            descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
        except OSError:
            descriptor = os.open(file, os.O_RDONLY)
        try:
            os.preadv(descriptor, [own.buffer], offset)
        finally:
            os.close(descriptor)

    blocks = [(f, at) for f in files_in(folder) for at in range(0, f.stat().st_size, BLOCK)]
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda block: read(*block), blocks))


def bare_copies(state):
    """Seconds to copy all shards to pinned memory, and from pageable memory to their devices."""
    shards = [shard.data for leaf in state.values() for shard in leaf.addressable_shards]
    pinned = [shard.sharding.with_memory_kind("pinned_host") for shard in shards]
    out, copies = seconds(lambda: jax.device_put(shards, pinned, may_alias=False))
    pageable = [np.array(copy) for copy in copies]
    devices = [shard.device for shard in shards]
    return out, seconds(lambda: jax.device_put(pageable, devices, may_alias=False))[0]


def training_step(side):
    """A step that is busy with matrix products, and donates and rewrites the whole state."""

    def step(state):
        matrix = state["w0"][:side, :side]
        product = jax.lax.fori_loop(0, 64, lambda _, x: jnp.tanh(x @ matrix), matrix)
        scale = 1 + product.mean(dtype=jnp.float32) * 1e-9
        return jax.tree.map(lambda x: (x * scale).astype(x.dtype), state)

    return jax.jit(step, donate_argnums=0, out_shardings=sharding("x"))


def during_training(contender, path, state, step):
    """How many times longer a step takes during a save, or None if the save blocks throughout."""
    state = copied(state)
    quiet = []
    busy = []
    for _ in range(6):
        taken, state = seconds(lambda state=state: step(state))
        quiet.append(taken)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        saved = pool.submit(contender.start_save(path, state))
        concurrent.futures.wait([saved], timeout=0.002)
        while not saved.done():
            taken, state = seconds(lambda state=state: step(state))
            busy.append(taken)
        saved.result()
    shutil.rmtree(path)
    return statistics.mean(busy) / statistics.median(quiet) if busy else None


def one_round(contender, path, state, values):
    state = copied(state)
    began = time.perf_counter()
    wait = contender.start_save(path, state)
    row = {"stall": time.perf_counter() - began}
    wait()
    os.sync()
    row["save"] = time.perf_counter() - began
    evict(path)
    row["read"] = seconds(lambda: bare_read(path))[0]
    evict(path)
    row["load"], loaded = seconds(lambda: contender.load(path, abstract(values, sharding("x"))))
    require_bits(path.name, loaded, values)
    shutil.rmtree(path)
    return row


def race(folder, options):
    values, state = make_state(options.mib, sharding("x"))
    # The first copy grows the pool of pinned memory, as `first_saves` has shown for a save.
    copies = [bare_copies(state) for _ in range(options.rounds + 1)][1:]
    out, back = map(statistics.median, zip(*copies, strict=True))
    print(f"\n{sum(value.nbytes for value in values.values()) / MIB:.0f} MiB, in seconds.")
    print(f"A bare copy takes {out:.3f} to pinned memory, and {back:.3f} to the devices.\n")
    print("| | Stall | x bare copy | Save | Cold load | Bare read | x read or copy | Step |")
    print("|---|---|---|---|---|---|---|---|")
    step = training_step(options.matrix)
    for name in options.who:
        with contextlib.suppress(Skip):
            contender = DeviceSnapshot() if name == "shardkeep-device" else _contenders.get(name)
            rounds = defaultdict(list)
            for _ in range(options.rounds):
                for key, value in one_round(contender, folder / name, state, values).items():
                    rounds[key].append(value)
            stall, save, read, load = map(statistics.median, rounds.values())
            slowdown = during_training(contender, folder / name, state, step)
            print(
                f"| {name} | {stall:.3f} | {stall / out:.2f} | {save:.3f} | {load:.3f}"
                f" | {read:.3f} | {load / max(read, back):.2f}"
                f" | {'blocked' if slowdown is None else f'{slowdown:.2f} x'} |",
                flush=True,
            )


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="where to write (default: the temporary folder)")
    parser.add_argument("--mib", type=int, default=2048, help="size of the timed state")
    parser.add_argument("--matrix", type=int, default=4096, help="side of the steps' matrices")
    parser.add_argument("--rounds", type=int, default=3)
    everyone = ["shardkeep", "shardkeep-device", "orbax", "safetensors"]
    parser.add_argument("--who", nargs="+", default=everyone)
    parser.add_argument("--pool-mib", type=int, default=1536, help="state for the pools of 1 GiB")
    parser.add_argument("--only-pool", action="store_true", help=argparse.SUPPRESS)
    hosts = parser.add_argument_group("several hosts")
    hosts.add_argument("--distributed", action="store_true", help="join a jax.distributed job")
    hosts.add_argument("--coordinator", help="HOST:PORT, where JAX cannot detect the cluster")
    hosts.add_argument("--processes", type=int)
    hosts.add_argument("--process-id", type=int)
    options = parser.parse_args()
    if options.distributed and options.dir is None:
        parser.error("--distributed needs a --dir that all hosts share")
    return options


def join_job(options):
    if options.coordinator is None:
        jax.distributed.initialize()
        return
    is_loopback = options.coordinator.startswith("127.")
    jax.distributed.initialize(
        options.coordinator,
        options.processes,
        options.process_id,
        coordinator_bind_address=options.coordinator if is_loopback else None,
        cluster_detection_method="deactivate",
    )
    if is_loopback:
        _jax_private.bind_collectives_to_loopback()


@contextlib.contextmanager
def shared_folder(parent):
    is_first = jax.process_index() == 0
    with tempfile.TemporaryDirectory(dir=parent) if is_first else contextlib.nullcontext() as name:
        yield Path(multihost.broadcast_one_to_all(name)).resolve()
        multihost.sync_global_processes("done")


def main():
    options = parse_options()
    if options.distributed:
        join_job(options)
    elif not options.only_pool:
        # XLA reads the limit as it starts, and one process at a time can have the devices.
        command = [sys.executable, *sys.argv, "--only-pool"]
        if status := subprocess.run(command, env=os.environ | {POOL_LIMIT: "1"}).returncode:
            sys.exit(status)
    device = jax.local_devices()[0]
    pose = os.environ.get("SHARDKEEP_POSE_AS")
    if device.platform == "cpu" and not pose:
        sys.exit("JAX has found no accelerator. To try this on CPUs, set SHARDKEEP_POSE_AS=gpu.")
    if jax.process_count() > 1 and not options.distributed:
        sys.exit("These devices belong to several hosts. Run this on each, with --distributed.")
    with shared_folder(options.dir) as folder:
        if options.only_pool:
            if "gpu" in (device.platform, pose):
                check_small_pool(folder, options.pool_mib)
            return
        posed = f", posing as {pose}" if device.platform == "cpu" else ""
        print(f"JAX {jax.__version__}, {jax.device_count()} x {device.device_kind}{posed}")
        first_saves(folder, options.mib)
        check(folder, max(1, options.mib // 8))
        if options.distributed:
            across_hosts(folder, options.mib)
        else:
            race(folder, options)


if __name__ == "__main__":
    main()
