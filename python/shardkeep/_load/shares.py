"""Divides the reading of replicated arrays among the devices that hold them. It is only a plan.

Every process computes the same one. It treats all shards of an array alike, so its boxes are
relative to a shard, and a replica stands for one device of each shard.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardkeep._devices.boxes import Box, windows

# Windows are much finer than a replica's part of a wave, so that the parts come out even.
_WINDOWS_IN_A_PART = 16
# The largest tile of Shardkeep's format. Parts differ by up to one.
_TILE = 1 << 20


class Form(NamedTuple):
    """What the plan needs to know of an array."""

    shard: tuple[int, ...]
    item_size: int
    # Where its stored tiles start.
    edges: Sequence[Sequence[int]]


class Span(NamedTuple):
    """A box of an array, and the byte at which its elements start in a buffer."""

    array: int
    box: Box
    offset: int
    nbytes: int


@dataclasses.dataclass
class Part:
    """What one replica reads in one wave, into one buffer."""

    spans: list[Span] = dataclasses.field(default_factory=list)
    nbytes: int = 0

    def add(self, array: int, box: Box, item_size: int) -> None:
        offset = -(-self.nbytes // item_size) * item_size
        self.spans.append(Span(array, box, offset, box.size * item_size))
        self.nbytes = offset + box.size * item_size


class Round(NamedTuple):
    """One collective, in which each replica sends the same number of bytes of its buffer."""

    # By replica, where those start. A replica that has nothing left to send is not listed.
    starts: dict[int, int]
    # Where the boxes lie in all that was sent, laid end to end by replica.
    spans: list[Span]


class WavePlan(NamedTuple):
    # By replica.
    parts: dict[int, Part]
    round_bytes: int
    rounds: list[Round]


def plan_waves(forms: Sequence[Form], replicas: int, wave_bytes: int) -> list[WavePlan]:
    """Lays one shard of each array end to end, and gives each replica equal stretches of that.

    A wave has at least a tile for each replica, since one that has nothing sends as many zeros.
    """
    stretch = max(_TILE, -(-wave_bytes // replicas))
    total = sum(math.prod(form.shard) * form.item_size for form in forms)
    count = -(-total // (stretch * replicas)) * replicas
    window_bytes = total // count // _WINDOWS_IN_A_PART
    done = 0
    waves: dict[int, dict[int, Part]] = {}
    for array, (shard, item_size, edges) in enumerate(forms):
        for box in windows(Box.whole(shard), edges, window_bytes // item_size):
            nbytes = box.size * item_size
            wave, replica = divmod((done + nbytes // 2) * count // total, replicas)
            waves.setdefault(wave, {}).setdefault(replica, Part()).add(array, box, item_size)
            done += nbytes
    most = stretch + max(_TILE, stretch // 8)
    return [_plan_rounds(parts, forms, most) for parts in waves.values()]


def _plan_rounds(parts: dict[int, Part], forms: Sequence[Form], most: int) -> WavePlan:
    """One round is enough, unless a stored chunk is so large that its part exceeds `most`."""
    size = _rounded(min(most, max(part.nbytes for part in parts.values())))
    rounds: list[Round] = []
    for replica, part in parts.items():
        number = -1
        start = -size
        for span in part.spans:
            for slab in _slabs(span, forms[span.array].item_size, size):
                if slab.offset + slab.nbytes > start + size:
                    number += 1
                    start = slab.offset
                    if number == len(rounds):
                        rounds.append(Round({}, []))
                    rounds[number].starts[replica] = start
                offset = replica * size + slab.offset - start
                rounds[number].spans.append(slab._replace(offset=offset))
    return WavePlan(parts, size, rounds)


def _slabs(span: Span, item_size: int, size: int) -> Iterator[Span]:
    """Cuts a span into pieces of at most `size` bytes that follow one another in its buffer."""
    box = span.box
    offset = span.offset
    inner = [math.prod(box.shape[axis + 1 :]) * item_size for axis in range(len(box.shape))]
    steps = [max(1, size // row) for row in inner]
    edges = [range(*bounds) for bounds in zip(box.start, box.stop, steps, strict=True)]
    for slab in windows(box, edges, size // item_size):
        yield Span(span.array, slab, offset, slab.size * item_size)
        offset += slab.size * item_size


def _rounded(nbytes: int) -> int:
    """Up to 1/16 more, so that few sizes are ever compiled. It is a multiple of any item size."""
    step = 1 << max(6, nbytes.bit_length() - 5)
    return -(-nbytes // step) * step
