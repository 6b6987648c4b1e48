"""Checks Shardkeep on this host's accelerators, and times it beside what the hardware allows.

It needs only the wheel and JAX. Orbax and safetensors join in where they are installed. With
`SHARDKEEP_POSE_AS=gpu` it runs on CPU devices, which shows that it works and measures no GPU.
"""

import argparse
import concurrent.futures
import contextlib
import mmap
import os
import shutil
import statistics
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
from shardkeep.bench import _contenders
from shardkeep.bench._definition import Skip

MIB = 1 << 20
LAYERS = 8
BLOCK = 8 * MIB


def sharding(*spec, memory_kind=None):
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), ("x",))
    return jax.NamedSharding(mesh, jax.P(*spec), memory_kind=memory_kind)


def make_state(mib, place):
    """Weights in bfloat16 with two float32 moments."""
    side = 8 * jax.local_device_count()
    side *= max(1, round((mib * MIB / LAYERS / 10) ** 0.5 / side))
    base = np.random.default_rng(0).standard_normal((side, side), np.float32)
    state = {}
    for layer in range(LAYERS):
        noise = np.roll(base, layer + 1)
        state[f"w{layer}"] = (noise * 0.02).astype(jnp.bfloat16)
        state[f"mu{layer}"] = noise * 1e-3
        state[f"nu{layer}"] = noise * noise * 1e-6
    return state, copied(jax.device_put(state, place))


def copied(tree):
    """New buffers, for which JAX has no cached host value."""
    return jax.block_until_ready(jax.device_put(tree, may_alias=False))


def abstract(tree, place):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), tree)


def require_bits(what, got, want):
    for name, value in want.items():
        for shard in got[name].addressable_shards:
            if np.asarray(shard.data).tobytes() != value[shard.index].tobytes():
                sys.exit(f"FAILED: {what}: {name} has other bits on {shard.device}")


def donating_step(place):
    """Overwrites every buffer of a state that is in the memory of `place`."""

    def negate(array):
        return jax.device_put(-jax.device_put(array, place.with_memory_kind("device")), place)

    return jax.jit(lambda state: jax.tree.map(negate, state), donate_argnums=0)


def check(folder, mib):
    rows = sharding("x")
    cases = {
        "sharded state": (rows, None),
        "replicated state": (sharding(), None),
        "offloaded state": (sharding("x", memory_kind="pinned_host"), None),
        "shards above the memory limit": (sharding(), mib * MIB // 64),
    }
    for what, (place, limit) in cases.items():
        values, state = make_state(mib, place)
        saving = sk.save_async(folder / what, state, memory_limit=limit)
        jax.block_until_ready(donating_step(place)(state))
        saving.result()
        like = abstract(values, place)
        require_bits(what, sk.load(folder / what, like, memory_limit=limit), values)
        shutil.rmtree(folder / what)
        print(f"ok: {what}, donated during the save")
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
    # The first copy also grows the pool of pinned memory.
    copies = [bare_copies(state) for _ in range(options.rounds + 1)][1:]
    out, back = map(statistics.median, zip(*copies, strict=True))
    print(f"\n{sum(value.nbytes for value in values.values()) / MIB:.0f} MiB, in seconds.")
    print(f"A bare copy takes {out:.3f} to pinned memory, and {back:.3f} to the devices.\n")
    print("| | Stall | x bare copy | Save | Cold load | Bare read | x read or copy | Step |")
    print("|---|---|---|---|---|---|---|---|")
    step = training_step(options.matrix)
    for name in options.who:
        with contextlib.suppress(Skip):
            contender = _contenders.get(name)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="where to write (default: the temporary folder)")
    parser.add_argument("--mib", type=int, default=2048, help="size of the timed state")
    parser.add_argument("--matrix", type=int, default=4096, help="side of the steps' matrices")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--who", nargs="+", default=["shardkeep", "orbax", "safetensors"])
    options = parser.parse_args()
    device = jax.local_devices()[0]
    pose = os.environ.get("SHARDKEEP_POSE_AS")
    if device.platform == "cpu" and not pose:
        sys.exit("JAX has found no accelerator. To try this on CPUs, set SHARDKEEP_POSE_AS=gpu.")
    posed = f", posing as {pose}" if device.platform == "cpu" else ""
    print(f"JAX {jax.__version__}, {jax.local_device_count()} x {device.device_kind}{posed}")
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        check(Path(folder).resolve(), max(1, options.mib // 8))
        race(Path(folder).resolve(), options)


if __name__ == "__main__":
    main()
