"""The thread that keeps a subscriber's host copy at the newest version."""

import atexit
import dataclasses
import math
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from shardkeep import _engine, _threads
from shardkeep._arguments import Location
from shardkeep._errors import MismatchError, log
from shardkeep._records import Arrived

# Seconds between looks for a new version. While `update` waits, they grow from the shortest.
_SHORTEST_PAUSE = 0.001
_PAUSE = 0.02
_PAUSE_IN_BUCKET = 0.1
# After a failure, the pause doubles up to this.
_LONGEST_PAUSE = 10.0
_SECONDS_BETWEEN_CHECKS = 0.05


class Pinned(NamedTuple):
    """A version as a source, which later patches leave as it is."""

    version: Arrived
    source: _engine.Source


class Failure(NamedTuple):
    error: BaseException
    # When the attempt began.
    began: float


@dataclasses.dataclass
class Request:
    """A wait for a version. It gets the first that it `accepts`, however soon the next comes."""

    accepts: Callable[[Arrived], bool]
    # When the program began to wait. It does not hear of failures from before.
    since: float
    pinned: Pinned | None = None
    answered: _threads.Event = dataclasses.field(default_factory=_threads.Event)


class Follower:
    """It starts at once. `rehearse` must make the reads that a load of a version would."""

    def __init__(
        self,
        directory: Location,
        memory_limit: int | None,
        rehearse: Callable[[_engine.Source], None],
    ) -> None:
        self.subscription = _engine.Subscription(directory, memory_limit)
        # What the last attempt has left: the version in the host copy, and why it is not newer.
        self.arrived: Arrived | None = None
        self.failure: Failure | None = None
        self.pid = os.getpid()
        self._rehearse = rehearse
        self._pause = _PAUSE if directory.is_local else _PAUSE_IN_BUCKET
        self._request: Request | None = None
        self._monitor = _engine.Monitor()
        self._is_cancelled = False
        self._poked = _threads.Event()
        self._ended = _threads.Event()
        try:
            _threads.start(self._run, "shardkeep-follow", daemon=True)
        except BaseException:
            self.cancel()
            raise

    def poke(self) -> None:
        """Ends the pause before the next look."""
        if not self._poked.is_set:
            self._poked.set()

    def wait(self, request: Request, until: float, check: Callable[[], None]) -> Pinned | None:
        """Returns None if the time is up. `check` may raise to end the wait."""
        self._request = request
        try:
            self._serve(request)
            self.poke()
            while request.pinned is None:
                check()
                if self._is_cancelled:
                    raise MismatchError("this Subscriber is closed")
                if (failure := self.failure) is not None and failure.began >= request.since:
                    raise failure.error.with_traceback(None)
                if (left := until - time.monotonic()) <= 0:
                    break
                request.answered.wait(min(left, _SECONDS_BETWEEN_CHECKS))
            return request.pinned
        finally:
            self._request = None

    def cancel(self) -> None:
        self._is_cancelled = True
        self._monitor.cancel()
        self.poke()

    def stop(self) -> None:
        """Returns once the thread has ended. A forked child has none."""
        if os.getpid() == self.pid:
            self.cancel()
            self._ended.wait()

    def _run(self) -> None:
        # A thread that came back from the engine during the exit could crash the process.
        atexit.register(self.stop)
        try:
            pause = 0.0
            while True:
                self._poked = _threads.Event()
                if self._is_cancelled:
                    return
                pause = self._attempt(pause)
                self._poked.wait(pause)
        except BaseException as error:
            # Such as a panic in the engine. No attempt follows, so every later wait hears of it.
            self.failure = Failure(error, math.inf)
        finally:
            atexit.unregister(self.stop)
            self._ended.set()

    def _attempt(self, last_pause: float) -> float:
        """Looks for a newer version once, and returns the pause before the next look."""
        began = time.monotonic()
        try:
            has_advanced = self.subscription.advance(self._rehearse, self._monitor)
        except Exception as error:
            is_news = self.failure is None or str(self.failure.error) != str(error)
            if is_news and not self._is_cancelled:
                log.warning("The subscriber cannot get the newest version. %s", error)
            self.arrived = self.subscription.arrived()
            self.failure = Failure(error, began)
            return min(max(2 * last_pause, self._pause), _LONGEST_PAUSE)
        self.failure = None
        self.arrived = self.subscription.arrived()
        if (request := self._request) is None:
            return 0.0 if has_advanced else self._pause
        self._serve(request)
        waited = began - request.since
        return 0.0 if has_advanced else min(max(waited / 100, _SHORTEST_PAUSE), self._pause)

    def _serve(self, request: Request) -> None:
        arrived = self.arrived
        if request.pinned is None and arrived is not None and request.accepts(arrived):
            pinned = self.subscription.pin()
            if pinned is not None and request.accepts(pinned[0]):
                request.pinned = request.pinned or Pinned(*pinned)
                request.answered.set()
