"""What a benchmark is: a dataclass of options, and a function that measures one repeat."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from shardkeep._errors import MismatchError
from shardkeep.bench._folder import Folder
from shardkeep.bench._metrics import Metrics

if TYPE_CHECKING:
    import jax


@dataclasses.dataclass(frozen=True)
class Options:
    """The base of a benchmark's options. Each field may be a list in a suite, which sweeps it."""

    def is_valid(self) -> bool:
        """Whether this combination of a sweep should run."""
        return True


OptionsT = TypeVar("OptionsT", bound=Options)


@dataclasses.dataclass(frozen=True)
class Context(Generic[OptionsT]):
    """What a benchmark gets for one repeat.

    Attributes:
        pytree: A fresh copy of the suite's checkpoint on `mesh`. It may be donated or deleted.
        path: An empty folder, the same in all processes, which is removed after the repeat. It is
            a `str`, since it may be a URL, and `path / name` gives another.
        options: One combination of the sweep.
        mesh: One of the suite's meshes.
        repeat_index: Counts from 0.
        run_id: The same in all processes and cases of a run, and larger in a later run.
    """

    pytree: Any
    path: Folder
    options: OptionsT
    mesh: "jax.sharding.Mesh"
    repeat_index: int
    run_id: int


class Skip(Exception):
    """Raised by a benchmark, in every process, to say why its case cannot run here."""


@dataclasses.dataclass(frozen=True)
class Benchmark:
    options: type[Options]
    function: Callable[[Context[Any], Metrics], None]


def benchmark(
    options: type[OptionsT],
) -> Callable[[Callable[[Context[OptionsT], Metrics], None]], Benchmark]:
    """Makes `function(context, metrics)` a benchmark, which suites name as `file.py:function`.

    Args:
        options: `Options`, or a dataclass derived from it.

    Returns:
        The decorator.

    Raises:
        MismatchError: `options` is no such class, as when the decorator is used without one.
    """
    if not (isinstance(options, type) and issubclass(options, Options)):
        raise MismatchError(
            "write @benchmark(Options), with Options or a dataclass derived from it"
        )
    return lambda function: Benchmark(options, function)
