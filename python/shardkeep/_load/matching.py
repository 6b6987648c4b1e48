"""Fits a checkpoint's leaves to what the caller asked for, and lists every difference."""

import dataclasses
import functools
import sys
from collections.abc import Collection, Iterable, Set
from typing import Any

import numpy as np

from shardkeep import _engine, _jax_private
from shardkeep._devices.placement import Placement
from shardkeep._distributed.group import ProcessGroup, name_processes
from shardkeep._errors import MismatchError, UnsupportedError
from shardkeep._load import plain_values, resizing, target_sharding
from shardkeep._load.differences import Difference, Differences, Kind
from shardkeep._load.objects import AsStored
from shardkeep._load.pairing import pair
from shardkeep._load.renames import Leftovers
from shardkeep._load.resizing import Resize, Shape
from shardkeep._load.stored import Node, StoredTree, loaded_dtype
from shardkeep._load.target_sharding import ArrayFormat
from shardkeep._load.wanted import UnshardableError, Wanted, placed, result_of
from shardkeep._load.warm_start import Fresh
from shardkeep._records import Casting, KeyRole, NodeKind, Role
from shardkeep._tree import dtypes, pytrees, sharing
from shardkeep._tree.hidden_arrays import HiddenArrays
from shardkeep._tree.leaves import from_data, is_placeholder
from shardkeep._tree.pytrees import Flattened, KeyPath, is_under, per_process_paths
from shardkeep._tree.sharing import Ties

_KEEP_NUMBER = (
    "To keep it, put a Python number in `like`. To round a float, pass dtype=, which applies to all"
    " floating-point arrays."
)


@dataclasses.dataclass(frozen=True)
class Rules:
    dtype: dtypes.DType | None
    sharding: Any
    mesh: Any
    keep_missing: bool
    ignore_extra: bool
    resize: Resize
    # For the casts that `dtype` asks for, and for those that `like` only implies.
    casting: Casting
    implied_casting: Casting
    # Whether a leaf that has no match by its keys may match by its name, as renamed leaves must.
    by_name: bool
    # Whether `init` makes the missing leaves and the padding.
    has_init: bool


class Matcher:
    """Pairs stored leaves with those asked for. `wanted` then lists the arrays to read."""

    def __init__(self, tree: StoredTree, rules: Rules, group: ProcessGroup) -> None:
        self.wanted: list[Wanted] = []
        self._tree = tree
        self._place = tree.place
        self._rules = rules
        self._group = group
        # For the user, once the load has succeeded.
        self.warnings: list[str] = []
        # Each `PerProcess` of `like` for which the checkpoint has no part of this process's.
        self._unusable: set[KeyPath] = set()
        # The leaves that a glob of `resize` names, and a line for each leaf that is resized.
        self._resizable: set[KeyPath] = set()
        self.resized: dict[KeyPath, str] = {}
        # What `init` must make, and the stateful objects, which it has no part in.
        self.fresh: dict[KeyPath, Fresh] = {}
        self._objects: Set[KeyPath] = frozenset()
        # Leaves that are one in the result and two in the checkpoint: both paths, and both values.
        self._copies: list[tuple[KeyPath, KeyPath, Any, Any]] = []
        self._outsiders = functools.cache(lambda placement: group.outsiders(placement.holders))
        self._differences = Differences(tree.place)
        self._choose: target_sharding.Chooser = lambda _: None

    def all_arrays(self) -> dict[Node, Wanted]:
        """For a load without `like`: wants every stored array."""
        self._choose = target_sharding.chosen(
            self._rules.sharding, self._rules.mesh, lambda: self._tree.abstract(self._rules.dtype)
        )
        leaves = {}
        private: set[KeyPath] = set()
        for path, node in self._tree.nodes.items():
            if node.kind is NodeKind.PER_PROCESS:
                private.add(path)
            elif node.is_array:
                try:
                    leaves[node] = self._as_stored(node, is_under(path, private))
                except Difference as difference:
                    self._differences.add(path, difference)
        if self._differences:
            raise self._differences.error("cannot be loaded that way", [])
        return leaves

    def match(self, like: Flattened, ties: Ties, objects: Set[KeyPath]) -> list[Any]:
        """For each leaf of `like`, its value or the `Wanted` that will have it."""
        self._objects = objects
        private = per_process_paths(like)
        stored = self._stored_leaves(private)
        asked = dict(like.leaves())
        self._resizable = {ties.leaves.get(path, path) for path in self._rules.resize.named(asked)}
        self._choose = target_sharding.chosen(
            self._rules.sharding, self._rules.mesh, lambda: like.rebuild(iter(asked.values()))
        )
        with_data = [path for path, leaf in asked.items() if leaf is not None]
        pairs = pair(with_data, stored, by_name=self._rules.by_name)
        found = {path: stored[other] for path, other in pairs.items()}
        for copy, first in ties.leaves.items():
            # A checkpoint may have a shared leaf only once, under any of its names.
            if copy in found and first in asked and first not in found:
                found[first] = found.pop(copy)

        values = dict(asked)
        missing: dict[KeyPath, Any] = {}
        hidden = HiddenArrays(like)
        for path, leaf in asked.items():
            try:
                if path in found:
                    first = ties.leaves.get(path, path)
                    values[path] = self._as_like(first, leaf, found[path], is_under(path, private))
                    if path in ties.leaves:
                        self._copies.append((first, path, values.get(first), values[path]))
                elif leaf is None or path in ties.leaves:
                    pass
                elif is_under(path, self._unusable):
                    self._keep(path, leaf)
                elif not is_placeholder(leaf) or hidden.are_in(leaf):
                    missing[path] = leaf
                    self._keep(path, leaf)
            except Difference as difference:
                self._differences.add(path, difference)
        self._check_fit(asked, pairs, missing, self._extra(stored, pairs.values()))
        return list(values.values())

    def _extra(
        self, stored: dict[KeyPath, Node], taken: Collection[KeyPath]
    ) -> dict[KeyPath, Node]:
        """The stored leaves that `like` has no place for."""
        extra = dict(stored)
        for path in taken:
            del extra[path]
        # An NNX state lists a tied weight once. But a renamed leaf may bear another's old name.
        if extra and not self._rules.by_name:
            for path in sharing.saved_copies(self._tree.source.objects().shared, extra, taken):
                del extra[path]
        return extra

    def _check_fit(
        self,
        asked: dict[KeyPath, Any],
        pairs: dict[KeyPath, KeyPath],
        missing: dict[KeyPath, Any],
        extra: dict[KeyPath, Node],
    ) -> None:
        """Raises for all differences, leftover leaves included unless the rules allow those."""
        extra_shapes = [node.shape for node in extra.values() if node.is_array]
        loads_no_array = _loads_no_array(map(asked.get, pairs), missing.values(), extra_shapes)
        if loads_no_array or not self._rules.keep_missing:
            for path in missing:
                self._differences.add(path, Difference(Kind.MISSING))
        if loads_no_array or not self._rules.ignore_extra:
            for path, node in extra.items():
                is_scale = node.is_array and self._tree.source.is_scale(node.content)
                self._differences.add(path, Difference(Kind.SCALE if is_scale else Kind.EXTRA))
        if not self._differences:
            return
        if is_placeholder(asked.get(())):
            advice = "`like` is a function. For the form of its result, pass jax.eval_shape(like)."
            raise self._differences.error("does not fit `like`", [advice])
        name = _engine.leaf_name
        leftovers = Leftovers(
            missing={name(path): _shape(leaf) for path, leaf in missing.items()},
            extra={name(path): node.shape for path, node in extra.items()},
            pairs={name(other): name(path) for path, other in pairs.items()},
            has_abstract=not self._rules.has_init
            and any(map(pytrees.is_abstract, missing.values())),
        )
        raise self._differences.misfit(leftovers, loads_no_array=loads_no_array)

    def check_copies(self) -> None:
        """Raises if the stored copies of a shared leaf differ. They must have been read."""
        copies = ((first, path, result_of(a), result_of(b)) for first, path, a, b in self._copies)
        sharing.check_copies(self._place, copies)

    def _keep(self, path: KeyPath, leaf: Any) -> None:
        """Notes a leaf that is not stored."""
        if not self._rules.keep_missing:
            return
        if self._has_init(path) and not is_placeholder(leaf):
            self.fresh[path] = self._as_fresh(path, leaf)
        elif pytrees.is_abstract(leaf):
            raise Difference(Kind.ABSTRACT)

    def _has_init(self, path: KeyPath) -> bool:
        return self._rules.has_init and not is_under(path, self._objects)

    def _as_fresh(self, path: KeyPath, leaf: Any, stored_shape: Shape | None = None) -> Fresh:
        if not pytrees.is_array(leaf):
            return Fresh(leaf)
        dtype = self._dtype_for(leaf) if dtypes.is_storable(leaf.dtype) else leaf.dtype
        if isinstance(leaf, np.ndarray | np.generic):
            return Fresh(leaf, dtype, None, stored_shape)
        shape = tuple(leaf.shape)
        array_format = self._format_for(path, leaf).for_rank(len(shape))
        if (sharding := array_format.sharding) is not None:
            try:
                self._check_holders(placed(sharding, shape)[0])
            except UnshardableError as error:
                raise Difference.of_sharding(shape, sharding) from error
        return Fresh(leaf, dtype, array_format, stored_shape)

    def _dtype_for(self, leaf: Any) -> dtypes.DType:
        return loaded_dtype(dtypes.from_name(dtypes.name_of(leaf.dtype)), self._rules.dtype)

    def _format_for(self, path: KeyPath, leaf: Any) -> ArrayFormat:
        return self._chosen(path) or target_sharding.like(leaf, self._rules.mesh)

    def _check_holders(self, placement: Placement | None) -> None:
        if placement and (outsiders := self._outsiders(placement)):
            raise Difference(Kind.OUTSIDE, f"it has shards in {name_processes(outsiders)}")

    def _stored_leaves(self, private: Set[KeyPath]) -> dict[KeyPath, Node]:
        """The leaves that are data. Under each `private` path, this process's stand at index 0."""
        leaves = {}
        for path, node in self._tree.for_process(private, self._group).nodes.items():
            if path in private:
                self._check_per_process(path, node.kind, node.content)
            elif node.has_data:
                leaves[path] = node
        return leaves

    def _check_per_process(self, path: KeyPath, kind: NodeKind, count: Any) -> None:
        if kind is NodeKind.PER_PROCESS and count == self._group.size:
            return
        self._unusable.add(path)
        why = f"saved by {count} processes, and loaded by {self._group.size}"
        if kind is not NodeKind.PER_PROCESS:
            self._differences.add(path, Difference(Kind.PER_PROCESS, "not saved as PerProcess"))
        elif self._rules.keep_missing:
            origin = "the result of `init`" if self._rules.has_init else "`like`"
            self.warnings.append(
                f"{self._place}: the PerProcess at {pytrees.name(path)} was {why}, so it keeps the"
                f" value that it has in {origin}."
            )
        else:
            advice = 'With missing="keep" it keeps the value that it has in `like`.'
            self._differences.add(path, Difference(Kind.PER_PROCESS, f"{why}. {advice}"))

    def _chosen(self, path: KeyPath) -> ArrayFormat | None:
        try:
            return self._choose(path)
        except target_sharding.NoRule:
            raise Difference(Kind.NO_RULE) from None

    def _as_stored(self, node: Node, is_private: bool) -> Wanted:
        self._tree.check_readable(node)
        dtype = loaded_dtype(node.dtype, self._rules.dtype)
        casting = self._rules.casting
        if not is_private and node.is_numeric_array and (array_format := self._chosen(node.path)):
            rank = len(node.shape) - 1 if isinstance(node.role, KeyRole) else len(node.shape)
            wanted = self._on_devices(node, node.shape, dtype, casting, array_format, rank)
        else:
            wanted = Wanted(node, dtype=dtype, casting=casting, on_host=node.as_saved)
        self.wanted.append(wanted)
        return wanted

    def _as_like(self, path: KeyPath, leaf: Any, node: Node, is_private: bool) -> Any:
        self._tree.check_readable(node)
        if not node.is_array:
            if type(leaf) is AsStored or plain_values.stands_for_number(leaf, node.content):
                return node.content
            if not pytrees.is_array(leaf):
                return plain_values.as_value(leaf, node.content)
        if type(leaf) is AsStored:
            wanted = Wanted(node, on_host=node.as_saved)
        elif pytrees.is_array(leaf):
            wanted = self._as_array(path, leaf, node)
        else:
            plain_values.check_array(leaf, node)
            convert = functools.partial(plain_values.from_array, self._place, leaf, node)
            wanted = Wanted(node, on_host=convert)
        wanted.is_private = is_private
        self.wanted.append(wanted)
        return wanted

    def _as_array(self, path: KeyPath, leaf: Any, node: Node) -> Wanted:
        if node.is_text:
            raise Difference(Kind.TYPE, "stored a string, wanted an array")
        shape = tuple(leaf.shape)
        implementation = None
        if dtypes.is_storable(leaf.dtype):
            dtype = self._dtype_for(leaf)
        else:
            implementation, data_shape = _key_data(leaf.dtype, node)
            shape += data_shape
            dtype = node.dtype
        if shape != node.shape:
            self._resize(path, node.shape, shape, is_key=implementation is not None)
            if self._has_init(path) and resizing.pads(node.shape, shape):
                self.fresh[path] = self._as_fresh(path, leaf, node.shape)
        is_asked = self._rules.dtype is not None and dtypes.is_float(dtype)
        casting = self._rules.casting if is_asked else self._rules.implied_casting
        if isinstance(leaf, np.ndarray | np.generic):
            role = Role.SCALAR if isinstance(leaf, np.generic) else Role.ARRAY
            finish = functools.partial(from_data, role=role)
            return _want(node, shape, dtype, casting, on_host=finish)
        array_format = self._format_for(path, leaf)
        wanted = self._on_devices(node, shape, dtype, casting, array_format, len(leaf.shape))
        wanted.key_implementation = implementation
        # Being weak changes how a value computes, so the stored flag counts unless there is a cast.
        if node.dtype_name != dtypes.name_of(dtype):
            wanted.is_weak = getattr(leaf, "weak_type", False)
        return wanted

    def _on_devices(
        self,
        node: Node,
        shape: Shape,
        dtype: dtypes.DType,
        casting: Casting,
        array_format: ArrayFormat,
        rank: int,
    ) -> Wanted:
        """`rank` leaves out the axes of a PRNG key's data, which cannot be cut."""
        import jax

        sharding, layout = array_format.for_rank(rank)
        if len(getattr(sharding, "spec", ())) > rank:
            raise Difference.of_sharding(shape[:rank], sharding)
        wanted = _want(node, shape, dtype, casting, sharding=sharding, layout=layout)
        if dtype.itemsize >= 8 and (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
            raise Difference(
                Kind.NEEDS_X64,
                f"JAX would narrow {dtype} to {narrow}. Set jax_enable_x64, or ask for {narrow} or"
                " for NumPy in `like`.",
            )
        self._check_holders(wanted.placement)
        return wanted

    def _resize(self, path: KeyPath, stored: Shape, wanted: Shape, *, is_key: bool) -> None:
        """Raises unless the leaf may be padded or cropped to that shape."""
        if len(stored) != len(wanted):
            raise Difference.of_shapes(stored, wanted)
        if path not in self._resizable:
            if is_key and resizing.pads(stored, wanted) and not self._has_init(path):
                detail = "the new keys would all be equal. Load the stored ones, and split them."
                raise Difference(Kind.MORE_KEYS, detail)
            if resizing.pads_and_crops(stored, wanted) or not self._rules.resize.every_leaf:
                raise Difference.of_shapes(stored, wanted)
        done = resizing.describe(stored, wanted, has_init=self._has_init(path))
        self.resized[path] = f"{pytrees.name(path)} was {done}"


def _want(node: Node, shape: Shape, dtype: dtypes.DType, casting: Casting, **place: Any) -> Wanted:
    """Makes a `Wanted`, and raises its errors as differences."""
    try:
        return Wanted(node, shape=shape, dtype=dtype, casting=casting, **place)
    except UnshardableError as error:
        raise Difference.of_sharding(shape, place["sharding"]) from error
    except MismatchError as error:
        raise Difference(Kind.UNCASTABLE, f"{error}. {_KEEP_NUMBER}") from None


def _key_data(dtype: Any, node: Node) -> tuple[Any, Shape]:
    """The implementation of the PRNG keys that `like` asks for, and the shape of a key's data."""
    jax = sys.modules.get("jax")
    if jax is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise UnsupportedError(f"`like` has the dtype {dtype}, which no checkpoint holds")
    implementation, label, shape = _jax_private.key_implementation(dtype)
    if node.dtype_name != "uint32" or node.role not in (Role.ARRAY, KeyRole(label)):
        found = node.role if isinstance(node.role, KeyRole) else node.dtype_name or "a number"
        raise Difference(Kind.TYPE, f"stored {found}, wanted key:{label}")
    return implementation, shape


def _loads_no_array(
    matched: Iterable[Any], missing: Iterable[Any], extra_shapes: list[tuple[int, ...]]
) -> bool:
    """Whether both sides have arrays, and share none. A step counter does not count as one."""
    absent = [leaf for leaf in missing if pytrees.is_array(leaf)]
    if not (absent and extra_shapes):
        return False
    has_weights = any(map(_shape, absent)) and any(extra_shapes)
    return not any(_shape(leaf) if has_weights else pytrees.is_array(leaf) for leaf in matched)


def _shape(leaf: Any) -> tuple[int, ...]:
    return tuple(leaf.shape) if pytrees.is_array(leaf) else ()
