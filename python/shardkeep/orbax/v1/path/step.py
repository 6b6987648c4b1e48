"""The names of a run's steps."""

from shardkeep.orbax._run.names import (
    NameFormat as NameFormat,
    composite_name_format as composite_name_format,
)
from shardkeep.orbax.v1._steps import standard_name_format as standard_name_format
