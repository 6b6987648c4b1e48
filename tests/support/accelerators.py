"""A strict stand-in for an accelerator: CPU devices that pose as one, under XLA's rules.

The CPU client forgives what a GPU does not. It copies a buffer that cannot be donated, it never
runs out of memory, and it ignores the transfer guard on the way to the host.
"""

import collections
import contextlib
import functools
import weakref

import jax
import numpy as np
import pytest

from shardkeep import _jax_private
from shardkeep._devices import placement, platforms, transfer
from shardkeep._load import api as load_api
from tests.support import internals, releases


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

    def __init__(self, start, error=None):
        self.start, self.error = start, error


class Accelerator(transfer.Link):
    """The seam, with caps, counters and late transfers.

    Counters by device:
        to_host, to_device: The bytes that have crossed the link.
        peak: The most bytes that the device has held, beyond those there at the start.
    """

    def __init__(self, *, device_cap=None, pinned_cap=None, fails_late=False):
        self.device_cap, self.pinned_cap, self.fails_late = device_cap, pinned_cap, fails_late
        self.to_host, self.to_device, self.peak = (collections.Counter() for _ in range(3))
        # The names of the operations so far.
        self.events = []
        # Bytes in pinned memory, in all copies on the host, and in buffers on their way to devices.
        self.levels, self.highest = collections.Counter(), collections.Counter()
        self._lent, self._leaving = collections.Counter(), {}
        self._at_start = device_bytes()

    def donate(self, tree):
        """What a donating step does to its arguments."""
        for array in jax.tree.leaves(tree):
            if any(self._lent[address] for _, address, _ in buffers_of(array)):
                raise jax.errors.JaxRuntimeError("Donation requested for buffer with a reference")
            array.delete()

    def cut(self, shard, start, shape):
        assert not platforms.is_in_host_memory(shard.sharding), "a device cannot cut host memory"
        return self._allocated("cut", super().cut(shard, start, shape))

    def copy_to_pinned(self, shards):
        assert platforms.POSE == "gpu"
        self.events.append("pin")
        wanted = self.levels["pinned"] + sum(shard.nbytes for shard in shards)
        if self.pinned_cap is not None and wanted > self.pinned_cap and not self.fails_late:
            raise exhausted("pinned memory")
        return [self._pin(shard) for shard in shards]

    def copy_to_pageable(self, shard):
        self._check_guard()
        self.events.append("page")

    def elements(self, shard):
        self._check_guard()
        self.events.append("land")
        if isinstance(shard, LateCopy):
            if shard.error:
                raise exhausted("pinned memory")
            return self._view(shard.start(), keeping=shard)
        if platforms.POSE == "gpu" and platforms.is_in_host_memory(shard.sharding):
            return self._view(shard, keeping=None)
        self.to_host[shard.device] += shard.nbytes
        return self._counted(np.array(shard), shard.nbytes, "copies")

    def put(self, buffers, places):
        shards = super().put([buffer.copy() for buffer in buffers], places)
        return self._sent(buffers, shards)

    def put_array(self, buffers, shape, dtype, sharding, placement):
        copies = {number: buffer.copy() for number, buffer in buffers.items()}
        array = super().put_array(copies, shape, dtype, sharding, placement)
        return self._sent(buffers.values(), [array])[0]

    def zeros(self, shape, dtype, device):
        with jax.transfer_guard_device_to_device("disallow_explicit"):
            return self._allocated("zeros", super().zeros(shape, dtype, device))

    def paste(self, shard, piece, start):
        return self._allocated("paste", super().paste(shard, piece, start))

    def view(self, array, dtype):
        return self._allocated("view", super().view(array, dtype))

    def lay_out(self, shard, layout):
        assert len(shard.devices()) == 1
        return self._allocated("lay out", super().lay_out(shard, layout))

    def run(self, program, *arguments):
        return self._allocated(program.__name__, super().run(program, *arguments))

    def wait(self, arrays):
        super().wait(arrays)
        for array in arrays:
            for _, address, _ in buffers_of(array):
                self._leaving.pop(address, None)

    def _pin(self, shard):
        if self.pinned_cap is not None and self.levels["pinned"] + shard.nbytes > self.pinned_cap:
            return LateCopy(None, error=True)
        self.to_host[shard.device] += shard.nbytes
        copy = LateCopy(lambda: transfer.Link.copy_to_pinned(self, [shard])[0])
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
        for device, _, nbytes in landed:
            self.to_device[device] += nbytes
        distinct = {buffer.ctypes.data: buffer for buffer in buffers}.values()
        if landed and not self._leaving.get(landed[0][1]):
            marker = LateCopy(list(distinct))
            nbytes = sum(buffer.nbytes for buffer in distinct)
            self._leaving[landed[0][1]] = self._counted(marker, nbytes, "leaving")
        return arrays

    def _allocated(self, name, result):
        self.events.append(name)
        for device, nbytes in device_bytes().items():
            nbytes -= self._at_start[device]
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
        _forget_placements()
        try:
            yield transfer.link
        finally:
            _forget_placements()


def _plain_copies(link, shards):
    return [jax.device_put(np.array(shard), shard.sharding) for shard in shards]


def simulated(platform="gpu", **rules):
    return posing(platform, Accelerator(**rules))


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
