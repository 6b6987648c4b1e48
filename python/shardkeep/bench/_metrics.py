"""Measures time, memory and I/O in one process."""

import contextlib
import dataclasses
import math
import mmap
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import numpy as np

from shardkeep import _arguments, multihost
from shardkeep._errors import MismatchError

_IO_COUNTERS = {
    "read": "rchar",
    "written": "wchar",
    "disk_read": "read_bytes",
    "disk_written": "write_bytes",
}


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One quantity of a figure, and how the readings of all processes combine."""

    value: float
    unit: str
    combine: str


class Metrics:
    """Collects the figures of one repeat."""

    def __init__(self, *, _prime_bytes: int = 0) -> None:
        self._prime_bytes = _prime_bytes
        # By figure and quantity. A figure's first quantity is the one that tables show.
        self._figures: dict[str, dict[str, Measurement]] = {}
        # The peak resident size so far of each `measure` that is open.
        self._peaks: list[int] = []

    @contextlib.contextmanager
    def measure(self, name: str, *, together: bool = True) -> Iterator[None]:
        """Measures a block's wall time, CPU time, peak resident memory and I/O bytes.

        All processes start it at once, unless `together` is False or it is inside another. JAX
        works in the background, so end the block with `jax.block_until_ready`.

        Args:
            name: The figure's name.
            together: Whether to wait for the other processes first.

        Returns:
            A context manager for the block.

        Raises:
            MismatchError: This repeat already has a figure of that name.
        """
        figure = self._new(name)
        if together and not self._peaks:
            self._line_up(name)
        resident = self._restart_peak()
        self._peaks.append(resident or 0)
        io_before = _counters("io")
        cpu = time.process_time()
        began = time.perf_counter()
        try:
            yield
        except BaseException:
            del self._figures[name], self._peaks[-1]
            raise
        figure["time"] = Measurement(time.perf_counter() - began, "s", "max")
        figure["cpu"] = Measurement(time.process_time() - cpu, "s", "sum")
        io_after = _counters("io")
        self._restart_peak()
        peak = self._peaks.pop()
        if resident is not None:
            figure["peak_rss"] = Measurement(peak, "bytes", "max")
            figure["added_rss"] = Measurement(peak - resident, "bytes", "max")
        for quantity, counter in _IO_COUNTERS.items():
            if counter in io_after:
                figure[quantity] = Measurement(
                    io_after[counter] - io_before[counter], "bytes", "sum"
                )

    def record(
        self,
        name: str,
        value: float,
        unit: str = "",
        *,
        combine: Literal["max", "min", "sum", "mean"] = "max",
    ) -> None:
        """Adds a figure of your own. Tables scale the units "s" and "bytes".

        Args:
            name: The figure's name.
            value: This process's reading.
            unit: What it counts.
            combine: How the readings of all processes become one.

        Raises:
            MismatchError: The name is taken, or an argument is not valid.
        """
        _arguments.choice("combine", combine, "max", "min", "sum", "mean")
        if not math.isfinite(value):
            raise MismatchError(f"the figure {name!r} must be a finite number, not {value!r}")
        self._new(name)["value"] = Measurement(float(value), unit, combine)

    def _new(self, name: str) -> dict[str, Measurement]:
        if not isinstance(name, str) or name in self._figures:
            raise MismatchError(f"each figure of a repeat needs a text of its own, unlike {name!r}")
        return self._figures.setdefault(name, {})

    def _line_up(self, name: str) -> None:
        if self._prime_bytes:
            # A virtual machine may hand memory that has been free for a while back to its host.
            # Touching it again costs more than a load does, so start with memory just in use.
            ballast = np.empty(self._prime_bytes, np.uint8)
            with ThreadPoolExecutor() as pool:
                pages = np.array_split(ballast[:: mmap.PAGESIZE], 64)
                list(pool.map(lambda part: part.fill(1), pages))
            multihost.sync_global_processes(f"prime {name}")
            del ballast, pages
        multihost.sync_global_processes(f"measure {name}")

    def _restart_peak(self) -> int | None:
        """Credits the kernel's peak to the open blocks, resets it, and gives the resident size."""
        status = _counters("status")
        try:
            self._peaks = [max(peak, status["VmHWM"] << 10) for peak in self._peaks]
            Path("/proc/self/clear_refs").write_text("5")
            return status["VmRSS"] << 10
        except (KeyError, OSError):
            return None


def _counters(file: str) -> dict[str, int]:
    """The numbers in one of Linux's files on this process. Other systems have none."""
    try:
        text = Path("/proc/self", file).read_text(errors="replace")
    except OSError:
        return {}
    return {name: int(value) for name, value in re.findall(r"(\w+):\s+(\d+)", text)}
