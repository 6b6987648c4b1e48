"""The futures that a handler's `async_save` can return."""

from shardkeep.orbax._futures import (
    ChainedFuture as ChainedFuture,
    CommitFutureAwaitingContractedSignals as CommitFutureAwaitingContractedSignals,
    Future as Future,
    NoopFuture as NoopFuture,
)
