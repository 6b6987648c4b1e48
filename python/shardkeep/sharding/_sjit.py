"""`jax.jit` with rules for shardings."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from shardkeep._load.rules import ShardingRule, is_rule
from shardkeep.sharding._context import MeshShardingContext, with_sharding_constraint


class SJITCompiledFunction:
    """What `MeshShardingHelper.sjit` returns. `mesh` is that helper."""

    def __init__(
        self,
        fun: Callable[..., Any],
        context: MeshShardingContext,
        rules: tuple[Any, Any, Any],
        options: Mapping[str, Any],
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.mesh = context.mesh_helper
        self._context = context
        self._options = options
        inputs, self._outputs, constraint = rules
        self._inputs = _as_tuple(inputs)
        constraint = _as_tuple(constraint)
        self._static = static = _Static(fun, options)
        self._jitted: dict[Any, Any] = {}
        # A spec fits every call. A rule must be matched again for each new set of shapes.
        self._has_rules = any(
            isinstance(leaf, ShardingRule) for leaf in jax.tree.leaves([inputs, self._outputs])
        )

        @functools.wraps(fun, updated=())
        def constrained(*args: Any, **kwargs: Any) -> Any:
            if constraint is not None:
                dynamic = with_sharding_constraint(static.without(args), constraint)
                args = static.around(dynamic, args)
            return fun(*args, **kwargs)

        self._fun = constrained

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._context:
            return self._jit(args, kwargs)(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        """As `jax.jit(...).lower`. The arguments may be abstract.

        Args:
            args: The function's positional arguments.
            kwargs: Its keyword arguments.

        Returns:
            JAX's `Lowered`.
        """
        with self._context:
            return self._jit(args, kwargs).lower(*args, **kwargs)

    def get_jitted_function_by_args(self, *args: Any, **kwargs: Any) -> Any:
        """The `jax.jit` function for such arguments. Call it in the helper's `get_context`.

        Args:
            args: The function's positional arguments.
            kwargs: Its keyword arguments.

        Returns:
            The function, with the shardings that the rules give for those arguments.
        """
        with self._context:
            return self._jit(args, kwargs)

    def _jit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = self._static.signature(args, kwargs) if self._has_rules else None
        if (found := self._jitted.get(key)) is not None:
            return found
        options = dict(self._options)
        if self._inputs is not None:
            options["in_shardings"] = self._match(self._inputs, lambda: self._static.without(args))
        if self._outputs is not None:
            # JAX keeps this trace, so the function's body still runs only once.
            draft = jax.jit(self._fun, **options)
            options["out_shardings"] = self._match(
                self._outputs, lambda: draft.eval_shape(*args, **kwargs)
            )
        return self._jitted.setdefault(key, jax.jit(self._fun, **options))

    def _match(self, rules: Any, tree: Callable[[], Any]) -> Any:
        if self._has_rules:
            return self.mesh.match_sharding_rule(rules, tree())
        # `jax.jit` itself spreads one sharding over a whole subtree.
        outline = jax.tree.map(lambda _: 0, rules, is_leaf=is_rule)
        return self.mesh.match_sharding_rule(rules, outline)


def _as_tuple(rules: Any) -> Any:
    return tuple(rules) if isinstance(rules, list) else rules


class _Static:
    """Which arguments are static, as `jax.jit` works it out from their numbers and names."""

    def __init__(self, fun: Callable[..., Any], options: Mapping[str, Any]) -> None:
        numbers = options.get("static_argnums")
        names = options.get("static_argnames")
        self._numbers = set(numbers or ())
        self._names = set(names or ())
        if (numbers is None) == (names is None):
            return
        try:
            parameters = inspect.signature(fun).parameters.values()
        except (TypeError, ValueError):
            return
        for number, parameter in enumerate(parameters):
            is_static = number in self._numbers or parameter.name in self._names
            if is_static and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                self._numbers.add(number)
                self._names.add(parameter.name)

    def _marks(self, args: tuple[Any, ...]) -> list[tuple[Any, bool]]:
        numbers = self._numbers
        return [(arg, i in numbers or i - len(args) in numbers) for i, arg in enumerate(args)]

    def without(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(arg for arg, is_static in self._marks(args) if not is_static)

    def around(self, dynamic: tuple[Any, ...], args: tuple[Any, ...]) -> tuple[Any, ...]:
        """`args`, with `dynamic` in place of those that are not static."""
        rest = iter(dynamic)
        return tuple(arg if is_static else next(rest) for arg, is_static in self._marks(args))

    def signature(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """All that a rule's answer, or the form of the result, can depend on."""
        static = [(i, arg) for i, (arg, is_static) in enumerate(self._marks(args)) if is_static]
        named = [(name, kwargs[name]) for name in sorted(self._names & kwargs.keys())]
        others = {name: value for name, value in kwargs.items() if name not in self._names}
        leaves, structure = jax.tree.flatten((self.without(args), others))
        return (
            structure,
            tuple([(place, type(value), value) for place, value in (*static, *named)]),
            tuple([(x.shape, x.dtype) if hasattr(x, "dtype") else type(x) for x in leaves]),
        )
