"""Reads wanted arrays: in one pass for the host, and as a stream of waves for accelerators."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from shardkeep import _engine
from shardkeep._devices import platforms, transfer
from shardkeep._load import stream
from shardkeep._load.stream import Budget, Wave
from shardkeep._load.wanted import Wanted
from shardkeep._load.waves import WholeArrays, waves_of
from shardkeep._records import ReadRequest


class Readable(Protocol):
    """What a `Reader` uses of an `_engine.Source`. Several threads may read at once."""

    def edges(self, array: int, /) -> list[list[int]]: ...

    def read(
        self,
        requests: Sequence[ReadRequest],
        memory_limit: int | None,
        reads: _engine.Reads,
        /,
    ) -> None: ...


class Reader:
    """Reads the arrays of one load, and puts them on their devices within a memory limit."""

    def __init__(self, source: Readable, limit: int | None, monitor: _engine.Monitor) -> None:
        self._source = source
        self._reads = _engine.Reads(monitor)
        self.limit = limit
        # Whether XLA's staging pool takes half of the engine's part of the limit.
        self._shares_with_pool = False

    def read(self, wanted: Sequence[Wanted]) -> None:
        """Sets the result of each."""
        direct = list[Wanted]()
        staged = list[Wanted]()
        for array in wanted:
            (staged if array.is_staged else direct).append(array)
        # The buffers of these arrays become the results, so they count against no limit.
        on_host = WholeArrays(direct, nbytes=0)
        if staged:
            one_of_each = {array.placement: array for array in staged}.values()
            devices = {device for array in one_of_each for device in array.devices}
            platforms.warn_if_remote(devices)
            budget = Budget.of(self.limit, devices)
            first = [on_host] if direct else []
            self.stream([*first, *self._waves(staged, budget)], budget)
            return
        self._read(on_host.begin(_engine.allocate), 0)
        needs_jax = any(array.on_host is None for array in direct)
        with transfer.explicit() if needs_jax else contextlib.nullcontext():
            on_host.send()

    def rehearse(self, wanted: Sequence[Wanted]) -> None:
        """Asks for all that `read` would, from a source that leaves the memory untouched."""
        for array in wanted:
            if isinstance(array.origin, int):
                boxes = array.boxes.values()
                self._read(
                    [array.request(b.start, np.zeros(b.shape, array.dtype)) for b in boxes], 0
                )

    def stream(self, waves: Iterable[Wave], budget: Budget) -> None:
        self._shares_with_pool = budget.staging is not None
        with transfer.explicit():
            stream.run(waves, budget, self._read, self._reads.cancel)

    def edges(self, array: Wanted) -> list[list[int]]:
        return self._source.edges(array.origin) if isinstance(array.origin, int) else []

    def _read(self, requests: Sequence[ReadRequest], wave_bytes: int) -> None:
        # The engine has half of the limit, or what is left beside a wave that needs more.
        limit = self.limit and max(1, self.limit - max(self.limit // 2, wave_bytes))
        if limit and self._shares_with_pool:
            limit = max(1, limit // 2)
        self._source.read(requests, limit, self._reads)

    def _waves(self, arrays: list[Wanted], budget: Budget) -> Iterator[Wave]:
        small: list[Wanted] = []
        filled = 0
        staged = 0
        most = budget.wave_bytes
        most_staged = budget.staging or 0
        for array in arrays:
            nbytes = array.nbytes
            weight = array.staged_bytes(budget.staging)
            if (nbytes > most or weight > most_staged) and isinstance(array.origin, int):
                yield from waves_of(array, self.edges(array), budget)
                continue
            if small and (filled + nbytes > most or staged + weight > most_staged):
                yield WholeArrays(small, filled, staged)
                small = []
                filled = 0
                staged = 0
            small.append(array)
            filled += nbytes
            staged += weight
        if small:
            yield WholeArrays(small, filled, staged)
