"""What a checkpoint in Orbax's format is made of, and the options of its save."""

import dataclasses
import enum
import json
import pathlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from shardkeep._errors import UnsupportedError
from shardkeep._save.destination import CommonOptions
from shardkeep._tree.pytrees import KeyPath, is_storable_key

# The engine reads JSON up to 127 deep. The file takes one level, and a NaN one more.
_DEEPEST_METADATA = 125


@dataclasses.dataclass(frozen=True)
class LeafOptions:
    """How to store one array: its dtype, a bound on its chunks, and the axes to cut first."""

    dtype: Any = None
    chunk_byte_size: int | None = None
    shard_axes: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class TreeItem:
    """A pytree, which the engine writes. In every item, `handler` is Orbax's name of a class."""

    tree: Any
    handler: str
    # Called with the key path of each array or number.
    leaf_options: Callable[[KeyPath], LeafOptions | None] | None = None
    use_compression: bool = True
    custom_metadata: Any = None
    # Whether to write a tree without keys, and not to refuse it.
    allows_empty: bool = False
    # Zarr 2 has checksums only with compression.
    use_zarr3: bool = True
    # The size at which a data file ends. No chunk is larger.
    data_file_size: int | None = None
    # Whether to note the shards' shapes, and which arrays are PRNG keys.
    has_array_metadata: bool = True


@dataclasses.dataclass(frozen=True)
class FilesItem:
    """Small files by name, of which the primary's are written."""

    files: Mapping[str, bytes]
    handler: str


@dataclasses.dataclass(frozen=True)
class HandlerItem:
    """Files that a user's code writes into a local folder.

    Every process calls `save` in the caller's thread, and then, in the job's thread, whatever that
    returned. Once all have, the primary calls `finalize`.
    """

    save: Callable[[pathlib.Path], Iterable[Callable[[], object]] | None]
    handler: str
    finalize: Callable[[pathlib.Path], None] | None = None


Item: TypeAlias = TreeItem | FilesItem | HandlerItem


class Replace(enum.StrEnum):
    """What a save may replace at its path. Users' files stay, unless it is everything."""

    NOTHING = enum.auto()
    # What a save or a deletion has left unfinished.
    UNFINISHED = enum.auto()
    # That, or a checkpoint.
    CHECKPOINT = enum.auto()
    EVERYTHING = enum.auto()

    @staticmethod
    def if_forced(force: bool) -> "Replace":
        """What Orbax's `force` and `overwrite` mean outside a run."""
        return Replace.EVERYTHING if force else Replace.NOTHING


@dataclasses.dataclass(frozen=True, kw_only=True)
class OrbaxOptions(CommonOptions):
    """The options of a whole checkpoint."""

    replace: Replace = Replace.NOTHING
    # JSON values for `_CHECKPOINT_METADATA`.
    custom_metadata: Mapping[str, Any] | None = None
    # More files for the checkpoint's own folder.
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    # The permissions of the checkpoint's folder, and of its items' folders.
    mode: int | None = None
    # Whether to write one item in place, with no commit, because another save will commit it.
    part_of_save: bool = False
    # A bound on the engine's buffers, in place of half of `memory_limit`.
    buffer_limit: int | None = None
    # The primary calls this once it has committed. If it raises, the save does, in all processes.
    on_commit: Callable[[], None] | None = None


def metadata_json(custom_metadata: Any) -> str:
    """Refuses what would keep the checkpoint from opening, although `json` can write it."""
    # For metadata that is not JSON, Orbax raises the error of `json` itself.
    text = json.dumps(custom_metadata)
    level = [json.loads(text)]
    for _ in range(_DEEPEST_METADATA + 1):
        if not all(is_storable_key(node) for node in level if isinstance(node, str)):
            raise UnsupportedError("custom_metadata has a string that is not valid Unicode")
        containers = [node for node in level if isinstance(node, dict | list)]
        if not containers:
            return text
        level = [key_or_item for node in containers for key_or_item in node]
        level += [value for node in containers if isinstance(node, dict) for value in node.values()]
    raise UnsupportedError(f"custom_metadata is nested more than {_DEEPEST_METADATA} deep")
