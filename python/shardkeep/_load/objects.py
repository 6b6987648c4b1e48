"""Loads the stateful objects in `like`: fits each to its stored state, and sets it at the end."""

import collections
import contextlib
import copy
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

from shardkeep._distributed.group import ProcessGroup
from shardkeep._load.stored import Node, StoredTree
from shardkeep._records import NodeKind
from shardkeep._tree import named, pytrees, stateful
from shardkeep._tree.hidden_arrays import with_derived_arrays
from shardkeep._tree.leaves import is_placeholder
from shardkeep._tree.pytrees import Flattened, KeyPath
from shardkeep._tree.sharing import Ties, ties_of

_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)


class AsStored:
    """A leaf of `like` that takes whatever is stored, on the host and in its own dtype."""


class _Object(NamedTuple):
    itself: Any
    methods: stateful.Accessors
    # Its state from before the load.
    state: Any


class Like:
    """The argument `like`, with each stateful object standing for its state.

    A state may change its form as a run goes on: a buffer fills, or None gives way to a number. So
    the stored state decides the form. The object's present one only lends shardings and types to
    the leaves and containers that both have.
    """

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._objects: dict[KeyPath, _Object] = {}
        # The tree with the objects' present states.
        self.flat = Flattened(tree, self._take_state)
        self._loaded: list[tuple[KeyPath, _Object, Any]] = []
        # For the checkpoint that is being read: the objects that it has a state for, and those that
        # stay as they are.
        self._found: dict[KeyPath, _Object] = {}
        self._left: dict[KeyPath, _Object] = {}

    def fitted_to(self, tree: StoredTree, group: ProcessGroup) -> Flattened:
        """The tree, with each state in the form that the checkpoint has for it."""
        if not self._objects:
            return self.flat
        own = tree.for_process(pytrees.per_process_paths(self.flat), group)
        self._found = {}
        self._left = {}
        # The stored node for each path within a state that is being fitted.
        inside: dict[KeyPath, Node] = {}

        def fit(path: KeyPath, node: Any) -> Any:
            parent = inside.get(path[:-1]) if path else None
            saved = None if parent is None else parent.child(path[-1])
            found = self._objects.get(path)
            if found is not None and found.itself is node:
                saved = own.find(path)
                if saved is not None and _is_stored_by_fields(found, saved):
                    return node
                if saved is None or saved.kind is NodeKind.PLACEHOLDER:
                    self._left[path] = found
                    # Without a placeholder, the leaves of its state are reported as missing.
                    return found.state if saved is None else None
                self._found[path] = found
                node = found.state
            if saved is None:
                return node
            inside[path] = saved
            return _in_form_of(saved, node)

        return Flattened(self._tree, fit)

    @property
    def shaped_by_checkpoint(self) -> Set[KeyPath]:
        """The paths below which `flat` need not have the stored leaves under their own keys."""
        return self._objects.keys() | pytrees.per_process_paths(self.flat)

    @property
    def object_paths(self) -> Set[KeyPath]:
        return self._found.keys() | self._left.keys()

    def ties(
        self,
        fitted: Flattened,
        shared: list[list[str]],
        *,
        is_resume: bool,
        also: Mapping[KeyPath, KeyPath] | None = None,
    ) -> Ties:
        """What is one object in the result. `shared` names what was one in the saved tree."""
        objects = {path: found.itself for path, found in self._found.items()}
        return ties_of(
            fitted, saved=shared, stateful=objects, abstract_as_saved=is_resume, also=also
        )

    def rebuild(self, fitted: Flattened, leaves: Iterator[Any], ties: Ties) -> Any:
        """The result of the load. Its objects are `like`'s own, and are not set yet."""
        self._loaded = []

        def finish(path: KeyPath, built: Any) -> Any:
            if (found := self._found.get(path)) is not None:
                self._loaded.append((path, found, built))
                return found.itself
            return self._left[path].itself if path in self._left else with_derived_arrays(built)

        return fitted.rebuild(leaves, finish, ties.nodes)

    def set_objects(self) -> None:
        """Sets each object. If one refuses, all get their earlier states back where they can."""
        touched = []
        try:
            for path, found, state in self._loaded:
                touched.append(found)
                with stateful.naming(path, found.itself, "refused the state that is stored for it"):
                    found.methods.set(state)
        except BaseException:
            for found in reversed(touched):
                with contextlib.suppress(Exception):
                    found.methods.set(found.state)
            raise

    def _take_state(self, path: KeyPath, node: Any) -> Any:
        if pytrees.is_ordinary(node) or (methods := stateful.accessors(node)) is None:
            return node
        # An object may hand out the very containers that it will change when it is set.
        state = Flattened(stateful.state_of(path, node, methods))
        leaves = (leaf for _, leaf in state.leaves())
        self._objects[path] = _Object(node, methods, state.rebuild(leaves))
        return self._objects[path].state


def _is_stored_by_fields(found: _Object, saved: Node) -> bool:
    """Earlier releases stored a dataclass's fields and a dict's items, whatever methods it had."""
    if saved.kind is not NodeKind.DICT:
        return False
    fields = pytrees.open_node(found.itself)
    state = pytrees.open_node(found.state)
    keys = set(saved.children)
    return (
        fields is not None and set(fields.keys) == keys and (not state or set(state.keys) != keys)
    )


def _in_form_of(saved: Node, present: Any) -> Any:
    """One level of a state to load into, with as much of the `present` one as fits."""
    if saved.kind is NodeKind.PLACEHOLDER:
        return present if is_placeholder(present) else None
    if saved.kind is NodeKind.VALUE and saved.content is None:
        return None
    if saved.kind not in pytrees.CONTAINERS:
        is_device_array = pytrees.is_jax_array(present) and saved.is_array
        return present if is_device_array or named.is_named(present) else AsStored()

    branch = pytrees.open_node(present)
    own = {} if branch is None else dict(zip(branch.keys, branch.children, strict=True))
    if branch is not None and type(present) not in _MAPPINGS:
        has_same_keys = set(map(str, own)) == set(map(str, saved.children))
        if branch.kind is NodeKind.PER_PROCESS or (has_same_keys and saved.kind is NodeKind.DICT):
            return present
    if saved.kind is not NodeKind.DICT:
        return saved.plain({key: own.get(key) for key in saved.children})
    mapping = copy.copy(present) if type(present) in _MAPPINGS else {}
    mapping.clear()
    mapping.update((key, own.get(key)) for key in saved.children)
    return mapping
