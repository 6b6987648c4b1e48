"""Calls the user's `on_save` in the thread of each save."""

import threading
from collections.abc import Callable
from typing import TypeAlias

from shardkeep import _threads
from shardkeep._save.driver import SaveReport
from shardkeep._training.failures import Failures

OnSave: TypeAlias = Callable[[int, SaveReport], object]


class Callbacks:
    """Calls `on_save`, and leaves what that raises with `failures`."""

    def __init__(self, on_save: OnSave | None, failures: Failures) -> None:
        self._on_save = on_save
        self._failures = failures
        # The threads that are in `on_save`. A local save and a durable one may be there at once.
        self._threads: set[int] = set()

    @property
    def is_running_here(self) -> bool:
        """Whether the caller is `on_save` itself, which must not wait for its own end."""
        return threading.get_ident() in self._threads

    def after(self, step: int, saving: _threads.Future[SaveReport]) -> _threads.Future[SaveReport]:
        """A future with the outcome of `saving`, which is done once `on_save` has run too."""
        if (on_save := self._on_save) is None:
            return saving
        reported = _threads.Future[SaveReport]()

        def report(_: object) -> None:
            if (failure := saving.error()) is not None:
                reported.set_exception(failure)
                return
            try:
                self._threads.add(threading.get_ident())
                on_save(step, saving.result())
            except BaseException as error:
                self._failures.keep_callback_error(error, f"on_save for step {step}")
            finally:
                self._threads.discard(threading.get_ident())
                reported.set_result(saving.result())

        saving.add_done_callback(report)
        return reported
