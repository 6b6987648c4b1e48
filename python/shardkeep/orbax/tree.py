"""Functions that flatten pytrees as Orbax does."""

from shardkeep.orbax._trees.flattening import (
    deserialize_tree as deserialize_tree,
    from_flat_dict as from_flat_dict,
    serialize_tree as serialize_tree,
    to_flat_dict as to_flat_dict,
)
from shardkeep.orbax._trees.leaf_args import to_shape_dtype_struct as to_shape_dtype_struct
