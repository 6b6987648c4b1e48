"""`Merged` and `Average`: checkpoints that are computed from others as they are read."""

import dataclasses
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Set
from typing import Any, TypeAlias

from shardkeep import _engine
from shardkeep._distributed.operation import Operation
from shardkeep._errors import MismatchError
from shardkeep._load import hub


@dataclasses.dataclass(frozen=True)
class Merged:
    """A base model with a PEFT LoRA adapter merged in. It goes wherever a path is read.

    It has the base's names and dtypes. Tensors that the adapter holds whole replace or join the
    base's. Nothing is opened until it is read.

    Attributes:
        base: A checkpoint of any format, an `Average` or another `Merged`.
        adapter: A folder with `adapter_config.json` and the adapter's weights.

    Example:
        ```python
        sk.convert(sk.Merged("base", "adapter"), "served", to="safetensors")
        ```
    """

    base: "Source"
    adapter: "Source"

    def __post_init__(self) -> None:
        _check_source("base", self.base)
        _check_source("adapter", self.adapter)

    def __str__(self) -> str:
        return f"merged({self.base}, {self.adapter})"


@dataclasses.dataclass(frozen=True, init=False)
class Average:
    """The mean of checkpoints. It goes wherever a path is read.

    All must have the same floating-point leaves, within the `at` of the call that reads it. The
    other leaves come from the last. Nothing is opened until it is read.

    Attributes:
        sources: Checkpoints of any format, each of which may be a `Merged` or an `Average`.
        weights: A number for each source, by default 1. They are divided by their sum.

    Example:
        ```python
        params = sk.load(sk.Average(["run/8000", "run/9000"], weights=[1, 3]), at="params")
        ```
    """

    sources: "tuple[Source, ...]"
    weights: tuple[float, ...]

    def __init__(self, sources: "Iterable[Source]", weights: Iterable[float] | None = None) -> None:
        parts = _in_order("sources", sources)
        for part in parts:
            _check_source("each of sources", part)
        if not parts:
            raise MismatchError("an average needs at least one source")
        factors = (1.0,) * len(parts) if weights is None else _in_order("weights", weights)
        if len(factors) != len(parts) or not all(map(_is_weight, factors)) or not any(factors):
            raise MismatchError(
                f"weights must be {len(parts)} finite numbers, none negative and not all zero, and"
                f" is {weights!r}"
            )
        object.__setattr__(self, "sources", parts)
        object.__setattr__(self, "weights", tuple(map(float, factors)))

    def __str__(self) -> str:
        return f"average({', '.join(map(str, self.sources))})"


# What can be read: a path, or what is computed from paths.
Source: TypeAlias = str | os.PathLike[str] | Merged | Average


def is_source(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike | Merged | Average)


def locate(
    source: Source, storage_options: Mapping[str, Any] | None, operation: Operation | None = None
) -> Source:
    """`source` with a location for each path. It fetches the files of `hf://` names."""
    if isinstance(source, Merged):
        base = locate(source.base, storage_options, operation)
        return Merged(base, locate(source.adapter, storage_options, operation))
    if isinstance(source, Average):
        parts = [locate(part, storage_options, operation) for part in source.sources]
        return Average(parts, source.weights)
    return hub.locate(source, storage_options, operation)


def locations(located: Source) -> list[str]:
    """Each location in the result of `locate`."""
    if isinstance(located, Merged):
        return locations(located.base) + locations(located.adapter)
    if isinstance(located, Average):
        return [location for part in located.sources for location in locations(part)]
    return [os.fspath(located)]


def open_located(located: Source) -> _engine.Source:
    if isinstance(located, Merged):
        return open_located(located.base).merged(open_located(located.adapter))
    if isinstance(located, Average):
        return _engine.Source.average(list(map(open_located, located.sources)), located.weights)
    return _engine.Source(os.fspath(located))


def _check_source(name: str, value: object) -> None:
    if not is_source(value):
        kind = type(value).__name__
        raise MismatchError(f"{name} must be a path, a Merged or an Average, not a {kind}")


def _in_order(name: str, values: Any) -> tuple[Any, ...]:
    if is_source(values) or isinstance(values, Set | Mapping) or not isinstance(values, Iterable):
        raise MismatchError(f"{name} must be a list, not {values!r}")
    return tuple(values)


def _is_weight(value: Any) -> bool:
    number = value.item() if getattr(value, "shape", None) == () else value
    return isinstance(number, numbers.Real) and 0 <= float(number) < math.inf
