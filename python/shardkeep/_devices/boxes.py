"""Boxes of array elements, and their division into pieces that fit in memory."""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @staticmethod
    def whole(shape: tuple[int, ...]) -> "Box":
        return Box((0,) * len(shape), shape)

    @staticmethod
    def between(start: Sequence[int], stop: Sequence[int]) -> "Box":
        return Box(tuple(start), tuple(max(0, b - a) for a, b in zip(start, stop, strict=True)))

    @staticmethod
    def around(boxes: Sequence["Box"]) -> "Box":
        starts = zip(*(box.start for box in boxes), strict=True)
        stops = zip(*(box.stop for box in boxes), strict=True)
        return Box.between([min(axis) for axis in starts], [max(axis) for axis in stops])

    @property
    def stop(self) -> tuple[int, ...]:
        return tuple(a + n for a, n in zip(self.start, self.shape, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def intersect(self, other: "Box") -> "Box":
        start = map(max, self.start, other.start)
        stop = map(min, self.stop, other.stop)
        return Box.between(list(start), list(stop))

    def offset_in(self, outer: "Box") -> tuple[int, ...]:
        return tuple(a - b for a, b in zip(self.start, outer.start, strict=True))

    def slices_in(self, outer: "Box") -> tuple[slice, ...]:
        return tuple(
            slice(a, a + n) for a, n in zip(self.offset_in(outer), self.shape, strict=True)
        )

    def along(self, axis: int, start: int, stop: int) -> "Box":
        """The same box, with another range on one axis."""
        return Box(
            (*self.start[:axis], start, *self.start[axis + 1 :]),
            (*self.shape[:axis], stop - start, *self.shape[axis + 1 :]),
        )


def windows(box: Box, edges: Sequence[Sequence[int]], size: int, axis: int = 0) -> Iterator[Box]:
    """Cuts `box` into pieces of at most `size` elements, as far as cuts at `edges` can."""
    if box.size <= size or axis == len(edges):
        yield box
        return
    start, stop = box.start[axis], box.stop[axis]
    rows = size // (box.size // box.shape[axis])
    cuts = [*(edge for edge in edges[axis] if start < edge < stop), stop]
    while start < stop:
        nearest = bisect.bisect_right(cuts, start)
        end = cuts[max(nearest, bisect.bisect_right(cuts, start + rows) - 1)]
        yield from windows(box.along(axis, start, end), edges, size, axis + 1)
        start = end
