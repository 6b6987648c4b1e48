"""Takes pytrees apart and puts them together, with or without JAX.

`jax.tree.flatten` would not do: it sorts dicts, fails on keys of mixed types, and needs JAX.
"""

import collections
import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from shardkeep import _engine
from shardkeep._errors import UnsupportedError
from shardkeep._records import Entry, NodeKind

T = TypeVar("T")
KeyPath: TypeAlias = tuple[Any, ...]

CONTAINERS = frozenset({NodeKind.DICT, NodeKind.LIST, NodeKind.TUPLE, NodeKind.PER_PROCESS})
_NEVER_NODES = frozenset({np.ndarray, type(None), bool, int, float, complex, str, bytes})
_ORDINARY = _NEVER_NODES | {dict, list, tuple}
# A tree with more nodes than this is measured before any more of it is taken apart.
_LARGE_TREE = 50_000
_MAX_NODES = 1 << 22
# Gives what takes the place of the node at a path.
Substitute: TypeAlias = Callable[[KeyPath, Any], Any]


@dataclasses.dataclass
class PerProcess(Generic[T]):
    """Marks a subtree of which each process has its own, such as a data loader's position.

    Attributes:
        value: This process's subtree.

    Example:
        ```python
        sk.save(path, {"params": params, "data": sk.PerProcess({"position": 1200})})
        ```
    """

    value: T


class Branch(NamedTuple):
    """One level of a tree."""

    kind: NodeKind
    keys: Sequence[Any]
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]
    # The container or the object that was taken apart.
    itself: Any
    # For a class that is registered with JAX: its `PyTreeDef`, one level deep.
    structure: Any = None
    # Whether such a class gives its children only positions.
    lacks_keys: bool = False

    @property
    def static(self) -> Any:
        """What a registered class keeps in its structure, and not in its children."""
        return None if self.structure is None else self.structure.node_data()[1]


def leaf_name(keys: Iterable[Any]) -> str:
    """A leaf's name as a checkpoint has it. A key that no checkpoint can hold counts as text."""
    return _engine.leaf_name([key if is_storable_key(key) else str(key) for key in keys])


def name(path: KeyPath) -> str:
    """A leaf's name, fit for a message."""
    keys = [key if is_storable_key(key) else ascii(key) for key in path]
    return _engine.printable(_engine.leaf_name(keys)) if path else "(the whole tree)"


def is_jax_array(leaf: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(leaf, jax.Array)


def is_abstract(leaf: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(leaf, jax.ShapeDtypeStruct)


def _is_jax_leaf(node: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and (type(node) is jax.ShapeDtypeStruct or isinstance(node, jax.Array))


def is_array(leaf: object) -> bool:
    """Whether `leaf` is an array of NumPy or JAX, or an abstract one."""
    has_both = hasattr(leaf, "shape") and hasattr(leaf, "dtype")
    return has_both and not isinstance(leaf, str | bytes | type)


def open_node(node: Any) -> Branch | None:
    """The top level of `node`, or None if it is a leaf."""
    kind = type(node)
    if kind is dict:
        return Branch(
            NodeKind.DICT, list(node), list(node.values()), lambda new: _paired(node, new), node
        )
    if kind is list or kind is tuple:
        return Branch(
            NodeKind.LIST if kind is list else NodeKind.TUPLE, range(len(node)), node, kind, node
        )
    if kind in _NEVER_NODES or _is_jax_leaf(node):
        return None
    if kind is PerProcess:
        return Branch(NodeKind.PER_PROCESS, [0], [node.value], lambda new: PerProcess(new[0]), node)
    if kind not in (collections.OrderedDict, collections.defaultdict) and (
        registered := _open_registered(node)
    ):
        return registered
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return Branch(NodeKind.DICT, node._fields, node, lambda new: kind(*new), node)
    if isinstance(node, dict):
        return _open_copyable(node, list(node), list(node.values()), kind.__setitem__)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
        return _open_copyable(node, fields, [getattr(node, f) for f in fields], object.__setattr__)
    return None


def _paired(keys: Any, values: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _open_copyable(
    node: Any, keys: list[Any], children: list[Any], assign: Callable[[Any, Any, Any], None]
) -> Branch:
    def rebuild(new: list[Any]) -> Any:
        result = copy.copy(node)
        for key, child in zip(keys, new, strict=True):
            assign(result, key, child)
        return result

    return Branch(NodeKind.DICT, keys, children, rebuild, node)


def is_registered(node: object) -> bool:
    """Whether JAX knows how to take `node` apart."""
    jax = sys.modules.get("jax")
    return jax is not None and not jax.tree_util.all_leaves([node])


def is_ordinary(node: object) -> bool:
    """A quick test for the containers and leaves that most trees are made of."""
    return type(node) in _ORDINARY or _is_jax_leaf(node)


def _open_registered(node: Any) -> Branch | None:
    if not is_registered(node):
        return None
    tree_util = sys.modules["jax"].tree_util
    pairs, structure = tree_util.tree_flatten_with_path(node, is_leaf=lambda x: x is not node)
    keys = [plain_key(path[0]) for path, _ in pairs]
    children = [child for _, child in pairs]
    lacks_keys = bool(pairs) and isinstance(pairs[0][0][0], tree_util.FlattenedIndexKey)
    return Branch(NodeKind.DICT, keys, children, structure.unflatten, node, structure, lacks_keys)


def plain_key(entry: Any) -> Any:
    for attribute in ("key", "name", "idx"):
        if hasattr(entry, attribute):
            return getattr(entry, attribute)
    return entry if isinstance(entry, int) else str(entry)


def is_storable_key(key: object) -> bool:
    if isinstance(key, str):
        return key.isascii() or not any("\ud800" <= c <= "\udfff" for c in key)
    if isinstance(key, tuple):
        return all(map(is_storable_key, key))
    return key is None or isinstance(key, int | float | complex | bytes | np.integer)


def check_size(tree: Any) -> None:
    """Raises if `tree` has too many nodes. It counts each level before it lists that level.

    Only containers and JAX's nodes are opened, so the count may be too low but never too high.
    """
    level = [tree]
    count = 1
    for _ in range(_engine.MAX_DEPTH):
        below: list[Any] = []
        for node in level:
            kind = type(node)
            if kind is list or kind is tuple:
                children = node
            elif kind is dict:
                children = node.values()
            elif kind not in _NEVER_NODES and (kind is PerProcess or is_registered(node)):
                children = branch.children if (branch := open_node(node)) else ()
            else:
                continue
            count += len(children)
            if count > _MAX_NODES:
                raise _too_many_nodes()
            below += children
        if not below:
            return
        level = below


def _too_many_nodes() -> UnsupportedError:
    return UnsupportedError(
        f"the tree has more than {_MAX_NODES} nodes, or contains itself. Each leaf and each"
        " container counts, as often as the tree holds it. Put long lists of numbers in arrays."
    )


class Flattened:
    """A tree as a list of nodes, parents first, from which a tree of the same form can be built."""

    def __init__(
        self, tree: Any, substitute: Substitute | None = None, *, any_keys: bool = False
    ) -> None:
        """`substitute` sees each node before it is taken apart. `any_keys` allows keys that our own
        format cannot store.
        """
        # Each node's key path, and the node: a `Branch`, or a leaf.
        self.nodes: list[tuple[KeyPath, Any]] = []
        self._tree = tree
        self._any_keys = any_keys
        self._add((), tree, substitute)

    def _add(self, path: KeyPath, node: Any, substitute: Substitute | None) -> None:
        if len(path) > _engine.MAX_DEPTH:
            raise UnsupportedError(
                f"{name(path[:5])}/... is nested more than {_engine.MAX_DEPTH} deep,"
                " or contains itself"
            )
        if len(self.nodes) == _LARGE_TREE:
            check_size(self._tree)
        elif len(self.nodes) == _MAX_NODES:
            raise _too_many_nodes()
        if substitute is not None:
            node = substitute(path, node)
        branch = open_node(node)
        self.nodes.append((path, node if branch is None else branch))
        if branch is not None:
            for key, child in zip(branch.keys, branch.children, strict=True):
                if not (self._any_keys or is_storable_key(key)):
                    raise UnsupportedError(
                        f"{name(path)} has the key {key!a}. Keys can be strings, numbers, bytes,"
                        " None, and tuples of those."
                    )
                self._add((*path, key), child, substitute)

    def entries(self, store_leaf: Callable[[KeyPath, Any], tuple[NodeKind, Any]]) -> list[Entry]:
        """The engine's form of the tree. `store_leaf` gives each leaf's kind and content."""
        entries = []
        for path, node in self.nodes:
            is_branch = type(node) is Branch
            kind, content = (node.kind, len(node.keys)) if is_branch else store_leaf(path, node)
            entries.append(Entry(path[-1] if path else None, kind, content))
        return entries

    def leaves(self) -> list[tuple[KeyPath, Any]]:
        return [(path, node) for path, node in self.nodes if type(node) is not Branch]

    def rebuild(
        self,
        leaves: Iterator[Any],
        substitute: Substitute | None = None,
        ties: Mapping[KeyPath, KeyPath] | None = None,
    ) -> Any:
        """The same containers around other leaves. `substitute` sees each node once it is built.

        Each path in `ties` gets the very node that was built for the earlier path that it names.
        """
        if ties:
            substitute = _tying(ties, substitute)
        return _rebuild(iter(self.nodes), leaves, substitute)


def _tying(ties: Mapping[KeyPath, KeyPath], substitute: Substitute | None) -> Substitute:
    originals: dict[KeyPath, Any] = dict.fromkeys(ties.values())

    def tie(path: KeyPath, built: Any) -> Any:
        if path in ties:
            return originals[ties[path]]
        if substitute is not None:
            built = substitute(path, built)
        if path in originals:
            originals[path] = built
        return built

    return tie


def _rebuild(
    nodes: Iterator[tuple[KeyPath, Any]], leaves: Iterator[Any], substitute: Substitute | None
) -> Any:
    path, node = next(nodes)
    if type(node) is Branch:
        built = node.rebuild([_rebuild(nodes, leaves, substitute) for _ in node.keys])
    else:
        built = next(leaves)
    return built if substitute is None else substitute(path, built)


def paths(entries: Sequence[Entry]) -> Iterator[tuple[KeyPath, NodeKind, Any]]:
    """Each entry, with its whole key path in place of its key."""
    open_parents: list[KeyPath] = []
    for key, kind, content in entries:
        path = (*open_parents.pop(), key) if open_parents else ()
        if kind in CONTAINERS:
            open_parents.extend([path] * content)
        yield path, kind, content


def build_plain(entries: Sequence[Entry], array: Callable[[int], Any]) -> Any:
    """The tree of dicts, lists and tuples that `entries` describe. `array` gives each array."""
    return _build_plain(iter(entries), array)[1]


def _build_plain(entries: Iterator[Entry], array: Callable[[int], Any]) -> tuple[Any, Any]:
    key, kind, content = next(entries)
    if kind not in CONTAINERS:
        return key, array(content) if kind is NodeKind.ARRAY else content
    children = [_build_plain(entries, array) for _ in range(content)]
    if kind is NodeKind.DICT:
        return key, dict(children)
    values = [child for _, child in children]
    return key, tuple(values) if kind is NodeKind.TUPLE else values


def per_process_paths(flat: Flattened) -> set[KeyPath]:
    found: set[KeyPath] = set()
    for path, node in flat.nodes:
        if type(node) is Branch and node.kind is NodeKind.PER_PROCESS:
            if is_under(path, found):
                raise UnsupportedError(f"{name(path)} is a PerProcess inside a PerProcess")
            found.add(path)
    return found


def is_under(path: KeyPath, parents: Set[KeyPath]) -> bool:
    return bool(parents) and any(path[:depth] in parents for depth in range(len(path) + 1))
