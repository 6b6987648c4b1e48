"""What v1 finds at a path: named checkpointables, one bare tree, or another format."""

import dataclasses
from collections.abc import Iterable

from shardkeep import _engine
from shardkeep._errors import CheckpointError, NotFoundError, UnsupportedError
from shardkeep._load import opening
from shardkeep._load.stored import StoredTree
from shardkeep.orbax import _entries, _paths
from shardkeep.orbax._paths import Path, PathLike
from shardkeep.orbax._trees import describing
from shardkeep.orbax._trees.descriptions import StepMetadata
from shardkeep.orbax._trees.orbax_tree import STEP_FILE, TREE_FILE, Subtree, TreeLocation
from shardkeep.orbax.v1._context import Context
from shardkeep.orbax.v1._options import CheckpointLayout

STATE = "state"
AUTO = "AUTO"
INDICATOR_FILE = "orbax.checkpoint"
_RESERVED = frozenset({"metrics", AUTO, "_CHECKPOINT_DELETION"})


class InvalidLayoutError(CheckpointError, ValueError):
    """There is no finished checkpoint at the path, or it lacks the tree that is asked for."""


@dataclasses.dataclass(frozen=True)
class Found:
    """A finished checkpoint.

    Attributes:
        format: As `describe` names it.
        step: What Orbax recorded about it, or None if Orbax's markers are absent.
        names: Its checkpointables, each in a folder, or None if it has no such folders.
    """

    path: Path
    format: str
    step: StepMetadata | None = None
    names: list[str] | None = None

    def saved_by(self, name: str | None) -> str | None:
        """The name of the handler of a checkpointable, or of a bare tree."""
        handlers = self.step.item_handlers if self.step else None
        return handlers.get(name) if isinstance(handlers, dict) else handlers

    def tree_name(self, wanted: str | None) -> str | None:
        """The checkpointable that `load` means by `wanted`, or None for the whole."""
        if self.names is None:
            if wanted in (None, AUTO):
                return None
            if self.step is None and wanted in self.top_keys():
                return wanted
            raise InvalidLayoutError(
                f"{self.path} is one tree, with no {wanted!r}: leave out `checkpointable_name`"
            )
        if wanted == AUTO and STATE not in self.names:
            self.check_has_all_items()
        in_order = sorted(self.names, key=lambda name: name != STATE)
        trees = (name for name in in_order if (self.path / name / TREE_FILE).exists())
        if found := next((name for name in trees if wanted in (name, AUTO)), None):
            return found
        raise InvalidLayoutError(
            f"{self.path} has no tree for checkpointable_name={wanted!r}. It has {self.names}."
        )

    def top_keys(self) -> list[str]:
        """In a checkpoint without Orbax's markers, these stand for the checkpointables."""
        stored = opening.read(_paths.location(self.path), StoredTree)
        return [str(key) for key in stored.root.children]

    def subtree(self, key: str | None) -> TreeLocation:
        """One of `top_keys`, or for None the whole checkpoint."""
        return self.path if key is None else Subtree(self.path, key)

    def check_has_all_items(self) -> None:
        """For a caller that goes by what is there, and so would not miss what has yet to arrive."""
        if self.names is not None:
            _engine.check_orbax_items(_paths.location(self.path))

    def check_has_names(self) -> None:
        if self.step is not None and self.names is None:
            raise InvalidLayoutError(
                f"{self.path} is one tree, without named checkpointables: use `load` or `metadata`"
            )


def find(where: PathLike, context: Context) -> Found:
    path = _paths.as_path(where)
    try:
        found = opening.from_one_save(_paths.location(path), lambda: _identify(path))
    except (FileNotFoundError, ValueError) as error:
        raise InvalidLayoutError(str(error)) from error
    wants_safetensors = context.checkpoint_layout is CheckpointLayout.SAFETENSORS
    if wants_safetensors and found.format != "safetensors":
        raise InvalidLayoutError(f"the format of {path} is {found.format}, and not safetensors")
    return found


def _identify(path: Path) -> Found:
    _entries.check_finished(path)
    inside = _paths.names(path) or []
    if STEP_FILE not in inside and TREE_FILE not in inside:
        try:
            return Found(path, opening.read(_paths.location(path), lambda source: source.format))
        except UnsupportedError as error:
            raise NotFoundError(str(error)) from None
    step = describing.read_step(path) if STEP_FILE in inside else StepMetadata()
    if TREE_FILE in inside or isinstance(step.item_handlers, str):
        return Found(path, "orbax", step)
    folders = set(_paths.subfolders(path))
    return Found(path, "orbax", step, sorted(folders - _RESERVED))


def is_orbax_checkpoint(path: PathLike) -> bool:
    """Says whether a finished checkpoint of Orbax's, of v0 or of v1, is at a path.

    Args:
        path: A folder, or a bucket's URL.

    Returns:
        False also for a folder of steps, and for the folder of one checkpointable.
    """
    try:
        found = find(path, Context())
    except InvalidLayoutError:
        return False
    return found.format == "orbax" and not (found.path.parent / STEP_FILE).exists()


def check_names(names: Iterable[object]) -> None:
    for name in names:
        if name in _RESERVED:
            raise ValueError(f"{name!r} is reserved, and cannot be the name of a checkpointable")
        if not isinstance(name, str) or name in ("", ".", "..") or "/" in name:
            raise ValueError(f"a checkpointable's name is that of a folder, so not {name!r}")


def check_tree_name(name: str | None) -> None:
    if name not in (None, AUTO):
        check_names([name])
