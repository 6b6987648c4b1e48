"""The arguments of the built-in handlers. `builtin` ties each class to its handler."""

import dataclasses
from typing import Any

from shardkeep._errors import MismatchError
from shardkeep.orbax._registry import CheckpointArgs
from shardkeep.orbax._trees.descriptions import TreeMetadata, bare
from shardkeep.orbax._trees.leaf_args import RestoreArgs, SaveArgs


def _check_is_data(item: Any) -> None:
    if isinstance(item, TreeMetadata):
        raise MismatchError("a TreeMetadata only describes a tree, and cannot be saved")


@dataclasses.dataclass
class PyTreeSave(CheckpointArgs):
    """A tree of arrays, numbers and strings to save.

    Attributes:
        item: The tree.
        save_args: A tree of the same form, with a `SaveArgs` for each leaf.
        ocdbt_target_data_file_size: The size at which a data file ends. No chunk is larger.
        custom_metadata: JSON to keep with the tree.
    """

    item: Any
    save_args: Any = None
    ocdbt_target_data_file_size: int | None = None
    custom_metadata: Any = None

    def __post_init__(self) -> None:
        _check_is_data(self.item)


@dataclasses.dataclass
class PyTreeRestore(CheckpointArgs):
    """How to restore a tree.

    Attributes:
        item: A tree with the containers that the result should have. Its leaves can be anything.
        restore_args: A tree of the same form, with a `RestoreArgs` for each leaf.
        transforms: A tree of `Transform`s. With it, `item` may differ from the checkpoint at will.
        transforms_default_to_original: A leaf without a transform is read, if it is stored.
        legacy_transform_fn: Is refused.
        partial_restore: Skip stored leaves that `item` lacks, and keep those that only it has.
    """

    item: Any = None
    restore_args: Any = None
    transforms: Any = None
    transforms_default_to_original: bool = True
    legacy_transform_fn: Any = None
    partial_restore: bool = False

    def __post_init__(self) -> None:
        self.item = bare(self.item)
        self.restore_args = bare(self.restore_args)
        self.transforms = bare(self.transforms)


@dataclasses.dataclass
class StandardSave(CheckpointArgs):
    """A tree of arrays and numbers to save. The fields are those of `PyTreeSave`."""

    item: Any
    save_args: Any = None
    custom_metadata: Any = None

    def __post_init__(self) -> None:
        _check_is_data(self.item)


@dataclasses.dataclass
class StandardRestore(CheckpointArgs):
    """How to restore a tree of arrays and numbers.

    Attributes:
        item: The target, whose leaves give the result's types, dtypes, shapes and shardings.
        strict: If False, arrays are padded with zeros or cropped to the target's shapes.
        support_layout: Give arrays the target's layouts too.
        fallback_sharding: For arrays with no sharding in the target, if this job lacks the devices
            that they were saved on.
    """

    item: Any = None
    strict: bool = True
    support_layout: bool = False
    fallback_sharding: Any = None

    def __post_init__(self) -> None:
        self.item = bare(self.item)


@dataclasses.dataclass
class JsonSave(CheckpointArgs):
    """A value to save as JSON."""

    item: Any


@dataclasses.dataclass
class JsonRestore(CheckpointArgs):
    """Asks for an item as JSON. `item` has no effect, as in Orbax."""

    item: Any = None


@dataclasses.dataclass
class ArraySave(CheckpointArgs):
    """One array or number to save."""

    item: Any
    save_args: SaveArgs | None = None


@dataclasses.dataclass
class ArrayRestore(CheckpointArgs):
    """How to restore one array or number."""

    item: Any = None
    restore_args: RestoreArgs | None = None
