"""A strict stand-in for an accelerator: CPU devices that pose as one, under XLA's rules.

The CPU client forgives what a GPU does not. It copies a buffer that cannot be donated, it never
runs out of memory, and it ignores the transfer guard on the way to the host. It has no pools of
pinned memory, and it reports a failure at the call, where a GPU reports it with the result.
"""

import collections
import contextlib
import functools
import os
import weakref

import jax
import numpy as np
import pytest

from shardkeep import _engine, _jax_private
from shardkeep._devices import clones, placement, platforms, pools, transfer
from shardkeep._load import api as load_api
from tests.support import internals, releases
from tests.support.pinned_pool import Pool

GIB = 1 << 30


def exhausted(what):
    return jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: out of {what}")


def buffers_of(array):
    """Each local buffer's device, address and size."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    # Through a new array, or JAX would keep the objects that are made here.
    shards = _jax_private.fresh_shards(array) or array._arrays
    return [(shard.device, shard.unsafe_buffer_pointer(), shard.nbytes) for shard in shards]


def device_bytes():
    """By device, the bytes of all live arrays that are not in host memory."""
    arrays = [a for a in jax.live_arrays() if not platforms.is_in_host_memory(a.sharding)]
    found = collections.Counter()
    for device, _, nbytes in {buffer for array in arrays for buffer in buffers_of(array)}:
        found[device] += nbytes
    return found


class LateCopy:
    """A copy to pinned memory that does not read its source until somebody waits for it."""

    def __init__(self, start):
        self.start = start


class Failed:
    """A result that could not be allocated. Whoever waits for it, or for a copy of it, hears so."""

    def __init__(self, what):
        self.what = what


class Upload:
    """A copy to a device, which may read its buffer until somebody has waited for it."""

    def __init__(self, buffer, staging):
        self.buffer = buffer
        self.sent = buffer.tobytes()
        self.staging = staging


class Accelerator(transfer.Link):
    """The seam, with caps, counters and late transfers.

    Args:
        device_cap: The bytes that each device has left.
        pinned_cap: Where each GPU's pool stops growing, if that is before XLA's own limit.
        fails_late: Whether cuts, clones and copies report a lack of memory only with their result.
        has_stats: Whether the devices say how much memory they have.

    Counters by device:
        to_host, to_device: The bytes that have crossed the link.
        peak: The most bytes that the device has held, beyond those there at the start.
        pools: Its pool of pinned memory. One more, `staging`, is for all pageable transfers.
    """

    def __init__(self, *, device_cap=None, pinned_cap=None, fails_late=False, has_stats=True):
        self.device_cap = device_cap
        self.fails_late = fails_late
        self.has_stats = has_stats
        self.to_host, self.to_device, self.peak = (collections.Counter() for _ in range(3))
        limit = int(os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "64")) * GIB
        own_limit = limit if pinned_cap is None else pinned_cap
        self.pools = collections.defaultdict(lambda: Pool(own_limit))
        self.staging = Pool(limit)
        # The names of the operations so far.
        self.events = []
        # Bytes in pinned memory, in all copies on the host, and in buffers on their way to devices.
        self.levels, self.highest = collections.Counter(), collections.Counter()
        self._lent, self._leaving = collections.Counter(), {}
        # The transfers under way: to devices by device and address, and to the host by shard.
        self._uploads = {}
        self._downloads = {}
        self._at_start = device_bytes()
        self._arrays_at_start = weakref.WeakValueDictionary({id(a): a for a in jax.live_arrays()})

    @property
    def pool_bytes(self):
        """All the pinned memory that XLA has taken."""
        return self.staging.size + sum(pool.size for pool in self.pools.values())

    def donate(self, tree):
        """What a donating step does to its arguments."""
        for array in jax.tree.leaves(tree):
            if any(self._lent[address] for _, address, _ in buffers_of(array)):
                raise jax.errors.JaxRuntimeError("Donation requested for buffer with a reference")
            array.delete()

    def step(self, nbytes):
        """A step that needs `nbytes` more on each device while it runs."""
        self._allocated("step", None, scratch=nbytes)

    def offload(self, value, sharding):
        """An array in pinned memory, which stays in its devices' pools."""
        array = jax.device_put(value, sharding.with_memory_kind("pinned_host"))
        for device, _, nbytes in buffers_of(array):
            assert self.pools[device].allocate(nbytes)
        return array

    def has_pools(self, device):
        return platforms.POSE == "gpu"

    def adopts_buffers(self, device):
        return False

    def _live_arrays(self):
        return [array for array in jax.live_arrays() if id(array) not in self._arrays_at_start]

    def memory_stats(self, device):
        if self.device_cap is None or not self.has_stats:
            return {}
        return {
            "bytes_limit": self.device_cap,
            "bytes_in_use": device_bytes()[device] - self._at_start[device],
            "peak_bytes_in_use": self.peak[device],
        }

    def cut(self, shard, start, shape):
        assert not platforms.is_in_host_memory(shard.sharding), "a device cannot cut host memory"
        return self._launched("cut", lambda: transfer.Link.cut(self, shard, start, shape))

    def clone(self, shards):
        assert not any(platforms.is_in_host_memory(shard.sharding) for shard in shards)
        clone = super().clone
        return [self._launched("clone", lambda s=shard: clone([s])[0]) for shard in shards]

    def copy_to_pinned(self, shards):
        assert platforms.POSE == "gpu"
        self.events.append("pin")
        return [self._pin(shard) for shard in shards]

    def copy_to_pageable(self, shard):
        self._check_guard()
        self.events.append("page")
        if not isinstance(shard, Failed):
            self._downloads[id(shard)] = self._stage(shard.nbytes, shard.sharding)

    def elements(self, shard):
        self._check_guard()
        self.events.append("land")
        if isinstance(shard, Failed):
            raise exhausted(shard.what)
        if isinstance(shard, LateCopy):
            return self._view(shard.start(), keeping=shard)
        if platforms.is_in_host_memory(shard.sharding):
            return self._view(shard, keeping=None)
        staging = self._downloads.pop(id(shard), None) or self._stage(shard.nbytes, shard.sharding)
        self._unstage(staging)
        self.to_host[shard.device] += shard.nbytes
        return self._counted(np.array(shard), shard.nbytes, "copies")

    def put(self, buffers, places):
        shards = super().put(
            [self._unless_adopted(*pair) for pair in zip(buffers, places, strict=True)], places
        )
        return self._sent(buffers, shards)

    def put_array(self, buffers, shape, dtype, sharding, placement):
        copies = {n: self._unless_adopted(buffer, sharding) for n, buffer in buffers.items()}
        array = super().put_array(copies, shape, dtype, sharding, placement)
        return self._sent([buffers[number] for number in placement.local.values()], [array])[0]

    def zeros(self, shape, dtype, device):
        with jax.transfer_guard_device_to_device("disallow_explicit"):
            return self._allocated("zeros", super().zeros(shape, dtype, device))

    def paste(self, shard, piece, start):
        return self._allocated("paste", super().paste(shard, piece, start))

    def view(self, array, dtype):
        return self._allocated("view", super().view(array, dtype))

    def lay_out(self, shard, layout):
        assert len(shard.devices()) == 1
        self._end_uploads([shard])
        return self._allocated("lay out", super().lay_out(shard, layout))

    def run(self, program, *arguments):
        result = super().run(program, *arguments)
        if platforms.POSE == "tpu" and program.__name__ == "gather" and result.dtype.kind in "fc":
            # The compiler may gather by adding each part to zeros.
            result = jax.jit(lambda gathered, zero: gathered + zero)(result, 0.0)
        return self._allocated(program.__name__, result)

    def wait(self, arrays):
        for array in arrays:
            if isinstance(array, Failed):
                raise exhausted(array.what)
        super().wait(arrays)
        self._end_uploads(arrays)
        for array in arrays:
            for _, address, _ in buffers_of(array):
                self._leaving.pop(address, None)

    def _end_uploads(self, arrays):
        for array in arrays:
            for device, address, _ in buffers_of(array):
                if upload := self._uploads.pop((device, address), None):
                    is_intact = upload.buffer.tobytes() == upload.sent
                    assert is_intact, "a buffer was changed during its transfer"
                    self._unstage(upload.staging)

    def _unless_adopted(self, buffer, place):
        """An array in host memory may go on using its buffer. The CPU client then does."""
        return buffer if platforms.is_in_host_memory(place) else buffer.copy()

    def _stage(self, nbytes, sharding):
        """A GPU passes a transfer below 1 GiB through a pinned buffer of its full size."""
        if platforms.POSE != "gpu" or platforms.is_in_host_memory(sharding) or not 0 < nbytes < GIB:
            return None
        chunk = self.staging.allocate(nbytes)
        if chunk is None:
            raise exhausted("pinned memory for staging")
        return chunk

    def _unstage(self, chunk):
        if chunk is not None:
            self.staging.free(chunk)

    def _launched(self, name, launch):
        try:
            return self._allocated(name, launch())
        except jax.errors.JaxRuntimeError:
            if not self.fails_late:
                raise
            return Failed("device memory")

    def _pin(self, shard):
        if isinstance(shard, Failed):
            return shard
        pool = self.pools[shard.device]
        chunk = pool.allocate(shard.nbytes)
        if chunk is None:
            if self.fails_late:
                return Failed("pinned memory")
            raise exhausted("pinned memory")
        self.to_host[shard.device] += shard.nbytes
        copy = LateCopy(lambda: transfer.Link.copy_to_pinned(self, [shard])[0])
        weakref.finalize(copy, pool.free, chunk)
        return self._counted(copy, shard.nbytes, "pinned", "copies")

    def _view(self, shard, keeping):
        """While there is a view of a buffer, it cannot be donated."""
        view, address = np.asarray(shard).view(), shard.unsafe_buffer_pointer()
        self._lent[address] += 1
        weakref.finalize(view, lambda _: self._lent.subtract([address]), keeping)
        if keeping is not None:
            keeping.start = None
        return view

    def _counted(self, holder, nbytes, *kinds):
        """Counts `nbytes` for as long as `holder` lives."""
        for kind in kinds:
            self.levels[kind] += nbytes
            self.highest[kind] = max(self.highest[kind], self.levels[kind])
        weakref.finalize(holder, self.levels.subtract, dict.fromkeys(kinds, nbytes))
        return holder

    def _sent(self, buffers, arrays):
        """The host's buffers stay in use until somebody waits for the first of the arrays."""
        self._allocated("put", arrays)
        landed = [buffer for array in arrays for buffer in buffers_of(array)]
        for buffer, (device, address, nbytes) in zip(buffers, landed, strict=True):
            self.to_device[device] += nbytes
            if nbytes:
                staging = self._stage(nbytes, arrays[0].sharding)
                self._uploads[device, address] = Upload(buffer, staging)
        distinct = {buffer.ctypes.data: buffer for buffer in buffers}.values()
        if landed and not self._leaving.get(landed[0][1]):
            marker = LateCopy(list(distinct))
            nbytes = sum(buffer.nbytes for buffer in distinct)
            self._leaving[landed[0][1]] = self._counted(marker, nbytes, "leaving")
        return arrays

    def _allocated(self, name, result, scratch=0):
        self.events.append(name)
        for device, nbytes in device_bytes().items():
            nbytes += scratch - self._at_start[device]
            if self.device_cap is not None and nbytes > self.device_cap:
                del result
                raise exhausted(f"memory on {device}")
            self.peak[device] = max(self.peak[device], nbytes)
        return result

    def _check_guard(self):
        assert jax.config.jax_transfer_guard_device_to_host in (None, "allow"), "implicit transfer"


@contextlib.contextmanager
def posing(platform, link=None):
    """CPU devices take the code path of `platform`, or their own for None."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platforms, "POSE", platform)
        patch.setattr(transfer, "link", link or transfer.Link())
        if not releases.has_pinned_memory():
            patch.setattr(transfer.Link, "copy_to_pinned", _plain_copies)
        # These devices have pools and peaks of their own.
        patch.setattr(pools, "refused", set())
        patch.setattr(pools, "_sizes", {})
        patch.setattr(clones, "_program_peak", collections.Counter())
        patch.setattr(clones, "_clones_peak", collections.Counter())
        _forget_placements()
        try:
            yield transfer.link
        finally:
            _forget_placements()


def _plain_copies(link, shards):
    return [jax.device_put(np.array(shard), shard.sharding) for shard in shards]


@contextlib.contextmanager
def simulated(platform="gpu", **rules):
    """An accelerator, on a host with memory to spare. Its copies count wherever they move."""
    link = Accelerator(**rules)
    duplicate = _engine.duplicate

    def counted(arrays):
        link.events.append("move")
        return [link._counted(copy, copy.nbytes, "copies") for copy in duplicate(arrays)]

    with pytest.MonkeyPatch.context() as patch, posing(platform, link):
        patch.setattr(_engine, "free_memory", lambda: 4096 * GIB)
        patch.setattr(_engine, "duplicate", counted)
        yield link


def _forget_placements():
    placement.place.cache_clear()
    placement._place_grid.cache_clear()


@contextlib.contextmanager
def compilations():
    """A list with an item for each program that is compiled meanwhile."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        releases.unregister_duration_listener(listen)


def guard_transfers():
    """From now on, forbids implicit transfers during every save and load.

    The tests themselves make many, so the guard cannot be on all the time.
    """

    def guarded(function):
        @functools.wraps(function)
        def call(*arguments, **options):
            with jax.transfer_guard("disallow"):
                return function(*arguments, **options)

        return call

    internals.JOB_RUN.set(guarded(internals.JOB_RUN.get())).start()
    load_api.run = guarded(load_api.run)
