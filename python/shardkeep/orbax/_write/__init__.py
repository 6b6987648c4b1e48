"""Writes one checkpoint in Orbax's format, from any group of processes, under one commit."""

from shardkeep.orbax._write.destination import OrbaxDestination
from shardkeep.orbax._write.folders import TEMPORARY_SUFFIX, clean_run, put_files
from shardkeep.orbax._write.items import (
    FilesItem,
    HandlerItem,
    Item,
    LeafOptions,
    OrbaxOptions,
    Replace,
    TreeItem,
)

__all__ = [
    "TEMPORARY_SUFFIX",
    "FilesItem",
    "HandlerItem",
    "Item",
    "LeafOptions",
    "OrbaxDestination",
    "OrbaxOptions",
    "Replace",
    "TreeItem",
    "clean_run",
    "put_files",
]
