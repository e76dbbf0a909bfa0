"""The task graph: one task that brings the model, one for each tile, and one for each chunk.

Tasks are made only when Dask asks for them. None but the first holds any weights.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple
from uuid import uuid4

import cloudpickle
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from faltung.api.arrays import Array
from faltung.dask._cuts import Cut, Share
from faltung.dask._layers import Grid, Tasks, as_array
from faltung.dask._sources import Blocks, Gathering, Piece, TileSource, meeting, pieces_of, within
from faltung.pickles import stored
from faltung.problem.nest import Shape

Runner = Callable[..., Sequence[Array]]
_SIGMAS_A_TILE = 8  # as sliding-window inference in medical imaging has it
_WHOLE = Piece(0, slice(None), slice(None))


class Unpicklable:
    """A runner that cannot be pickled."""


class Operand(NamedTuple):
    """`reads` has, for each axis, what each tile along it reads."""

    source: TileSource
    blocks: Blocks
    reads: Sequence[Sequence[range]]


@stored("dask.Output")
class Output(NamedTuple):
    """Only the sizes of axes that are left whole matter."""

    shape: Shape
    dtype: np.dtype[Any]


def lazy_arrays(
    label: str,
    runner: Runner,
    operands: Sequence[Operand],
    cuts: Sequence[Cut],
    outputs: Sequence[Output],
    drops_batch: bool,
) -> list[Any]:
    """The outputs of `runner`, which takes a tile of each operand."""
    bringing = _model_task(f"{label}-model", runner)
    model = bringing.key
    reading = [(operand.blocks, operand.reads) for operand in operands]
    token = tokenize(model, pickle.dumps((reading, cuts, drops_batch)))
    tiles = f"{label}-tile-{token}"
    graph = HighLevelGraph.merge(*(operand.source.graph for operand in operands))
    counts = tuple(len(cut.reads) for cut in cuts)
    layers = dict(graph.layers) | {
        model: Tasks({model: bringing}),
        tiles: Grid(tiles, counts, partial(_tile_task, model, reading, cuts, len(outputs))),
    }
    read = {name for operand in operands for name in operand.source.layers}
    needs = dict(graph.dependencies) | {model: set(), tiles: {model, *read}}
    arrays = []
    for number, (shape, dtype) in enumerate(outputs):
        name, shares = f"{label}-{tokenize(token, number)}", _shares(cuts, number)
        by_axis = {share.axis: tuple(map(len, share.chunks)) for share in shares if share}
        chunks = [by_axis.get(axis, (size,)) for axis, size in enumerate(shape)]
        dropped = int(drops_batch and chunks[:1] == [(1,)])
        task = partial(_chunk_task, tiles, number, shares, chunks, dropped, dtype)
        grid = Grid(name, tuple(map(len, chunks[dropped:])), task)
        whole = HighLevelGraph(layers | {name: grid}, needs | {name: {tiles}})
        meta = np.empty((0,) * (len(chunks) - dropped), dtype)
        arrays.append(as_array(whole, name, tuple(chunks[dropped:]), meta))
    return arrays


@stored("dask.Crop")
class _Crop(NamedTuple):
    """What a tile keeps along one axis of a result."""

    axis: int
    kept: slice
    neighbours: Shape  # where the tiles that overlap it start, relative to it; it is among them


def _model_task(label: str, runner: Runner) -> Any:
    if isinstance(runner, Unpicklable):
        return DataNode(f"{label}-{uuid4().hex}", runner)
    parcel = cloudpickle.dumps(runner)
    return Task(f"{label}-{tokenize(parcel)}", pickle.loads, parcel)


def _shares(cuts: Sequence[Cut], output: int) -> list[Share | None]:
    return [cut.shares[output] if cut.shares else None for cut in cuts]


@stored("dask.tile_task")
def _tile_task(
    model: str,
    operands: Sequence[tuple[Blocks, Sequence[Sequence[range]]]],
    cuts: Sequence[Cut],
    outputs: int,
    key: Any,
) -> Task:
    def crop(share: Share, i: int) -> _Crop:
        own = share.kept[i]
        starts = tuple(share.kept[other].start - own.start for other in meeting(own, share.kept))
        return _Crop(share.axis, within(own, share.origins[i]), starts)

    index = key[1:]
    plans = [
        blocks.plan([along[i] for along, i in zip(reads, index, strict=True)])
        for blocks, reads in operands
    ]
    crops = [
        [crop(share, i) for share, i in zip(_shares(cuts, n), index, strict=True) if share]
        for n in range(outputs)
    ]
    blocks = [TaskRef(block) for _, keys in plans for block in keys]
    return Task(key, _run_tile, TaskRef(model), [plan for plan, _ in plans], crops, *blocks)


@stored("dask.run_tile")
def _run_tile(
    runner: Runner, gatherings: Sequence[Gathering], crops: Sequence[Sequence[_Crop]], *blocks: Any
) -> list[Array]:
    rest = iter(blocks)
    results = runner(*(each.gather(list(islice(rest, each.blocks))) for each in gatherings))
    return list(map(_cropped, results, crops))


def _cropped(result: Array, crops: Sequence[_Crop]) -> Array:
    """A copy, since a view would keep the halo in memory."""
    kept = {crop.axis: crop.kept for crop in crops}
    part = np.array(result[tuple(kept.get(axis, slice(None)) for axis in range(result.ndim))])
    for axis, _, neighbours in crops:
        if len(neighbours) > 1:
            np.moveaxis(part, axis, -1)[...] *= _weights(part.shape[axis], neighbours)
    return part


def _weights(size: int, neighbours: Shape) -> Array:
    """A Gaussian, over the sum of all. Tiles lie on a grid, so that sum factors by axis."""

    def bell(start: int) -> Array:
        distance = (np.arange(size) - start - (size - 1) / 2) / size
        return np.exp(-0.5 * (distance * _SIGMAS_A_TILE) ** 2) * (abs(distance) < 0.5)  # type: ignore[no-any-return]

    return bell(0) / sum(map(bell, neighbours))


@stored("dask.chunk_task")
def _chunk_task(
    tiles: str,
    output: int,
    shares: Sequence[Share | None],
    chunks: Sequence[Shape],
    dropped: int,
    dtype: np.dtype[Any],
    key: Any,
) -> Task:
    index = (0,) * dropped + key[1:]
    shape = tuple(sizes[i] for sizes, i in zip(chunks, index, strict=True))
    pieces = [
        tuple(pieces_of(share.chunks[index[share.axis]], share.kept)) if share else (_WHOLE,)
        for share in shares
    ]
    axes = [share and share.axis for share in shares]
    parts = [TaskRef((tiles, *(piece.block for piece in each))) for each in product(*pieces)]
    return Task(key, _add_up, output, Output(shape, dtype), dropped, axes, pieces, *parts)


@stored("dask.add_up")
def _add_up(
    output: int,
    chunk: Output,
    dropped: int,
    axes: Sequence[int | None],
    pieces: Sequence[Sequence[Piece]],
    *tiles: Sequence[Array],
) -> Array:
    """`axes` and `pieces` go by the axes of the input."""
    if len(tiles) == 1 and tiles[0][output].shape == chunk.shape:
        return tiles[0][output].reshape(chunk.shape[dropped:])
    total = np.zeros(*chunk)
    for results, each in zip(tiles, product(*pieces), strict=True):
        by_axis = dict(zip(axes, each, strict=True))
        _, source, target = zip(*(by_axis.get(a, _WHOLE) for a in range(total.ndim)), strict=True)
        total[target] += results[output][source]
    return total.reshape(chunk.shape[dropped:])
