"""The current mesh and annotations, and the functions that constrain arrays by them."""

import functools
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax

from shardkeep import _jax_private, _jax_versions
from shardkeep._load.rules import ShardingRule, is_rule

if TYPE_CHECKING:
    from shardkeep.sharding._helper import MeshShardingHelper


@functools.cache
def _cache_key() -> Any:
    """A setting, one for each thread, on which JAX keys its caches.

    Without it, a jitted layer that was traced in one context would keep that context's shardings
    in every other. Making it changes every key, so that what is compiled so far compiles again.
    """
    return _jax_versions.make_cache_key()


_jax_versions.supported_jax()
# Making the setting is free while nothing is compiled. Otherwise the first context makes it.
if not _jax_private.has_started_backends():
    _cache_key()


class _Entered(threading.local):
    def __init__(self) -> None:
        # Each context that this thread is in, with JAX's setting for it.
        self.stack: list[tuple[MeshShardingContext, Any]] = []


_entered = _Entered()


class MeshShardingContext:
    """Makes a helper and its annotations current in the thread that enters it. Contexts nest.

    Args:
        mesh_helper: The helper whose mesh rules and specs then refer to.
        annotation_shardings: Rules or specs by name, for `with_sharding_annotation`.
    """

    def __init__(
        self,
        mesh_helper: "MeshShardingHelper",
        annotation_shardings: Mapping[str, Any] | None = None,
    ) -> None:
        self.mesh_helper = mesh_helper
        self.annotation_shardings = (
            None if annotation_shardings is None else dict(annotation_shardings)
        )
        rules, structure = jax.tree.flatten(self.annotation_shardings, is_leaf=is_rule)
        # A rule need not have a hash.
        parts = [id(rule) if isinstance(rule, ShardingRule) else rule for rule in rules]
        self._key = (mesh_helper, structure, *parts)
        self._hash = hash(self._key)
        self._setting = _cache_key()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MeshShardingContext) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __enter__(self) -> "MeshShardingContext":
        setting = self._setting(self)
        setting.__enter__()
        _entered.stack.append((self, setting))
        return self

    def __exit__(self, *failure: object) -> None:
        _, setting = _entered.stack.pop()
        setting.__exit__(*failure)

    @staticmethod
    def get_global_context() -> "MeshShardingContext | None":
        """The innermost context that this thread is in, or None."""
        return _entered.stack[-1][0] if _entered.stack else None


def get_global_mesh_helper() -> "MeshShardingHelper | None":
    """The helper whose `sjit` or `get_context` this thread is in, or None."""
    context = MeshShardingContext.get_global_context()
    return None if context is None else context.mesh_helper


def get_global_mesh() -> jax.sharding.Mesh | None:
    """The current helper's mesh, or None."""
    helper = get_global_mesh_helper()
    return None if helper is None else helper.mesh


def get_global_annotation_shardings() -> Mapping[str, Any] | None:
    """The current context's `annotation_shardings`, or None."""
    context = MeshShardingContext.get_global_context()
    return None if context is None else context.annotation_shardings


def with_sharding_constraint(pytree: Any, sharding_rule: Any) -> Any:
    """Constrains `pytree` by a rule or a spec on the current mesh. With none, it does nothing.

    Args:
        pytree: Arrays, usually traced.
        sharding_rule: As for `MeshShardingHelper.match_sharding_rule`, whose errors this raises.

    Returns:
        The same values.
    """
    if (helper := get_global_mesh_helper()) is None:
        return pytree
    shardings = helper.match_sharding_rule(sharding_rule, pytree)
    return jax.lax.with_sharding_constraint(pytree, shardings)


def with_sharding_annotation(pytree: Any, sharding_name: str) -> Any:
    """Constrains `pytree` by the current annotation of that name. With none, it does nothing.

    Args:
        pytree: Arrays, usually traced.
        sharding_name: A key of the current `annotation_shardings`.

    Returns:
        The same values.
    """
    annotations = get_global_annotation_shardings() or {}
    if sharding_name not in annotations:
        return pytree
    return with_sharding_constraint(pytree, annotations[sharding_name])
