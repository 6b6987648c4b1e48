"""A drop-in for `jax.experimental.array_serialization.serialization` that needs no TensorStore.

Each reads what the other wrote: zarr arrays, in folders or in an OCDBT database.
"""

import functools
from typing import Any

from numpy.typing import NDArray

from shardkeep._devices import downloads
from shardkeep._errors import releasing_on_error
from shardkeep.serialization import _metadata, _reading, _specs, _transactions, _writing
from shardkeep.serialization._capture import capture as _capture_arrays
from shardkeep.serialization._manager import (
    AsyncManager,
    GlobalAsyncCheckpointManager,
    GlobalAsyncCheckpointManagerBase,
)
from shardkeep.serialization._reading import async_deserialize, run_deserialization
from shardkeep.serialization._specs import get_tensorstore_spec, is_remote_storage
from shardkeep.serialization._writing import BarrierTimeoutError

__all__ = [
    "TS_CONTEXT",
    "AsyncManager",
    "BarrierTimeoutError",
    "GlobalAsyncCheckpointManager",
    "GlobalAsyncCheckpointManagerBase",
    "async_deserialize",
    "async_serialize",
    "get_tensorstore_spec",
    "is_remote_storage",
    "run_deserialization",
    "run_serialization",
    "transfer_shard_to_host",
]

# JAX exports a TensorStore context. Where one is expected, None stands for TensorStore's default.
TS_CONTEXT = None
# Private names of JAX's module that programs use.
_DEFAULT_DRIVER = _specs.DEFAULT_DRIVER
_LimitInFlightBytes = _reading.LimitInFlightBytes
_get_metadata = functools.partial(_metadata.as_jax_would, version=2)
_spec_has_metadata = _specs.spec_has_metadata

_TIMEOUT_SECONDS = 300


@releasing_on_error
def run_serialization(arrays: Any, tensorstore_specs: Any) -> None:
    """Writes each array where its spec says, and returns once all processes' data is durable.

    Args:
        arrays: The `jax.Array`s.
        tensorstore_specs: A spec for each: a dict, or an object with `to_json()`.

    Raises:
        MismatchError: A spec does not fit its array, or the array that is already there.
        UnsupportedError: A spec or a dtype asks for something that cannot be written.
        StorageError: The storage failed.
        BarrierTimeoutError: Another process died, or did not finish its part in time.
        PeerError: Another process failed.

    Example:
        ```python
        specs = [get_tensorstore_spec("/data/run/kernel")]
        run_serialization([kernel], specs)
        (restored,) = run_deserialization([kernel.sharding], specs)
        ```
    """
    job = _writing.WriteJob(_TIMEOUT_SECONDS, (arrays, tensorstore_specs))
    job.run(background=False).result()


async def async_serialize(
    arr_inp: Any,
    tensorstore_spec: Any,
    commit_future: list[Any] | None = None,
    context: Any = None,
    chunk_layout: Any = None,
    primary_host: int | None = None,
    replica_id: int = 0,
    transaction: Any = None,
) -> None:
    """Writes this process's shards of one array, and waits for no other process.

    Args:
        arr_inp: The `jax.Array`.
        tensorstore_spec: A dict, or an object with `to_json()`.
        commit_future: A list that gets a future of the write. With it, this returns as soon as
            the array may be donated or deleted.
        context: Tunes TensorStore, and changes nothing here.
        chunk_layout: Unused. If the spec sets no chunks, each shard becomes one.
        primary_host: The one process that writes the metadata. By default each does.
        replica_id: Which of each shard's replicas is written.
        transaction: A `tensorstore.Transaction`. The array is written when it commits.

    Raises:
        MismatchError: A spec does not fit its array, or the array that is already there.
        UnsupportedError: A spec or a dtype asks for something that cannot be written.
        StorageError: The storage failed. With `commit_future`, the future raises this.
    """
    writes = _capture_arrays([arr_inp], [tensorstore_spec], primary_host, replica_id)
    if transaction is None:
        commit = _writing.submit(writes)
    else:
        _transactions.join(transaction, None).add(lambda: writes)
        # As in TensorStore, a write is done once its transaction has it.
        commit = _writing.Commit()
        commit.set_result(None)
    if commit_future is None:
        await commit
    else:
        commit_future.append(commit)


async def transfer_shard_to_host(shard: Any) -> NDArray[Any]:
    """Brings one shard to host memory.

    Args:
        shard: One of an array's `addressable_shards`.

    Returns:
        Its elements. On the CPU they are not copied.
    """
    (elements,) = downloads.to_host([shard.data], pins=False)
    return elements
