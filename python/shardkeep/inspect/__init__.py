"""Shows which devices hold an array, as jax-array-info does. It never fetches remote data."""

from shardkeep.inspect._grid import sharding_vis
from shardkeep.inspect._memory import label_array, pretty_memory_stats, print_array_stats
from shardkeep.inspect._panel import sharding_info, simple_array_info
from shardkeep.inspect._tree import LeafView, TreeInfo, tree_info

__all__ = [
    "LeafView",
    "TreeInfo",
    "label_array",
    "pretty_memory_stats",
    "print_array_stats",
    "sharding_info",
    "sharding_vis",
    "simple_array_info",
    "tree_info",
]
