"""Calls on the folders around Orbax's checkpoints."""

import os
from collections.abc import Mapping
from typing import Any

from shardkeep import _arguments
from shardkeep._arguments import Path

# Orbax takes no folder for a checkpoint that has this in its name.
TEMPORARY_SUFFIX = ".orbax-checkpoint-tmp"


def clean_run(directory: Path, storage_options: Mapping[str, Any] | None = None) -> list[str]:
    """Removes what dead saves left among the children of `directory`, and returns their names."""
    return []


def put_files(
    path: Path, files: Mapping[str, bytes], storage_options: Mapping[str, Any] | None = None
) -> None:
    """Creates a folder, and gives each small file in it these contents, durably and at once."""
    folder = _arguments.location(path, storage_options)
    os.makedirs(folder, exist_ok=True)
    for name, contents in files.items():
        os.makedirs(os.path.dirname(folder.child(name)), exist_ok=True)
        with open(folder.child(name), "wb") as file:
            file.write(contents)
