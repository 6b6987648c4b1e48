"""The `init` argument: makes what a checkpoint lacks, and nothing else, on its shardings."""

import collections
import contextvars
import functools
import gc
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from shardkeep import _jax_versions
from shardkeep._devices import platforms, transfer
from shardkeep._errors import CheckpointError, MismatchError, abridge, log
from shardkeep._load import plain_values
from shardkeep._load.target_sharding import ArrayFormat
from shardkeep._tree import dtypes, pytrees, sharing
from shardkeep._tree.pytrees import Flattened, KeyPath

T = TypeVar("T")
# Compiles and runs a `jit`, and gives the leaves that it has made.
Program: TypeAlias = Callable[[], dict[KeyPath, Any]]

_is_tracing = contextvars.ContextVar("is_tracing", default=False)


class Fresh(NamedTuple):
    """A leaf that comes from `init`, whole or in part."""

    # The leaf of `like`.
    like: Any
    dtype: Any = None
    # None for a leaf that is no JAX array.
    array_format: ArrayFormat | None = None
    # For a padded array: the shape of the stored one, whose elements it keeps.
    stored_shape: tuple[int, ...] | None = None


def refuse_tracing() -> None:
    """An `init` that loads a checkpoint cannot be traced. This says so before anything is read."""
    if _is_tracing.get():
        raise MismatchError("a load cannot be traced")


class WarmStart:
    """One use of `init`. Making this traces it, and calls it only if it cannot be traced."""

    def __init__(self, init: Callable[[], Any], fresh: Mapping[KeyPath, Fresh]) -> None:
        self._init = init
        self._fresh = fresh
        # The leaves that need no computing: Python's and NumPy's, or all once `init` was called.
        self._known: dict[KeyPath, Any] = {}
        # The others, in the order in which `_compute` returns them.
        self._traced: list[KeyPath] = []
        # Each object that `init` returns twice and that has a fresh leaf, and its first place.
        self.ties: dict[KeyPath, KeyPath] = {}
        self._misfits: list[str] = []
        self._compute = _jax_versions.supported_jax().jit(self._trace)
        with transfer.explicit():
            if _try_tracing(self._compute.eval_shape) is None:
                self._call()
        if self._misfits:
            raise MismatchError(
                "\n  ".join(["`init` does not fit `like`:", *abridge(self._misfits)])
            )

    def fill(
        self, values: Mapping[KeyPath, Any], fresh: Mapping[KeyPath, Fresh]
    ) -> dict[KeyPath, Any]:
        """The loaded `values`, completed. Their padded arrays are donated.

        `fresh` has some of the leaves that this was made for. All processes that share an array
        must call this.
        """
        with transfer.explicit():
            # An `init` that can be traced may still be bound to other devices than `like` is.
            programs = _try_tracing(lambda: self._programs(values, fresh)) if self._traced else None
            if programs is None:
                if self._traced:
                    self._call()
                programs = self._programs(values, fresh)
            made = {path: array for run in programs for path, array in run().items()}
            for path, leaf in fresh.items():
                if path not in made or leaf.array_format is None:
                    made[path] = _on_host(leaf, made.get(path, self._known.get(path)), values[path])
        # The `jit` refers back to this object, so only the garbage collector would free them.
        self._known = {}
        return {**values, **made}

    def _trace(self) -> list[Any]:
        import jax

        token = _is_tracing.set(True)
        try:
            leaves = self._pick(self._init())
        finally:
            _is_tracing.reset(token)
        self._traced = [path for path, leaf in leaves.items() if isinstance(leaf, jax.core.Tracer)]
        tracers = [leaves.pop(path) for path in self._traced]
        self._known = leaves
        return tracers

    def _call(self) -> None:
        try:
            self._known = self._pick(self._init())
        except CheckpointError as error:
            # A resume must not take another checkpoint's damage for that of its step.
            raise MismatchError(f"`init` failed: {error}") from error
        self._traced = []

    def _pick(self, tree: Any) -> dict[KeyPath, Any]:
        flat = Flattened(tree, any_keys=True)
        leaves = dict(flat.leaves())
        lacking = {path for path, leaf in self._fresh.items() if leaf.stored_shape is None}
        holders = {path[:depth] for path in lacking for depth in range(len(path) + 1)}
        ties = sharing.ties_of(flat).nodes
        self.ties = {copy: first for copy, first in ties.items() if {copy, first} & holders}
        misfits = ((path, _misfit(one.like, leaves.get(path))) for path, one in self._fresh.items())
        self._misfits = [f"{pytrees.name(path)}: {why}" for path, why in misfits if why]
        return {path: leaves.get(path) for path in self._fresh}

    def _needs_jax(self, path: KeyPath, leaf: Fresh) -> bool:
        if path not in self._known:
            return True
        is_number = plain_values.stands_for_number(leaf.like, self._known[path])
        return leaf.array_format is not None and not is_number

    def _programs(
        self, values: Mapping[KeyPath, Any], fresh: Mapping[KeyPath, Fresh]
    ) -> list[Program]:
        arrays = {path: leaf for path, leaf in fresh.items() if self._needs_jax(path, leaf)}
        return [self._program(values, group) for group in _by_devices(arrays)]

    def _program(self, values: Mapping[KeyPath, Any], group: Mapping[KeyPath, Fresh]) -> Program:
        """Lowers one `jit` for leaves on the same devices. It drops all that they do not need."""
        import jax

        def make(known: list[Any], loaded: list[Any]) -> list[Any]:
            traced = dict(zip(self._traced, self._compute(), strict=True)) if self._traced else {}
            news = (traced.get(path, array) for path, array in zip(group, known, strict=True))
            return list(map(_combine, group.values(), news, loaded))

        known = [_placed(self._known.get(path), leaf) for path, leaf in group.items()]
        loaded = [values[path] if _pads_on_devices(leaf) else None for path, leaf in group.items()]
        formats = list(map(_jax_format, group.values()))
        jitted = jax.jit(make, out_shardings=formats, donate_argnums=1)
        # Only to raise now. Its compiled form would refuse the layouts of 4-bit arrays.
        jitted.lower(known, loaded)
        return lambda: dict(zip(group, jitted(known, loaded), strict=True))


def _try_tracing(trace: Callable[[], T]) -> T | None:
    """None after an error. One that is not due to tracing comes again when `init` is called."""
    try:
        return trace()
    except Exception as error:
        log.info("`init` cannot be traced, so all of its result is computed: %s", str(error))
    # In older JAX the error is part of a cycle, whose frames would keep this load's arrays alive.
    gc.collect()
    return None


def _misfit(like: Any, made: Any) -> str | None:
    if made is None:
        return "it has no such leaf"
    if not pytrees.is_array(like):
        return None
    if isinstance(made, int | float | complex):
        made = np.asarray(made)
    if not pytrees.is_array(made) or pytrees.is_abstract(made):
        return f"it gives a {type(made).__name__}, and not an array"
    if tuple(made.shape) != tuple(like.shape) or _kind(made.dtype) != _kind(like.dtype):
        return f"it gives {made.dtype}{list(made.shape)}, and not {like.dtype}{list(like.shape)}"
    return None


def _kind(dtype: Any) -> Hashable:
    """Floats may be rounded. Other dtypes differ at most as `jax.eval_shape` narrows them."""
    import jax

    if not dtypes.is_storable(dtype):
        return str(dtype)
    return "float" if dtypes.is_float(dtype) else str(jax.dtypes.canonicalize_dtype(dtype))


def _by_devices(fresh: Mapping[KeyPath, Fresh]) -> list[dict[KeyPath, Fresh]]:
    """The results of one `jit` must all be on the same devices."""
    groups: dict[Hashable, dict[KeyPath, Fresh]] = collections.defaultdict(dict)
    for path, leaf in fresh.items():
        sharding = leaf.array_format and leaf.array_format.sharding
        devices = sharding and getattr(sharding, "mesh", frozenset(sharding.device_set))
        groups[devices][path] = leaf
    return list(groups.values())


def _pads_on_devices(leaf: Fresh) -> bool:
    return leaf.stored_shape is not None and leaf.array_format is not None


def _jax_format(leaf: Fresh) -> Any:
    sharding, layout = leaf.array_format or ArrayFormat()
    return sharding if layout is None else _jax_versions.make_format(layout, sharding)


def _placed(array: Any, leaf: Fresh) -> Any:
    import jax

    sharding = leaf.array_format and leaf.array_format.sharding
    return array if array is None or sharding is None else jax.device_put(array, sharding)


def _combine(leaf: Fresh, new: Any, loaded: Any) -> Any:
    """While tracing: the `new` array in the wanted dtype, around the stored part of `loaded`."""
    import jax

    if leaf.array_format is None:
        return new
    sharding = leaf.array_format.sharding
    if platforms.is_in_host_memory(sharding):
        new, loaded = jax.device_put((new, loaded), sharding.with_memory_kind("device"))
    if new.dtype != leaf.dtype:
        new = new.astype(leaf.dtype)
    if leaf.stored_shape is None:
        return new
    if not dtypes.is_storable(leaf.dtype):
        return _around(new, loaded, leaf.stored_shape)
    carrier = dtypes.carrier(leaf.dtype)
    return _around(new.view(carrier), loaded.view(carrier), leaf.stored_shape).view(leaf.dtype)


def _around(new: Any, loaded: Any, stored_shape: tuple[int, ...]) -> Any:
    import jax

    # A mask needs no data from other shards, as a slice would.
    indices = jax.numpy.indices(new.shape, sparse=True)
    inside = (index < length for index, length in zip(indices, stored_shape, strict=False))
    is_stored = _jax_versions.sharded_like(functools.reduce(jax.numpy.logical_and, inside), loaded)
    return jax.numpy.where(is_stored, loaded, _jax_versions.sharded_like(new, loaded))


def _on_host(leaf: Fresh, new: Any, loaded: Any) -> Any:
    if not isinstance(leaf.like, np.ndarray | np.generic):
        is_scalar = pytrees.is_array(new) and not new.shape and not pytrees.is_array(leaf.like)
        return new.item() if is_scalar else new
    result = np.array(new, leaf.dtype)
    if leaf.stored_shape is not None:
        stored = tuple(map(slice, leaf.stored_shape))
        result[stored] = loaded[stored]
    return result[()] if isinstance(leaf.like, np.generic) else result
