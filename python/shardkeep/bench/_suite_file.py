"""Reads a suite's YAML into plain values that no longer depend on where its files were."""

import os
import re
import unicodedata
from pathlib import Path
from typing import Any

import yaml

from shardkeep._errors import MismatchError


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return node


def read(path: Path) -> dict[str, Any]:
    """The suite with what it `extends` merged in, and with absolute paths."""
    return _read(path, ()) | {"name": _load(path).get("name", path.stem)}


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            data = yaml.load(stream, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise MismatchError(f"{path} is not valid YAML: {error}{_odd_space(path)}") from None
    if not isinstance(data, dict):
        raise MismatchError(
            f"{path} must hold keys such as `checkpoint` and `benchmarks`{_odd_space(path)}"
        )
    return data


def _odd_space(path: Path) -> str:
    """A line about the first space that YAML takes for a letter, as web pages have them, if any."""
    try:
        text = yaml.reader.Reader(path.read_bytes()).buffer
    except yaml.YAMLError:
        return ""
    if not (found := re.search(r"[^\S\x00-\x7f]|\u200b", text)):
        return ""
    line = text.count("\n", 0, found.start()) + 1
    name = unicodedata.name(found[0], "special space").lower()
    return f"\nLine {line} has a {name} (U+{ord(found[0]):04X}). Type a plain space in its place."


def _read(path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in extended_by:
        raise MismatchError(f"{path} extends itself")
    data = _load(path)

    def anchor(holder: Any, key: str) -> None:
        value = holder.get(key) if isinstance(holder, dict) else None
        if isinstance(value, str) and "://" not in value:
            holder[key] = os.path.abspath(path.parent / os.path.expanduser(value))

    anchor(data, "folder")
    anchor(data, "extends")
    anchor(data.get("checkpoint"), "path")
    for entry in entries(data):
        if source_file(entry.get("benchmark")):
            anchor(entry, "benchmark")
    if "extends" not in data:
        return data
    if not isinstance(base := data.pop("extends"), str):
        raise MismatchError(f"extends: expected the path of one file, not {base!r}")
    return _read(Path(base), (*extended_by, path.resolve())) | data


def entries(data: dict[str, Any]) -> list[dict[str, Any]]:
    """The well-formed items of `benchmarks`. Parsing complains of the others."""
    items = data.get("benchmarks")
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def source_file(benchmark: object) -> Path | None:
    """The file of a benchmark that is named as `file.py:function`."""
    file = str(benchmark).rpartition(":")[0]
    return Path(file) if file.endswith(".py") else None
