"""An open checkpoint of any format, seen as Orbax sees a tree."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from shardkeep import _engine
from shardkeep._arguments import Location
from shardkeep._errors import CorruptError, MismatchError, NotFoundError, UnsupportedError
from shardkeep._load import opening
from shardkeep._load.stored import pair
from shardkeep._records import KeyRole, NodeKind, Role, UnreadableRole, View
from shardkeep._tree import dtypes, pytrees
from shardkeep.orbax import _paths
from shardkeep.orbax._paths import PathLike
from shardkeep.orbax._trees import flattening
from shardkeep.orbax._trees.flattening import Keys
from shardkeep.orbax._trees.shardings import SavedShardings

T = TypeVar("T")
STEP_FILE, TREE_FILE = "_CHECKPOINT_METADATA", "_METADATA"
# Before `_METADATA`, this file had the tree.
_OLD_TREE_FILE = "checkpoint"
_EMPTY: dict[NodeKind, Callable[[], Any]] = {NodeKind.DICT: dict, NodeKind.TUPLE: tuple}


class Subtree(NamedTuple):
    """A top-level key of a checkpoint in another format, which stands in for an item's folder."""

    path: PathLike
    at: str


Place: TypeAlias = PathLike | Subtree


class Kind(enum.Enum):
    ARRAY = enum.auto()
    NUMBER = enum.auto()
    # A string or a byte string.
    TEXT = enum.auto()
    # None, or a container without children.
    EMPTY = enum.auto()
    # What `sk.save` notes in place of a function. It reads as None.
    UNSTORED = enum.auto()


@dataclasses.dataclass(slots=True, eq=False)
class Leaf:
    """A stored node without children."""

    keys: Keys
    kind: Kind
    # The number of the stored array that holds it. Without one, it is `value`.
    array: int | None = None
    value: Any = None
    shape: tuple[int, ...] = ()
    dtype_name: str = ""
    role: Role | KeyRole | UnreadableRole = Role.ARRAY

    @property
    def name(self) -> str:
        """What Orbax stores it under."""
        return ".".join(map(str, self.keys))

    @property
    def has_data(self) -> bool:
        return self.kind not in (Kind.EMPTY, Kind.UNSTORED)

    @property
    def dtype(self) -> dtypes.DType:
        if isinstance(self.role, UnreadableRole):
            raise self.role.error(self.role.reason)
        if self.array is None:
            return np.asarray(self.value).dtype
        return dtypes.from_name(self.dtype_name)


class Container(NamedTuple):
    """A stored node with children."""

    is_list: bool
    length: int


class StoredTree:
    """Has dicts with string keys, and lists, whatever containers the format knows."""

    def __init__(self, source: _engine.Source, folder: _paths.Path) -> None:
        self.source, self.folder = source, folder
        self.is_orbax = source.format == "orbax"
        self.leaves: dict[Keys, Leaf] = {}
        self.containers: dict[Keys, Container] = {}
        self.shardings = SavedShardings(folder if self.is_orbax else None)
        self._add_nodes()

    @functools.cached_property
    def document(self) -> dict[str, Any]:
        """The fields of `_METADATA`, which the engine has found well formed."""
        return (_paths.read_json(self.folder / TREE_FILE) if self.is_orbax else None) or {}

    def find(self, paths: Sequence[Keys]) -> list[Leaf | None]:
        """The stored node at each of a target's paths. Other formats may match by name."""
        if self.is_orbax:
            return [self.leaves.get(path) for path in paths]
        stored = {flattening.as_text(keys): leaf for keys, leaf in self.leaves.items()}
        wanted = [flattening.as_text(path) for path in paths]
        pairs = pair(wanted, stored, by_name=self.source.matches_by_name)
        return [stored[pairs[path]] if path in pairs else None for path in wanted]

    def build(self, value_of: Callable[[Leaf], Any]) -> Any:
        """The tree in plain containers, with sorted keys as JAX has them."""
        if not self.containers:
            return value_of(self.leaves[()])
        built: dict[Keys, Any] = {
            keys: [None] * container.length if container.is_list else {}
            for keys, container in self.containers.items()
        }
        for keys in sorted([*self.containers, *self.leaves])[1:]:
            built[keys[:-1]][keys[-1]] = (
                built[keys] if keys in built else value_of(self.leaves[keys])
            )
        return built[()]

    def _add_nodes(self) -> None:
        arrays, entries = self.source.arrays(), self.source.tree()
        # The parent of each node that is yet to come, with the next one last.
        parents: list[tuple[Keys, bool]] = []
        if self.is_orbax and entries[0].kind not in pytrees.CONTAINERS:
            # The engine leaves out the dict in which `ArrayCheckpointHandler` keeps its array.
            for described in self.document.get("tree_metadata", {}).values():
                for key in described["key_metadata"][:1]:
                    self.containers[()] = Container(is_list=False, length=1)
                    parents, entries = [((), False)], [entries[0]._replace(key=key["key"])]
        for key, kind, content in entries:
            keys: Keys = ()
            if parents:
                above, is_list = parents.pop()
                keys = (*above, key if is_list else str(key))
            if keys and (keys in self.leaves or keys in self.containers):
                raise MismatchError(
                    f"{self.source.place}: two keys read as {pytrees.name(keys)} once they are"
                    " strings. Use `sk.load`, which tells them apart."
                )
            if kind is NodeKind.ARRAY:
                shape, dtype, role = arrays[content]
                self.leaves[keys] = Leaf(keys, _kind_of(role), content, None, shape, dtype, role)
            elif kind is NodeKind.PLACEHOLDER:
                self.leaves[keys] = Leaf(keys, Kind.UNSTORED)
            elif kind is NodeKind.VALUE:
                self.leaves[keys] = _inline(keys, content)
            elif content == 0:
                self.leaves[keys] = Leaf(keys, Kind.EMPTY, value=_EMPTY.get(kind, list)())
            else:
                self.containers[keys] = Container(kind is not NodeKind.DICT, content)
                parents += [(keys, kind is not NodeKind.DICT)] * content


def _kind_of(role: object) -> Kind:
    if role is Role.SCALAR:
        return Kind.NUMBER
    return Kind.TEXT if role is Role.TEXT or role is Role.BYTES else Kind.ARRAY


def _inline(keys: Keys, value: Any) -> Leaf:
    if value is None:
        return Leaf(keys, Kind.EMPTY)
    is_number = isinstance(value, int | float | complex)
    return Leaf(keys, Kind.NUMBER if is_number else Kind.TEXT, value=value)


def with_tree(place: Place, use: Callable[[StoredTree], T], at: str | None = None) -> T:
    """What `use` makes of the tree at `place`, once this process's own saves to it have ended."""
    path, at = place if isinstance(place, Subtree) else (place, at)
    where = _paths.location(path)
    return opening.from_one_save(where, lambda: _with_tree(where, use, at))


def _with_tree(where: Location, use: Callable[[StoredTree], T], at: str | None) -> T:
    names = _paths.names(where) or []
    has_tree = TREE_FILE in names or _OLD_TREE_FILE in names

    def refuse_step() -> None:
        items = ", ".join(_paths.subfolders(where))
        raise NotFoundError(
            _engine.printable(
                f"{where} holds no tree of its own. Pass the folder of an item: {items}"
            )
        )

    def open_tree(source: _engine.Source) -> T:
        if source.format == "orbax" and not has_tree:
            refuse_step()
        view = source if at is None else source.view(View(at, None, (), None))
        return use(StoredTree(view, _paths.as_path(where)))

    if STEP_FILE in names and not has_tree:
        refuse_step()
    return opening.read(where, open_tree)


def has_tree_items(path: PathLike) -> bool:
    """Such a folder is Orbax's. Its items may be sound even if it does not open as a whole."""
    folder = _paths.as_path(path)
    return any((folder / name / TREE_FILE).exists() for name in _paths.subfolders(folder))


def top_keys(path: PathLike) -> list[str] | None:
    """The keys that stand for items in a checkpoint of another format, or else None."""
    names = _paths.names(path) or []
    if STEP_FILE in names:
        return None
    try:
        source = _engine.Source(_paths.location(path))
    except (NotFoundError, UnsupportedError):
        return None
    except CorruptError:
        if has_tree_items(path):
            return None
        raise
    if source.format == "orbax":
        return None
    return [str(keys[0]) for keys, _, _ in pytrees.paths(source.tree()) if len(keys) == 1]
