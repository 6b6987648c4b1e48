"""The errors about a run's steps."""

from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.v1._steps import (
    StepAlreadyExistsError as StepAlreadyExistsError,
    StepNotFoundError as StepNotFoundError,
)

__getattr__ = uncovered(__name__)
