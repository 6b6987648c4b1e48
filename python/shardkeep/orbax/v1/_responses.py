"""What v1's `_async` calls return."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from shardkeep import _threads

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class AsyncResponse(Protocol[T_co]):
    """Work that goes on in the background."""

    def result(self, timeout: float | None = None) -> T_co:
        """Waits for the work, at most `timeout` seconds, and returns its result or raises."""

    def on_complete(self, callback: Callable[[T_co], None]) -> None:
        """Calls `callback` with the result, once the work has succeeded."""


class FutureResponse(Generic[T]):
    """The response whose result is `convert` of the future's."""

    def __init__(self, future: _threads.Future[Any], convert: Callable[[Any], T]) -> None:
        self._future = future
        self._convert = convert

    def result(self, timeout: float | None = None) -> T:
        return self._convert(self._future.result(timeout))

    def on_complete(self, callback: Callable[[T], None]) -> None:
        def if_succeeded(_: object) -> None:
            if self._future.error() is None:
                callback(self.result())

        self._future.add_done_callback(if_succeeded)
