"""The names of a run's steps."""

from shardkeep.orbax._run.names import NameFormat, composite_name_format
from shardkeep.orbax._uncovered import uncovered
from shardkeep.orbax.v1._steps import standard_name_format

__all__ = ["NameFormat", "composite_name_format", "standard_name_format"]

__getattr__ = uncovered(__name__)
