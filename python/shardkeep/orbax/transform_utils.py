"""Fills a tree of one form with the leaves of another."""

from shardkeep.orbax._trees.transforming import (
    Transform,
    apply_transformations,
    intersect_trees,
    merge_trees,
)
from shardkeep.orbax._uncovered import uncovered

__all__ = [
    "Transform",
    "apply_transformations",
    "intersect_trees",
    "merge_trees",
]

__getattr__ = uncovered(__name__)
