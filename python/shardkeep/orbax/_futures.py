"""The futures that handlers return from `async_save`, and a way to run their coroutines."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

import jax

from shardkeep import _jax_private, _jax_versions, _threads

T = TypeVar("T")


class Future(Protocol):
    """Work that a save must wait for before it commits."""

    def result(self, timeout: float | None = None) -> Any:
        """Waits for the work, and raises its error if it failed."""


class NoopFuture:
    """A future with nothing to wait for."""

    def result(self, timeout: float | None = None) -> None:
        """Returns at once."""


class ChainedFuture:
    """Waits for each of `futures`, and then calls `cb`."""

    def __init__(self, futures: Sequence[Future], cb: Callable[[], None]) -> None:
        self._futures = futures
        self._callback = cb

    def result(self, timeout: float | None = None) -> None:
        """Waits for up to `timeout` seconds for each future."""
        for future in self._futures:
            future.result(timeout=timeout)
        self._callback()


class CommitFutureAwaitingContractedSignals:
    """Runs a handler's coroutine on a thread of its own.

    The item's folder exists before any handler is called, so there is no signal to wait for, and
    the arguments about signals have no effect.
    """

    def __init__(
        self,
        coro: Coroutine[Any, Any, Any],
        *,
        name: str | None = None,
        send_signals: Sequence[Any] | None = None,
        timeout_secs: int | None = None,
        operation_id: str | None = None,
    ) -> None:
        self._future = _on_new_thread(coro, name or "shardkeep-handler")

    def result(self, timeout: float | None = None) -> Any:
        """Returns what the coroutine returned, or raises what it raised."""
        return self._future.result(timeout)


def submit_as_caller(work: Callable[[], T], name: str) -> _threads.Future[T]:
    """Runs `work` in a new thread, with this one's v1 `Context`, JAX mesh and width of dtypes."""
    variables = contextvars.copy_context()
    mesh = _jax_private.concrete_mesh()
    is_x64 = jax.config.values["jax_enable_x64"]

    def run() -> T:
        with _jax_versions.set_mesh(mesh), _jax_versions.enable_x64(is_x64):
            return variables.run(work)

    return _threads.submit(run, name)


def _on_new_thread(coroutine: Coroutine[Any, Any, T], name: str) -> _threads.Future[T]:
    return submit_as_caller(lambda: asyncio.run(coroutine), name)


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs `coroutine` to its end, even where a loop is running already, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        is_in_loop = False
    else:
        is_in_loop = True
    if is_in_loop:
        return _on_new_thread(coroutine, "shardkeep-handler").result()
    return asyncio.run(coroutine)
