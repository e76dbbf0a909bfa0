"""Where tiles come from: the chunks of a Dask array, or a store that can be read anywhere."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product
from math import isnan, prod
from operator import attrgetter
from typing import Any, NamedTuple
from uuid import uuid4

import dask.array
import numpy as np
from dask.array.core import normalize_chunks
from dask.base import is_dask_collection, tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode

from faltung.api.arrays import Array, view
from faltung.dask._layers import Tasks, layers_of
from faltung.pickles import stored
from faltung.problem.nest import Shape

_MOST_HASHED = 1 << 20  # bytes


@stored("dask.Piece")
class Piece(NamedTuple):
    """Along one axis, a slice of a numbered block goes to a slice of the tile."""

    block: int
    source: slice
    target: slice


@stored("dask.Gathering")
class Gathering(NamedTuple):
    """How to put a tile together from blocks, one for each combination of `pieces`."""

    shape: Shape
    dtype: np.dtype[Any]
    absent: Shape  # the axes that the blocks lack
    pieces: tuple[tuple[Piece, ...], ...]  # for each of the others

    @property
    def blocks(self) -> int:
        return prod(map(len, self.pieces))

    def gather(self, blocks: Sequence[Any]) -> Array:
        """Values are converted as they are copied. What no piece covers is zero."""
        tile = np.zeros(self.shape, self.dtype)
        bare = tile.squeeze(self.absent)
        for block, pieces in zip(blocks, product(*self.pieces), strict=True):
            bare[tuple(p.target for p in pieces)] = block[tuple(p.source for p in pieces)]
        return tile


@stored("dask.Blocks")
class Blocks(NamedTuple):
    """All that tasks need to know of a source. A store is a single block, whose key is its name."""

    name: str
    is_store: bool
    dtype: np.dtype[Any]  # of the tiles
    absent: Shape
    extents: tuple[tuple[range, ...], ...]  # of the blocks, along each axis
    padding_mode: str

    def plan(self, wanted: Sequence[range]) -> tuple[Gathering, list[Any]]:
        """For a tile that may reach into the padding. Also gives the keys of its blocks."""
        pieces = tuple(
            tuple(_padded_pieces(part, extents, self.padding_mode))
            for axis, (part, extents) in enumerate(zip(wanted, self.extents, strict=True))
            if axis not in self.absent
        )
        keys = [
            self.name if self.is_store else (self.name, *(piece.block for piece in each))
            for each in product(*pieces)
        ]
        return Gathering(tuple(map(len, wanted)), self.dtype, self.absent, pieces), keys


class TileSource:
    """An argument that tiles are read from, seen with a size of 1 in each axis that it lacks."""

    def __init__(self, name: str, value: Any) -> None:
        if is_dask_collection(value):
            value = dask.array.asarray(value)
        elif hasattr(value, "__dlpack__"):
            value = view(name, value)
        elif not all(hasattr(value, each) for each in ("shape", "dtype", "__getitem__")):
            raise TypeError(
                f"{name} must be a Dask array, or an array that can be sliced, such as Zarr's, "
                f"got {type(value).__name__}"
            )
        if any(map(isnan, value.shape)):
            raise ValueError(
                f"the chunks of {name} must have known sizes; call its compute_chunk_sizes()"
            )
        self._name, self._array, self.absent = name, value, tuple[int, ...]()
        self._is_store = not is_dask_collection(value)
        self._key, self.graph, self.layers = (_as_layer if self._is_store else layers_of)(value)
        self.shape: Shape = tuple(value.shape)
        chunks = getattr(value, "chunks", None) or "auto"
        self.chunks: tuple[Shape, ...] = normalize_chunks(chunks, self.shape, dtype=value.dtype)

    def add_axes(self, axes: Shape) -> None:
        chunks = list(self.chunks)
        for axis in axes:
            chunks.insert(axis, (1,))
        self.absent, self.chunks, self.shape = axes, tuple(chunks), tuple(map(sum, chunks))

    def edges(self, axis: int) -> list[int]:
        """Where its chunks meet, without the ends of the axis."""
        return sorted({*accumulate(self.chunks[axis])} - {0, self.shape[axis]})

    def blocks(self, dtype: np.dtype[Any], padding_mode: str = "zeros") -> Blocks:
        own = np.dtype(self._array.dtype)
        if dtype.kind in "iu" and not np.can_cast(own, dtype):
            raise TypeError(f"{self._name} must fit the model's {dtype} as it is, got {own}")
        if own.kind not in "biu" and not np.can_cast(own, dtype):
            raise TypeError(
                f"{self._name} must hold integers, or floats no wider than the weights' {dtype}, "
                f"got {own}"
            )
        chunks = [(size,) for size in self.shape] if self._is_store else self.chunks
        extents = tuple(ranges_between(list(accumulate(sizes, initial=0))) for sizes in chunks)
        return Blocks(self._key, self._is_store, dtype, self.absent, extents, padding_mode)


def _as_layer(store: Any) -> tuple[str, HighLevelGraph, tuple[str, ...]]:
    """As `layers_of`. Hashing a store would read it, so only a small array is named by content."""
    is_small = isinstance(store, np.ndarray) and store.nbytes <= _MOST_HASHED
    key = f"store-{tokenize(store) if is_small else uuid4().hex}"
    return key, HighLevelGraph.from_collections(key, Tasks({key: DataNode(key, store)})), (key,)


def ranges_between(edges: Sequence[int]) -> tuple[range, ...]:
    return tuple(range(*ends) for ends in pairwise(edges))


def meeting(wanted: range, extents: Sequence[range]) -> range:
    """The numbers of the extents that overlap it. Both their starts and their stops are sorted."""
    first = bisect_right(extents, wanted.start, key=attrgetter("stop"))
    return range(first, bisect_left(extents, wanted.stop, key=attrgetter("start")))


def pieces_of(wanted: range, extents: Sequence[range]) -> Iterator[Piece]:
    for block in meeting(wanted, extents):
        extent = extents[block]
        if common := range(max(wanted.start, extent.start), min(wanted.stop, extent.stop)):
            yield Piece(block, within(common, extent.start), within(common, wanted.start))


def within(part: range, origin: int) -> slice:
    return slice(part.start - origin, part.stop - origin)


def _padded_pieces(wanted: range, extents: Sequence[range], mode: str) -> Iterator[Piece]:
    yield from pieces_of(wanted, extents)
    size = extents[-1].stop
    before = range(wanted.start, min(wanted.stop, 0))
    after = range(max(wanted.start, size), wanted.stop)
    for border in filter(None, (before, after) if mode != "zeros" else ()):
        first, last = (_copied(place, size, mode) for place in (border[0], border[-1]))
        targets = range(border.start - wanted.start, border.stop - wanted.start)
        targets = targets if first <= last else targets[::-1]  # stores cannot read backwards
        for piece in pieces_of(range(min(first, last), max(first, last) + 1), extents):
            part = targets if first == last else targets[piece.target]
            stop = None if part.stop < 0 else part.stop
            yield piece._replace(target=slice(part.start, stop, part.step))


def _copied(place: int, size: int, mode: str) -> int:
    """The element that a place in the padding repeats."""
    if mode == "circular":
        return place % size
    nearest = 0 if place < 0 else size - 1
    if mode == "replicate":
        return nearest
    distance = abs(place - nearest) - (mode == "symmetric")
    return distance if place < 0 else nearest - distance
