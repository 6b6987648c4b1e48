"""The futures that a handler's `async_save` can return."""

from shardkeep.orbax._futures import (
    ChainedFuture,
    CommitFutureAwaitingContractedSignals,
    Future,
    NoopFuture,
)
from shardkeep.orbax._uncovered import uncovered

__all__ = [
    "ChainedFuture",
    "CommitFutureAwaitingContractedSignals",
    "Future",
    "NoopFuture",
]

__getattr__ = uncovered(__name__)
