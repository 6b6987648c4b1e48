"""Sharding rules and meshes, with the same API as `scalax.sharding`. This module needs JAX."""

from shardkeep._load.rules import ShardingRule
from shardkeep.sharding._context import (
    MeshShardingContext,
    get_global_annotation_shardings,
    get_global_mesh,
    get_global_mesh_helper,
    with_sharding_annotation,
    with_sharding_constraint,
)
from shardkeep.sharding._explain import Explanation, LeafPlan, explain
from shardkeep.sharding._helper import MeshShardingHelper
from shardkeep.sharding._mesh import MeshConfig, create_mesh
from shardkeep.sharding._rules import (
    FSDPShardingRule,
    PolicyShardingRule,
    TreePathShardingRule,
)
from shardkeep.sharding._sjit import SJITCompiledFunction

__all__ = [
    "Explanation",
    "FSDPShardingRule",
    "LeafPlan",
    "MeshConfig",
    "MeshShardingContext",
    "MeshShardingHelper",
    "PolicyShardingRule",
    "SJITCompiledFunction",
    "ShardingRule",
    "TreePathShardingRule",
    "create_mesh",
    "explain",
    "get_global_annotation_shardings",
    "get_global_mesh",
    "get_global_mesh_helper",
    "with_sharding_annotation",
    "with_sharding_constraint",
]
