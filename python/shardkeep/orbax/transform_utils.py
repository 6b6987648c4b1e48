"""Fills a tree of one form with the leaves of another."""

from shardkeep.orbax._trees.transforming import (
    Transform as Transform,
    apply_transformations as apply_transformations,
    intersect_trees as intersect_trees,
    merge_trees as merge_trees,
)
