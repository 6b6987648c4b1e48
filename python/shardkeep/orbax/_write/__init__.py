"""Writes one checkpoint in Orbax's format, from any group of processes, under one commit."""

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
from shardkeep.orbax._write.job import OrbaxSaveJob

__all__ = [
    "TEMPORARY_SUFFIX",
    "FilesItem",
    "HandlerItem",
    "Item",
    "LeafOptions",
    "OrbaxOptions",
    "OrbaxSaveJob",
    "Replace",
    "TreeItem",
    "clean_run",
    "put_files",
]
