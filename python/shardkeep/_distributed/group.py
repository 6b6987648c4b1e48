"""The processes that make a call together, and this one's place among them."""

import bisect
import dataclasses
import sys
from collections.abc import Iterable, Sequence

from shardkeep import _arguments, _jax_private, _jax_versions
from shardkeep._errors import MismatchError

_MOST_NAMED = 8


def place_in_job() -> tuple[int, int]:
    """This process's index, as `jax.process_index` has it, and the number of processes."""
    state = _jax_private.distributed_state()
    # With no coordinator there may still be a job: a TPU pod forms one by itself.
    is_in_job = _jax_private.has_own_backends() if state is None else state.num_processes > 1
    if not is_in_job:
        return 0, 1
    jax = sys.modules["jax"] if state is None else _jax_versions.supported_jax()
    return jax.process_index(), jax.process_count()


def name_processes(ranks: Sequence[int]) -> str:
    """`ranks`, fit for a message."""
    named = ", ".join(f"process {rank}" for rank in ranks[:_MOST_NAMED])
    return f"{named} and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else named


def checked_ranks(processes: Iterable[int] | None) -> tuple[int, ...] | None:
    """The argument `processes` in ascending order. It does not look at the job."""
    if processes is None:
        return None
    if isinstance(processes, str | bytes) or not isinstance(processes, Iterable):
        raise MismatchError(f"processes must be a list of process indices, not {processes!r}")
    ranks = {_arguments.whole("each of processes", rank, 0) for rank in processes}
    if not ranks:
        raise MismatchError("processes is empty: pass None for all processes")
    return tuple(sorted(ranks))


@dataclasses.dataclass(frozen=True)
class ProcessGroup:
    """Some of the job's processes, this one included. The lowest is the primary.

    A rank is a process's index in the job, which messages and devices use. A position is its index
    in the group, which checkpoints use, so that any group of the same size can load them.
    """

    # In ascending order.
    ranks: Sequence[int]
    # This process.
    rank: int
    is_whole_job: bool

    @classmethod
    def of(cls, processes: Iterable[int] | None = None) -> "ProcessGroup":
        """The group that the argument `processes` names. None stands for the whole job."""
        ranks = checked_ranks(processes)
        (rank, count) = place_in_job()
        if ranks is not None and ranks[-1] >= count:
            raise MismatchError(f"the job has {count} processes, so it has no process {ranks[-1]}")
        if ranks is None or len(ranks) == count:
            return cls(range(count), rank, is_whole_job=True)
        if rank not in ranks:
            raise MismatchError(
                f"process {rank} made a call that is only for {name_processes(ranks)}"
            )
        return cls(ranks, rank, is_whole_job=False)

    @classmethod
    def alone(cls) -> "ProcessGroup":
        """This process by itself."""
        rank, count = place_in_job()
        return cls((rank,), rank, is_whole_job=count == 1)

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def primary(self) -> int:
        return self.ranks[0]

    @property
    def is_primary(self) -> bool:
        return self.rank == self.primary

    @property
    def position(self) -> int:
        return self.position_of(self.rank)

    def position_of(self, rank: int) -> int:
        """The position of a process that is in the group."""
        return bisect.bisect_left(self.ranks, rank)

    def outsiders(self, holders: Iterable[Iterable[int]]) -> list[int]:
        """The processes outside the group that hold a shard, given the holders of each shard."""
        if self.is_whole_job:
            return []
        return sorted(set[int]().union(*holders).difference(self.ranks))
