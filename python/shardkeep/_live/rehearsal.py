"""Finds the tiles that a sampler needs, by a load that reads nothing."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NoReturn

from shardkeep import _engine
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._load import api as load
from shardkeep._load.objects import Like
from shardkeep._load.reader import Reader
from shardkeep._load.wanted import Wanted


class _Rehearsed(Exception):
    """Ends a load that has made its reads."""


@dataclasses.dataclass
class Rehearsal:
    """The arguments of a subscriber's loads, for the use of its follower's thread."""

    target: Like | None
    options: load.Options
    group: ProcessGroup

    def run(self, source: _engine.Source) -> None:
        """Shows `source` what a load would read of it. No device or other process takes part."""
        operation = Operation("update", ProcessGroup.alone())
        options = dataclasses.replace(self.options, read=_read_nothing)
        with contextlib.suppress(_Rehearsed):
            load.load_within(operation, self.group, source, self.target, options)


def _read_nothing(reader: Reader, wanted: Sequence[Wanted]) -> NoReturn:
    reader.rehearse(wanted)
    raise _Rehearsed
