"""`WeightMap` and `MapRule`: how one layout of a model's weights becomes another.

They are plain data. The engine checks and applies them, and gets them as JSON.
"""

import dataclasses
import json
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, cast

from shardkeep import _arguments, _engine
from shardkeep._errors import MismatchError


@dataclasses.dataclass(frozen=True, repr=False)
class MapRule:
    """Makes leaves named `target` out of leaves named `source`.

    A `{placeholder}` in both names carries over, and matches any text without a `/`. One that is
    only in `source` is a whole number and an axis of the left side: those leaves are stacked. One
    that is only in `target` is an axis of the right side, and unstacks.

    Args:
        source: A whole leaf name, or a list of names whose leaves are concatenated along `join`.
        target: A name, in which `/` nests, or a list of names that are split along `join`.
        axes: A pattern of `einops.rearrange`. Without it the axes stay, behind any stacked ones.
            An axis that is only on the right repeats. Of one that is only on the left, the first
            index is kept, and the others must equal it. Both need their lengths in `sizes`.
        sizes: The lengths of axes that cannot be inferred, in either direction.
        join: The axis along which a list is concatenated or split.
        parts: The length along `join` of each item of the list, if they are not equal.
        scale: The result is `x * scale + offset`, computed in float64 and rounded once.
        offset: See `scale`.
        start: The first number of a placeholder that stacks or unstacks. The rule then takes no
            lower numbers, and no more than `sizes` says.
        optional: The rule may match nothing.
        copy: Another rule, or `rest="keep"`, takes the source too. The inverse has "undo": its
            target must equal the leaf of that name, and only one of them is kept.

    Raises:
        MismatchError: The rule makes no sense, whatever the checkpoint.

    Example:
        Stack the layers' kernels, transpose them, and give the heads an axis:

        ```python
        sk.MapRule("layers.{l}.q.weight", "q/kernel", "l (h d) e -> l e h d", sizes={"h": 9})
        ```
    """

    source: str | Sequence[str]
    target: str | Sequence[str]
    axes: str | None = None
    _: dataclasses.KW_ONLY
    sizes: Mapping[str, int] | None = dataclasses.field(default=None, hash=False)
    join: str | None = None
    parts: Sequence[int] | None = None
    scale: float | None = None
    offset: float | None = None
    start: Mapping[str, int] | None = dataclasses.field(default=None, hash=False)
    optional: bool = False
    copy: bool | Literal["undo"] = False

    def __post_init__(self) -> None:
        checked = {
            "source": _names("source", self.source),
            "target": _names("target", self.target),
            "axes": _text("axes", self.axes),
            "sizes": _by_axis("sizes", self.sizes, "lengths", least=1),
            "join": _text("join", self.join),
            "parts": _parts(self.parts),
            "scale": _number("scale", self.scale),
            "offset": _number("offset", self.offset),
            "start": _by_axis("start", self.start, "first numbers", least=0),
            "optional": _flag("optional", self.optional),
            "copy": _flag("copy", self.copy, "undo"),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        _checked_json(json.dumps({"rules": [self._given()]}))

    def __repr__(self) -> str:
        given = self._given()
        positional = [repr(given.pop(key)) for key in ("source", "target", "axes") if key in given]
        keywords = [f"{key}={value!r}" for key, value in given.items()]
        return f"MapRule({', '.join([*positional, *keywords])})"

    def _given(self) -> dict[str, Any]:
        fields = vars(self).items()
        return {key: value for key, value in fields if value is not None and value is not False}


@dataclasses.dataclass(frozen=True)
class WeightMap:
    """Rules that rename, stack, split, transpose and scale leaves as they are read.

    Pass it as `mapping=` to `load`, `open` or `convert`. Each leaf may be taken by one rule only,
    besides those that `copy` it, and each rule that is not `optional` must take a leaf. All of
    that is checked from shapes before any array is read.

    Args:
        rules: The `MapRule`s, in any order.
        rest: What becomes of leaves that no rule takes: an "error", or "keep" or "drop" them.

    Raises:
        MismatchError: An argument is not valid.

    Example:
        Load a Hugging Face model into stacked layers, and export it again:

        ```python
        mapping = sk.WeightMap(
            [sk.MapRule("layers.{l}.mlp.weight", "mlp/kernel", "l f e -> l e f")], rest="keep"
        )
        params = sk.load("model", mapping=mapping)
        sk.convert(params, "export", to="safetensors", mapping=mapping.inverse)
        ```
    """

    rules: Sequence[MapRule]
    rest: Literal["error", "keep", "drop"] = "error"

    def __post_init__(self) -> None:
        rules = tuple(self.rules) if isinstance(self.rules, Iterable) else None
        if rules is None or not all(isinstance(rule, MapRule) for rule in rules):
            raise MismatchError(f"rules must be a list of MapRules, not {self.rules!r}")
        object.__setattr__(self, "rules", rules)
        _arguments.choice("rest", self.rest, "error", "keep", "drop")

    @property
    def inverse(self) -> "WeightMap":
        """The mapping that reads every rule backwards, and has the same `rest`.

        It gives back the same bits, except where `scale` or `offset` has rounded. Of a copy or a
        repeat it keeps one, and a read raises `MismatchError` if they differ.

        Raises:
            MismatchError: A rule cannot be undone, such as one whose scale is 0.
        """
        # Inverting a scale twice could round it, so an inverse remembers where it came from.
        if (original := vars(self).get("_original")) is not None:
            return cast(WeightMap, original)
        inverse = self.from_json(_checked_json(self.to_json(), inverse=True))
        vars(inverse)["_original"] = self
        return inverse

    def to_json(self) -> str:
        """Writes the mapping as JSON, which `from_json` and the command's `--mapping` read.

        Returns:
            JSON with one rule on each line.
        """
        rules = [rule._given() for rule in self.rules]
        return _checked_json(json.dumps({"rules": rules, "rest": self.rest}))

    @classmethod
    def from_json(cls, text: str | bytes) -> "WeightMap":
        """Reads what `to_json` writes.

        Args:
            text: An object with `rules`, whose fields are the arguments of `MapRule`, and `rest`.

        Returns:
            The mapping.

        Raises:
            MismatchError: The text is not such JSON, or a rule makes no sense.
        """
        if not isinstance(text, str | bytes):
            raise MismatchError(f"from_json takes the text of a mapping, not {text!r}")
        document = json.loads(_checked_json(text))
        return cls([MapRule(**fields) for fields in document["rules"]], document["rest"])


def _checked_json(text: str | bytes, *, inverse: bool = False) -> str:
    encoded = text.encode("utf-8", "surrogatepass") if isinstance(text, str) else text
    return _engine.respell_mapping(encoded, inverse)


def _names(name: str, value: object) -> str | tuple[str, ...]:
    if isinstance(value, str):
        return value
    if not (isinstance(value, Sequence) and all(isinstance(item, str) for item in value)):
        raise MismatchError(f"{name} must be a leaf name or a list of names, not {value!r}")
    return tuple(value)


def _text(name: str, value: object) -> str | None:
    if not isinstance(value, str | None):
        raise MismatchError(f"{name} must be a string, not {value!r}")
    return value


def _flag(name: str, value: object, *words: str) -> bool | str:
    if isinstance(value, bool) or (isinstance(value, str) and value in words):
        return value
    raise MismatchError(f"{name} must be True or False, not {value!r}")


def _by_axis(name: str, value: object, meaning: str, *, least: int) -> dict[str, int] | None:
    if value is None:
        return None
    if not (isinstance(value, Mapping) and all(isinstance(axis, str) for axis in value)):
        raise MismatchError(f"{name} must map the names of axes to their {meaning}, not {value!r}")
    return {axis: _arguments.whole(f"{name}[{axis!r}]", n, least) for axis, n in value.items()}


def _parts(parts: object) -> tuple[int, ...] | None:
    if parts is None:
        return None
    if not isinstance(parts, Iterable):
        raise MismatchError(f"parts must be a list of lengths, not {parts!r}")
    return tuple(_arguments.whole("each of parts", length, 1) for length in parts)


def _number(name: str, value: Any) -> float | None:
    """NumPy's and JAX's scalars will do, since a scale is often the result of their `sqrt`."""
    if value is None:
        return None
    number = value.item() if getattr(value, "shape", None) == () else value
    is_real = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (is_real and math.isfinite(number)):
        raise MismatchError(f"{name} must be a finite number, not {value!r}")
    return float(number)
