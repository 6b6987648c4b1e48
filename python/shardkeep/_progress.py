"""A progress bar on standard error."""

import contextlib
import threading
from collections.abc import Iterator

from shardkeep import _engine


@contextlib.contextmanager
def show(enabled: bool, verb: str, monitor: _engine.Monitor, expected: int = 0) -> Iterator[None]:
    """Shows bytes, rate and time left. `expected` is a total for work that comes in several parts."""
    if not enabled:
        yield
        return
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn(verb),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, ended = bar.add_task(verb, total=None), threading.Event()

    def draw(at_least: int) -> None:
        done, total = monitor.progress()
        bar.update(task, completed=done, total=max(total, at_least) or None, refresh=True)

    def keep_drawing() -> None:
        while not ended.wait(0.1):
            draw(expected)

    painter = threading.Thread(target=keep_drawing, name="shardkeep-progress", daemon=True)
    with bar:
        bar.update(task, advance=1)  # A first sample, from which even a short run has a rate.
        painter.start()
        try:
            yield
        finally:
            ended.set()
            painter.join()
            draw(0)
