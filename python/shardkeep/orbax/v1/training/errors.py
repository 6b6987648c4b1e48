"""The errors about a run's steps."""

from shardkeep.orbax.v1._steps import (
    StepAlreadyExistsError as StepAlreadyExistsError,
    StepNotFoundError as StepNotFoundError,
)
