"""A channel shuffle: the columns of several matrices, taken in turn."""

from __future__ import annotations

from collections.abc import Sequence

from faltung.jit.builder import Builder
from faltung.jit.integers import minimum
from faltung.jit.runner import Worker
from faltung.jit.vectors import Vector
from faltung.kernels.matrices import Rows


def interleaving_kernel(builder: Builder, worker: Worker, of: Rows) -> None:
    """The shape is each operand's, whose rows hold a vector at least. The last one may overlap."""
    columns, lanes = of.shape[1], builder.target.lanes(of.dtype)
    for arrays, top, end in of.blocks(builder, worker):
        for row in builder.range(end, top):
            y, *lines = (each.at(row, 0) for each in arrays)
            for first in builder.range(columns, step=lanes):
                start = minimum(first, columns - lanes)
                vectors = [line.load(start, None) for line in lines]
                for i in range(len(lines)):
                    y.store(_in_turn(vectors, i * lanes), start * len(lines) + i * lanes, None)


def _in_turn(vectors: Sequence[Vector], first: int) -> Vector:
    """One vector of the interleaved lanes, from the `first` on."""
    count, lanes = len(vectors), vectors[0].lanes
    places = [divmod(first + lane, count) for lane in range(lanes)]
    mixed, held = vectors[0], [lane for lane, _ in places]
    for index, vector in enumerate(vectors[1:], 1):
        picks = [lanes + lane if own == index else held[i] for i, (lane, own) in enumerate(places)]
        mixed, held = mixed.shuffle(vector, picks), list(range(lanes))
    return mixed
