"""Enough of Orbax's Pathways settings for programs that name them and run on plain JAX."""

import enum
from typing import Any

from shardkeep.orbax._uncovered import refuse


class CheckpointingImpl(enum.Enum):
    """How arrays reach storage on Pathways. Only `NO_DISPATCHER`, plain JAX's way, is supported."""

    COLOCATED_PYTHON = enum.auto()
    PERSISTENCE = enum.auto()
    NO_DISPATCHER = enum.auto()

    @classmethod
    def from_options(
        cls, *, use_colocated_python: bool = False, use_persistence_array_handler: bool = False
    ) -> "CheckpointingImpl":
        """Returns the first way that is asked for, or else `NO_DISPATCHER`."""
        if use_colocated_python:
            return cls.COLOCATED_PYTHON
        return cls.PERSISTENCE if use_persistence_array_handler else cls.NO_DISPATCHER


def check_plain_jax(checkpointing_impl: CheckpointingImpl | None) -> None:
    if checkpointing_impl is not CheckpointingImpl.NO_DISPATCHER:
        refuse(f"`checkpointing_impl={checkpointing_impl}`", "Use Orbax itself on Pathways.")


def register_type_handlers(
    use_single_replica_array_handler: bool = False,
    checkpointing_impl: CheckpointingImpl | None = None,
    **kwargs: Any,
) -> None:
    """Checks that the settings are those of plain JAX, for which there is nothing to register.

    Args:
        use_single_replica_array_handler: Must be False.
        checkpointing_impl: Must be `NO_DISPATCHER`. Orbax takes None for `COLOCATED_PYTHON`.
        **kwargs: Options of Orbax's array handler, of which there must be none.

    Raises:
        UnsupportedError: Any other setting.
    """
    check_plain_jax(checkpointing_impl)
    if use_single_replica_array_handler:
        refuse("`use_single_replica_array_handler`", "Use `shardkeep.load(..., broadcast=True)`.")
    if kwargs:
        refuse(", ".join(kwargs), "There is no array handler to configure.")
