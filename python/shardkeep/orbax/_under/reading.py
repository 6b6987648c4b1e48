"""Has the engine read the arrays of one tree. Orbax still matches and transforms the trees."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from shardkeep._devices import platforms
from shardkeep._display import activity
from shardkeep._errors import CorruptError, NotFoundError, UnsupportedError
from shardkeep._load.stored import Node
from shardkeep.orbax._trees import orbax_tree, reading
from shardkeep.orbax._trees.leaf_args import ArrayRestoreArgs, RestoreArgs, is_key
from shardkeep.orbax._trees.orbax_tree import OrbaxTree
from shardkeep.orbax._under import calls, declining, internals
from shardkeep.orbax._under.internals import CallOptions


class TreeReader:
    """Orbax asks for a tree's leaves in batches, one for each type. They share the open tree."""

    def __init__(self, stored: OrbaxTree, batches: Sequence[Any], began: float) -> None:
        self._stored = stored
        self._leaves: dict[str, Node] = {
            orbax_tree.stored_name(leaf): leaf for leaf in stored.leaves.values() if leaf.has_data
        }
        self._is_of_v1 = internals.is_of_v1(batches)
        self._unread = internals.count_arrays(batches)
        self._nbytes = 0
        self._began = began

    @staticmethod
    def open(batches: Sequence[Any]) -> "TreeReader | None":
        """None if Orbax is to read the tree."""
        began = time.perf_counter()
        reason = internals.obstacle_to_restore(batches)
        if not reason and not internals.count_arrays(batches):
            return None
        folder = batches[0].infos[0].parent_dir
        if not reason and platforms.are_remote(jax.devices()):
            reason = "its devices are on other hosts, as under Pathways"
        reason = reason or calls.obstacle(folder, CallOptions(None, {jax.process_index()}))
        try:
            if not reason:
                return orbax_tree.with_tree(folder, lambda tree: TreeReader(tree, batches, began))
        except (NotFoundError, UnsupportedError) as error:
            reason = str(error).rstrip(".")
        except CorruptError as error:
            # Where each array is a folder, users remove some, and Orbax still restores the others.
            if batches[0].infos[0].is_ocdbt_checkpoint:
                raise
            reason = str(error).rstrip(".")
        declining.decline("restore", reason)
        return None

    def read(
        self,
        infos: Sequence[Any],
        args: Sequence[Any] | None,
        convert: Callable[[Any], RestoreArgs],
    ) -> list[Any] | None:
        """The values of one batch, given Orbax's `ParamInfo`s. None if Orbax is to read them."""
        if reason := self._obstacle(infos):
            declining.decline("restore", reason)
            return None
        requests = [
            (self._leaves[info.name], convert(given))
            for info, given in zip(infos, args or [reading.AS_SAVED] * len(infos), strict=True)
        ]
        limit = internals.read_limit(infos[0])
        values, nbytes = reading.read_part(self._stored, requests, limit)
        self._nbytes += nbytes
        self._unread -= len(infos)
        if self._unread == 0:
            seconds = time.perf_counter() - self._began
            place = self._stored.place
            activity.record("restore", place, self._nbytes, seconds=seconds, stall=seconds)
        return values

    def _obstacle(self, infos: Sequence[Any]) -> str | None:
        if not all(info.name in self._leaves for info in infos):
            return "it asks for arrays that the tree's metadata does not list"
        # Only in v1 is that the program's wish. v0 sets it for every restore with transforms.
        may_lack_chunks = self._is_of_v1 and not infos[0].raise_array_data_missing_error
        if may_lack_chunks and self._stored.document.get("store_array_data_equal_to_fill_value"):
            return "it has raise_array_data_missing_error=False"
        return None


def as_jax(given: Any) -> RestoreArgs:
    """Our arguments for what Orbax's `ArrayHandler` makes of `given`."""
    if not hasattr(given, "sharding"):
        return ArrayRestoreArgs(dtype=given.dtype)
    sharding = given.sharding
    return ArrayRestoreArgs(
        dtype=given.dtype,
        mesh=given.mesh,
        mesh_axes=given.mesh_axes,
        sharding=sharding.to_jax_sharding() if hasattr(sharding, "to_jax_sharding") else sharding,
        global_shape=given.global_shape,
        strict=given.strict,
    )


def as_numpy(given: Any) -> RestoreArgs:
    return RestoreArgs(np.ndarray, given.dtype)


def as_number(given: Any) -> RestoreArgs:
    return RestoreArgs(given.restore_type or "scalar", given.dtype)


def without_keys(array: Any) -> Any:
    return jax.random.key_data(array) if is_key(array.dtype) else array
