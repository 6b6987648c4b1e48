"""An open checkpoint of any format, seen as Orbax sees a tree."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from shardkeep import _engine
from shardkeep._arguments import Location
from shardkeep._errors import CorruptError, MismatchError, NotFoundError, UnsupportedError
from shardkeep._load import opening
from shardkeep._load.pairing import pair
from shardkeep._load.stored import Listing, Node, StoredTree
from shardkeep._records import NodeKind, View
from shardkeep._tree import pytrees
from shardkeep._tree.pytrees import KeyPath
from shardkeep.orbax import _paths
from shardkeep.orbax._paths import PathLike
from shardkeep.orbax._trees import flattening
from shardkeep.orbax._trees.flattening import Keys
from shardkeep.orbax._trees.shardings import SavedShardings

T = TypeVar("T")
STEP_FILE = "_CHECKPOINT_METADATA"
TREE_FILE = "_METADATA"
# Before `_METADATA`, this file had the tree.
_OLD_TREE_FILE = "checkpoint"


class Subtree(NamedTuple):
    """A top-level key of a checkpoint in another format, which stands in for an item's folder."""

    path: PathLike
    at: str


TreeLocation: TypeAlias = PathLike | Subtree


class OrbaxTree(StoredTree):
    """All keys of its dicts are strings, and None and empty containers count as leaves."""

    def __init__(self, source: _engine.Source, folder: _paths.Path) -> None:
        self.folder = folder
        self.is_orbax = source.format == "orbax"
        self.shardings = SavedShardings(folder if self.is_orbax else None)
        super().__init__(source, _with_text_keys(self._listing(source), source.place))
        self.leaves = {path: node for path, node in self.nodes.items() if not node.children}
        self.containers = {path: node for path, node in self.nodes.items() if node.children}

    @functools.cached_property
    def document(self) -> dict[str, Any]:
        """The fields of `_METADATA`, which the engine has found well formed."""
        return (_paths.read_json(self.folder / TREE_FILE) if self.is_orbax else None) or {}

    def find_leaves(self, paths: Sequence[Keys]) -> list[Node | None]:
        """The stored leaf at each of a target's paths. Other formats may match by name."""
        if self.is_orbax:
            return [self.leaves.get(path) for path in paths]
        stored = {flattening.as_text(keys): leaf for keys, leaf in self.leaves.items()}
        wanted = [flattening.as_text(path) for path in paths]
        pairs = pair(wanted, stored, by_name=self.source.matches_by_name)
        return [stored[pairs[path]] if path in pairs else None for path in wanted]

    def map_leaves(self, value_of: Callable[[Node], Any]) -> Any:
        """The tree in lists and dicts, with sorted keys as JAX has them."""

        def container(node: Node, children: dict[Any, Any]) -> Any:
            if not children:
                return value_of(node)
            if is_list(node):
                return list(children.values())
            return {key: children[key] for key in sorted(children)}

        return self.build(value_of, container)

    def _listing(self, source: _engine.Source) -> Listing:
        entries = source.tree()
        _, kind, content = entries[0]
        if self.is_orbax and kind not in pytrees.CONTAINERS:
            # The engine leaves out the dict in which `ArrayCheckpointHandler` keeps its array.
            for described in self.document.get("tree_metadata", {}).values():
                for key in described["key_metadata"][:1]:
                    return [((), NodeKind.DICT, 1), ((key["key"],), kind, content)]
        return pytrees.paths(entries)


def _with_text_keys(listing: Listing, place: str) -> Listing:
    # For each container that is open, from the root down: its new path, and whether it is a dict.
    parents: list[tuple[KeyPath, bool]] = []
    seen = set()
    for path, kind, content in listing:
        del parents[len(path) :]
        if path:
            above, is_dict = parents[-1]
            path = (*above, str(path[-1]) if is_dict else path[-1])
        if path in seen:
            raise MismatchError(
                f"{place}: two keys read as {pytrees.name(path)} once they are strings. Use"
                " `sk.load`, which tells them apart."
            )
        seen.add(path)
        parents.append((path, kind is NodeKind.DICT))
        yield path, kind, content


def is_list(container: Node) -> bool:
    return container.kind is not NodeKind.DICT


def stored_name(leaf: Node) -> str:
    """The name under which Orbax stores a leaf's array and its sharding."""
    return ".".join(map(str, leaf.path))


def inline_value(leaf: Node) -> Any:
    """The value of a leaf that has no array. A function's placeholder reads as None."""
    return leaf.plain({}) if leaf.kind in pytrees.CONTAINERS else leaf.content


def with_tree(place: TreeLocation, use: Callable[[OrbaxTree], T]) -> T:
    """What `use` makes of the tree at `place`, once this process's own saves to it have ended."""
    path, at = place if isinstance(place, Subtree) else (place, None)
    where = _paths.location(path)
    return opening.from_one_save(where, lambda: _with_tree(where, use, at))


def _with_tree(where: Location, use: Callable[[OrbaxTree], T], at: str | None) -> T:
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
        return use(OrbaxTree(view, _paths.as_path(where)))

    if STEP_FILE in names and not has_tree:
        refuse_step()
    return opening.read(where, open_tree)


def if_it_opens(path: PathLike, read: Callable[[Location], T]) -> T | None:
    """What `read` makes of a checkpoint, or None if the folder does not open as one."""
    folder = _paths.as_path(path)
    try:
        return read(_paths.location(path))
    except (NotFoundError, UnsupportedError):
        return None
    except CorruptError:
        # Orbax's items may be sound even if their folder does not open as a whole.
        if any((folder / name / TREE_FILE).exists() for name in _paths.subfolders(folder)):
            return None
        raise


def top_keys(path: PathLike) -> list[str] | None:
    """The keys that stand for items in a checkpoint of another format, or else None."""
    if STEP_FILE in (_paths.names(path) or []):
        return None
    source = if_it_opens(path, _engine.Source)
    if source is None or source.format == "orbax":
        return None
    return [str(key) for key in StoredTree(source).root.children]
