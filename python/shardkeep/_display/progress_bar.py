"""A progress bar on standard error."""

import contextlib
import threading
import time
from collections.abc import Iterator

from shardkeep import _engine, _threads


@contextlib.contextmanager
def show(enabled: bool, verb: str, monitor: _engine.Monitor, expected: int = 0) -> Iterator[None]:
    """Shows bytes, rate and time left. `expected` is the total of work that comes in parts."""
    if not enabled:
        yield
        return
    from rich import console, filesize, progress

    bar = progress.Progress(
        progress.TextColumn(verb),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TextColumn("{task.fields[rate]}/s", style="progress.data.speed"),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task(verb, total=None, rate="0 bytes")
    began = time.perf_counter()
    ended = _threads.Event()
    drawing = threading.Lock()

    def draw(at_least: int) -> None:
        done, total = monitor.progress()
        rate = filesize.decimal(int(done / (time.perf_counter() - began)))
        total = max(total, at_least)
        bar.update(task, completed=done, total=total or None, rate=rate, refresh=True)

    def keep_drawing() -> None:
        with drawing:
            while not ended.wait(0.1):
                draw(expected)

    with bar:
        try:
            _threads.try_start(keep_drawing, "shardkeep-progress", daemon=True)
            yield
        finally:
            ended.set()
            with drawing:
                draw(0)
