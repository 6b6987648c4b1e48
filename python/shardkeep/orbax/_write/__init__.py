"""Writes one checkpoint in Orbax's format, from any group of processes, under one commit."""

from shardkeep.orbax._write.destination import OrbaxDestination as OrbaxDestination
from shardkeep.orbax._write.folders import (
    TEMPORARY_SUFFIX as TEMPORARY_SUFFIX,
    clean_run as clean_run,
    put_files as put_files,
)
from shardkeep.orbax._write.items import (
    FilesItem as FilesItem,
    HandlerItem as HandlerItem,
    Item as Item,
    LeafOptions as LeafOptions,
    OrbaxOptions as OrbaxOptions,
    Replace as Replace,
    TreeItem as TreeItem,
)
