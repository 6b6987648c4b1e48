"""Calls on the folders around Orbax's checkpoints."""

from collections.abc import Mapping
from typing import Any

from shardkeep import _arguments, _engine
from shardkeep._arguments import Path

# Orbax takes no folder for a checkpoint that has this in its name.
TEMPORARY_SUFFIX = ".orbax-checkpoint-tmp"


def clean_run(directory: Path, storage_options: Mapping[str, Any] | None = None) -> list[str]:
    """Removes what dead saves left among the children of `directory`, and returns their names.

    A checkpoint that one of them had moved aside is put back.
    """
    return _engine.clean_orbax_run(_arguments.location(directory, storage_options))


def put_files(
    path: Path, files: Mapping[str, bytes], storage_options: Mapping[str, Any] | None = None
) -> None:
    """Creates a folder, and gives each small file in it these contents, durably and at once."""
    _engine.put_files(_arguments.location(path, storage_options), list(files.items()))
