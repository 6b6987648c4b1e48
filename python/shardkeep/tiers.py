"""The client of `shardkeep serve`, which puts a fast storage tier in front of a durable one.

A training loop needs only `Checkpointer(execution_id, tiers=url)`. `Client` is for programs that
save in their own way, or that manage steps.
"""

from shardkeep._tiers.client import Client, Step

__all__ = ["Client", "Step"]
