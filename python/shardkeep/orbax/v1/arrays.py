"""Abstract arrays, for targets."""

from shardkeep.orbax._trees.leaf_args import to_shape_dtype_struct
from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.v1._leaves import AbstractArray, AbstractShardedArray

__all__ = ["AbstractArray", "AbstractShardedArray", "to_shape_dtype_struct"]

__getattr__ = uncovered(__name__)
