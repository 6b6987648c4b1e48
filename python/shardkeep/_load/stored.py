"""`StoredTree`: the index of an open checkpoint, in which every reader looks up its nodes."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardkeep import _engine
from shardkeep._distributed.group import ProcessGroup
from shardkeep._records import KeyRole, NodeKind, Role, UnreadableRole
from shardkeep._tree import dtypes, pytrees
from shardkeep._tree.leaves import from_data
from shardkeep._tree.pytrees import KeyPath

# The path, the kind and the content of each node of a tree, with parents before their children.
Listing: TypeAlias = Iterable[tuple[KeyPath, NodeKind, Any]]


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    """A container or a leaf of a checkpoint."""

    path: KeyPath
    kind: NodeKind
    # An array's number, a value that is stored in the tree itself, or a container's length.
    content: Any
    # These three describe an array.
    shape: tuple[int, ...] = ()
    dtype_name: str = ""
    role: Role | KeyRole | UnreadableRole = Role.ARRAY
    children: dict[Any, "Node"] = dataclasses.field(default_factory=dict)

    @property
    def is_array(self) -> bool:
        return self.kind is NodeKind.ARRAY

    @property
    def has_data(self) -> bool:
        """False for None, for containers, and for the placeholder of a function."""
        return self.is_array or (self.kind is NodeKind.VALUE and self.content is not None)

    @property
    def is_text(self) -> bool:
        """Whether it is a string or a byte string. A long one is stored as an array."""
        return self.role in (Role.TEXT, Role.BYTES) or isinstance(self.content, str | bytes | tuple)

    @property
    def is_numeric_array(self) -> bool:
        """Whether it was saved as an array, and not as a string or a number."""
        return self.is_array and self.role not in (Role.TEXT, Role.BYTES, Role.SCALAR)

    @property
    def dtype(self) -> dtypes.DType:
        if self.is_array:
            return dtypes.from_name(self.dtype_name)
        return np.asarray(self.content).dtype

    def as_saved(self, data: NDArray[Any]) -> Any:
        """The string, scalar or NumPy array that was saved, given the elements of its array."""
        assert not isinstance(self.role, UnreadableRole)
        return from_data(data, self.role)

    def child(self, key: Any) -> "Node | None":
        """It also tries `key` as a string, since other formats store numeric keys as strings."""
        return self.children.get(key) or self.children.get(str(key))

    def plain(self, children: dict[Any, Any]) -> Any:
        """The dict, list or tuple that this container stands for, with these children."""
        if self.kind is NodeKind.DICT:
            return children
        return tuple(children.values()) if self.kind is NodeKind.TUPLE else list(children.values())


class StoredTree:
    """The nodes of `source`, as it lists them or else as `listing` rearranges them."""

    def __init__(self, source: _engine.Source, listing: Listing | None = None) -> None:
        self.source = source
        self.place = source.place
        # By path, with parents before their children.
        self.nodes: dict[KeyPath, Node] = {}
        arrays = source.arrays()
        for path, kind, content in pytrees.paths(source.tree()) if listing is None else listing:
            if kind is NodeKind.ARRAY:
                node = Node(path, kind, content, *arrays[content])
            else:
                node = Node(path, kind, content)
            self.nodes[path] = node
            if path:
                self.nodes[path[:-1]].children[path[-1]] = node
        self.root = self.nodes[()]

    def with_data(self) -> Iterator[Node]:
        return (node for node in self.nodes.values() if node.has_data)

    def find(self, path: KeyPath) -> Node | None:
        node: Node | None = self.root
        for key in path:
            node = node and node.child(key)
        return node

    def check_readable(self, node: Node) -> None:
        """Raises for the stand-in for an array of another format that cannot be read."""
        if isinstance(node.role, UnreadableRole):
            raise node.role.error(f"{self.place}: {node.role.reason}\n  {node.role.advice}")

    def for_process(self, private: Set[KeyPath], group: ProcessGroup) -> "StoredTree":
        """The tree with only this process's part under each `private` path, at index 0.

        Nothing is left under a path that was not saved as a `PerProcess` by as many processes.
        """

        def own_nodes(node: Node, path: KeyPath) -> Listing:
            yield path, node.kind, node.content
            if path not in private:
                for key, child in node.children.items():
                    yield from own_nodes(child, (*path, key))
            elif node.kind is NodeKind.PER_PROCESS and node.content == group.size:
                yield from own_nodes(node.children[group.position], (*path, 0))

        return StoredTree(self.source, own_nodes(self.root, ())) if private else self

    def build(
        self,
        leaf: Callable[[Node], Any],
        container: Callable[[Node, dict[Any, Any]], Any] = Node.plain,
    ) -> Any:
        """A tree of this form, made of what the two functions return for its nodes."""
        return _build(self.root, leaf, container)

    def abstract(self, floats: dtypes.DType | None) -> Any:
        """What a load with `dtype=floats` would put on devices, with None for all else."""
        import jax

        def leaf(node: Node) -> Any:
            if not node.is_numeric_array:
                return None
            if isinstance(node.role, KeyRole):
                return jax.ShapeDtypeStruct(node.shape[:-1], _key_dtype(node.role.implementation))
            return jax.ShapeDtypeStruct(node.shape, loaded_dtype(node.dtype, floats))

        def container(node: Node, children: dict[Any, Any]) -> Any:
            # JAX sorts the keys of a plain dict, which it cannot do for every mix of types.
            if node.kind is NodeKind.DICT and set(map(type, children)) not in ({str}, {int}):
                return collections.OrderedDict(children)
            return None if node.kind is NodeKind.PER_PROCESS else node.plain(children)

        return self.build(leaf, container)


def loaded_dtype(dtype: dtypes.DType, floats: dtypes.DType | None) -> dtypes.DType:
    """What a load with `dtype=floats` makes of `dtype`."""
    return floats if floats is not None and dtypes.is_float(dtype) else dtype


def _build(
    node: Node, leaf: Callable[[Node], Any], container: Callable[[Node, dict[Any, Any]], Any]
) -> Any:
    """This is no closure, since that would keep the loaded arrays alive in a reference cycle."""
    if node.kind not in pytrees.CONTAINERS:
        return leaf(node)
    children = {key: _build(child, leaf, container) for key, child in node.children.items()}
    return container(node, children)


@functools.cache
def _key_dtype(implementation: str) -> Any:
    import jax

    return jax.eval_shape(lambda: jax.random.key(0, impl=implementation)).dtype
