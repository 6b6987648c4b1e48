"""One contender's timed saves and checked loads of one tree, as all built-in benchmarks do them."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax

from shardkeep import multihost
from shardkeep.bench import _checkpoint, _contenders, _folder
from shardkeep.bench._check import Expected
from shardkeep.bench._folder import Folder
from shardkeep.bench._metrics import Metrics


class Trial:
    def __init__(self, name: _contenders.Name, tree: Any, metrics: Metrics) -> None:
        self.contender = _contenders.get(name)
        self.like = _checkpoint.abstract(tree)
        self._tree = tree
        self._metrics = metrics

    @functools.cached_property
    def expected(self) -> Expected:
        """Taken only after the save, since it copies the arrays to the host, where they stay."""
        return Expected(self._tree)

    def save(self, figure: str, path: Folder, *, itemise: bool = False) -> None:
        """Times a save until it is durable. `itemise` adds its stall and its CPU time."""
        _folder.flush(path)
        with self._metrics.measure(figure):
            began = time.perf_counter()
            cpu = time.process_time()
            wait = self.contender.start_save(path, self._tree)
            stall = time.perf_counter() - began
            wait()
            _folder.flush(path)
            cpu = time.process_time() - cpu
        if itemise:
            self._metrics.record("stall", stall, "s")
            self._metrics.record(f"{figure} CPU", cpu, "s", combine="sum")
        multihost.sync_global_processes("saved")

    def load(
        self,
        figure: str,
        path: Folder,
        *,
        cached: bool,
        like: Any = None,
        by: Callable[[Folder, Any], Any] | None = None,
    ) -> None:
        """Times a load until the arrays are ready on the devices, and then checks them."""
        like = self.like if like is None else like
        _folder.set_cached(path, cached=cached)
        with self._metrics.measure(figure):
            loaded = jax.block_until_ready((by or self.contender.load)(path, like))
        self.expected.check(loaded, like)
