"""Abstract arrays, for targets."""

from shardkeep.orbax._trees.leaf_args import to_shape_dtype_struct as to_shape_dtype_struct
from shardkeep.orbax.v1._leaves import (
    AbstractArray as AbstractArray,
    AbstractShardedArray as AbstractShardedArray,
)
