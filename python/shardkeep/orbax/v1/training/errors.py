"""The errors about a run's steps."""

from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.v1._steps import StepAlreadyExistsError, StepNotFoundError

__all__ = ["StepAlreadyExistsError", "StepNotFoundError"]

__getattr__ = uncovered(__name__)
