"""Sharding rules and meshes, under scalax's names. This module needs JAX."""

from shardkeep.sharding._mesh import MeshConfig, create_mesh

__all__ = ["MeshConfig", "create_mesh"]
