"""A whole network on a chunked array, tile by tile."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from fractions import Fraction
from math import prod
from typing import Any

from dask.array.core import PerformanceWarning

from faltung.dask._cuts import ExactCuts, Growth, blended, whole
from faltung.dask._models import Model, as_model
from faltung.dask._sources import TileSource
from faltung.dask._tasks import Operand, lazy_arrays
from faltung.graph.analysis.reach import NotLocalError, Reach
from faltung.pickles import stored
from faltung.problem import layout
from faltung.problem.checks import choice, integer, is_sequence
from faltung.problem.errors import UnsupportedError
from faltung.problem.geometry import PerAxis
from faltung.problem.nest import Shape

_MUCH_EXTRA_WORK = 4.0
_PROBE = 5040 * 64  # what a tile is grown by, on paper; any usual stride divides it
_USUAL_ALIGNMENTS = 2, 4, 8, 16, 32, 64, 128


@stored("dask.Tiling")
@dataclass(frozen=True)
class TilingReport:
    """How `apply` cuts a volume. Tuples have an entry for each spatial axis.

    tiles: how many there are in all.
    tile: the most that the model is given at once.
    halo: what a tile reads before and after an aligned chunk.
    alignment: tiles start at multiples of this. Like the halo, it is None where none is exact.
    overlap: that of blended tiles, or None if the result is exact.
    extra_work: 0.5 if the tiles together hold 50% more than the volume.
    """

    tiles: int
    tile: Shape
    halo: tuple[tuple[int, int] | None, ...]
    alignment: tuple[int | None, ...]
    overlap: Shape | None
    extra_work: float

    def __str__(self) -> str:
        halo = " x ".join("none" if pair is None else f"{pair[0]}+{pair[1]}" for pair in self.halo)
        how = (
            f"exact with a halo of {halo} and an alignment of {_by(self.alignment)}"
            if self.overlap is None
            else f"blended over {_by(self.overlap)}"
        )
        tiles = f"{self.tiles} tile{'s' * (self.tiles != 1)} of up to {_by(self.tile)}"
        return f"{tiles}, {how}: {self.extra_work:.0%} extra work"


def apply(
    model: Any,
    x: Any,
    *,
    tile: PerAxis | None = None,
    overlap: PerAxis | None = None,
    data_format: str = "channels_first",
    threads: int = 1,
) -> Any:
    """model(x), lazily and tile by tile. Without `overlap`, it is what the whole of x would give.

    model: a compiled `Graph`, an `InferenceSession`, or an ONNX model's path or bytes, with one
        input. If no halo makes its tiles exact, `UnsupportedError` names the node.
    x: (N, C, *spatial), where N, or both N and C, may be left out. It is a Dask array, or an array
        that can be sliced, such as Zarr's. Integers are converted to the model's dtype.
    tile: the most that the model is given, with the halo: an integer, or one for each spatial axis.
        The default is the size that the model fixes, or else a chunk of x and its halo.
    overlap: blend tiles that overlap by so much with Gaussian weights, and derive no halo.
    data_format: "channels_last" if both x and the model have (N, *spatial, C).
    threads: for each task. Dask already runs one task on each core.

    Returns a Dask array, or a tuple of them where the model has several outputs. It lacks N if x
    does. `tiling` tells how the work is cut.
    """
    job = _Job(as_model(model, threads), TileSource("x", x), tile, overlap, data_format)
    if (report := job.report()).extra_work > _MUCH_EXTRA_WORK:
        message = f"{report}; a larger `tile` would waste less"
        warnings.warn(message, PerformanceWarning, stacklevel=2)
    return job.arrays()


def tiling(
    model: Any,
    x: Any,
    *,
    tile: PerAxis | None = None,
    overlap: PerAxis | None = None,
    data_format: str = "channels_first",
) -> TilingReport:
    """The halo, the alignment and the extra work of `apply` with these arguments.

    x is (N, C, *spatial), as there. Its values are not read.
    """
    return _Job(as_model(model, 1), TileSource("x", x), tile, overlap, data_format).report()


class _Job:
    def __init__(
        self, model: Model, x: TileSource, tile: Any, overlap: Any, data_format: str
    ) -> None:
        self._model, self._x = model, x
        self._declared = declared = model.shape or (None,) * len(x.shape)
        self._spatial = self._fit_axes(choice("data_format", data_format, layout.DATA_FORMATS))
        self._blocks = x.blocks(model.dtype)
        self._tiles = {axis: size for axis, size in enumerate(declared) if size is not None}
        for axis, size in self._per_axis("tile", tile, 1).items():
            if self._tiles.setdefault(axis, size) != size:
                raise ValueError(
                    f"tile must be {declared[axis]} on axis {axis}, which the model fixes, "
                    f"got {size}"
                )
        self._overlaps = self._per_axis("overlap", overlap, 0)
        self._exact: dict[int, ExactCuts] = {}
        self._cuts = [whole(size) for size in x.shape]
        if self._overlaps:
            self._cut_to_blend()
        else:
            self._cut_exactly()

    def arrays(self) -> Any:
        operand = Operand(self._x, self._blocks, [cut.reads for cut in self._cuts])
        model, drops_batch = self._model, 0 in self._x.absent
        arrays = lazy_arrays(
            "apply", model.runner, [operand], self._cuts, self._outputs, drops_batch
        )
        return arrays[0] if model.single else tuple(arrays)

    def report(self) -> TilingReport:
        read, size = prod(sum(map(len, cut.reads)) for cut in self._cuts), prod(self._x.shape)
        found = [self._exact.get(axis) for axis in self._spatial]
        return TilingReport(
            tiles=prod(len(cut.reads) for cut in self._cuts),
            tile=tuple(max(map(len, self._cuts[axis].reads)) for axis in self._spatial),
            halo=tuple(each.halo if each else None for each in found),
            alignment=tuple(each.alignment if each else None for each in found),
            overlap=tuple(self._overlaps.values()) or None,
            extra_work=read / size - 1 if size else 0.0,
        )

    def _fit_axes(self, data_format: str) -> Shape:
        """Give x the axes that it lacks, and find the spatial ones."""
        x, declared, given = self._x, self._declared, self._x.shape
        if len(declared) < 3 or not 0 <= len(declared) - len(given) <= 2:
            raise ValueError(
                "the model must take a batch, channels and spatial axes, of which x may lack the "
                f"first or the first two; their shapes are {declared} and {given}"
            )
        axes = layout.image_axes(len(declared) - 2, True, data_format)
        x.add_axes(axes[: len(declared) - len(given)])
        if declared[axes[1]] not in (None, x.shape[axes[1]]):
            raise ValueError(
                f"the model takes {declared[axes[1]]} channels on axis {axes[1]} of {declared}, "
                f"but x of shape {given} has {x.shape[axes[1]]}"
            )
        for axis, (fixed, size) in enumerate(zip(declared, x.shape, strict=True)):
            if fixed is not None and size < fixed:
                raise ValueError(
                    f"the model takes a size of {fixed} on axis {axis}, but x has only {size}; "
                    "pad it"
                )
        return axes[2:]

    def _per_axis(self, name: str, value: Any, minimum: int) -> dict[int, int]:
        if value is None:
            return {}
        values = list(value) if is_sequence(value) else [value] * len(self._spatial)
        if len(values) != len(self._spatial):
            raise ValueError(
                f"{name} must be an integer or have one entry per spatial axis, "
                f"of which there are {len(self._spatial)}, got {value!r}"
            )
        return {a: integer(name, v, minimum) for a, v in zip(self._spatial, values, strict=True)}

    def _cut_exactly(self) -> None:
        x, network = self._x, self._model.network
        shape = tuple(fixed or size for fixed, size in zip(self._declared, x.shape, strict=True))
        advice = "pass `tile` and `overlap` to blend tiles instead"
        if network is None:
            raise UnsupportedError(f"no halo can be derived: {self._model.obstacle}; {advice}")
        self._check_whole(shape)
        self._outputs = self._model.outputs(shape)
        for axis in (0, *self._spatial):
            size, tile, edges = x.shape[axis], self._tiles.get(axis), x.edges(axis)
            is_cut = bool(edges) if tile is None else tile < size
            try:
                if is_cut or (axis and 0 not in shape):
                    exact = self._exact[axis] = ExactCuts(Reach(network, shape, axis), size, axis)
                if is_cut:
                    self._cuts[axis] = exact.along(edges) if tile is None else exact.into(tile)
            except NotLocalError as obstacle:
                if is_cut:
                    raise UnsupportedError(f"{obstacle}; {advice}") from None

    def _check_whole(self, shape: Shape) -> None:
        """Where the model refuses the whole volume, there is no result for tiles to match."""
        refusal = self._refusal(shape)
        if refusal is None:
            return
        free = [axis for axis in self._spatial if self._declared[axis] is None]
        padded = (
            tuple(size + -size % step * (axis in free) for axis, size in enumerate(shape))
            for step in _USUAL_ALIGNMENTS
        )
        fitting = next((each for each in padded if self._refusal(each) is None), None)
        advice = (
            f"; pad its spatial axes to {layout.pick(fitting, self._spatial)}" if fitting else ""
        )
        raise ValueError(f"the model cannot take x of shape {self._x.shape}: {refusal}{advice}")

    def _refusal(self, shape: Shape) -> ValueError | None:
        try:
            self._model.outputs(shape)
        except ValueError as error:
            return error
        return None

    def _cut_to_blend(self) -> None:
        x, tiles = self._x, {0: 1} | self._tiles
        if not tiles.keys() >= set(self._spatial):
            raise ValueError("overlap needs a `tile` too, since the model does not fix its size")
        shape = tuple(min(tiles.get(axis, size), size) for axis, size in enumerate(x.shape))
        try:
            self._outputs = self._model.outputs(shape)
        except ValueError as error:
            raise ValueError(f"the model cannot take a tile of shape {shape}: {error}") from None
        for axis, overlap in ({0: 0} | self._overlaps).items():
            if shape[axis] < x.shape[axis]:
                growths = self._growths(shape, axis)
                self._cuts[axis] = blended(axis, x.shape[axis], shape[axis], overlap, growths)

    def _growths(self, tile: Shape, axis: int) -> list[Growth]:
        shapes = [output.shape for output in self._outputs]
        if self._model.network is None or self._declared[axis] is not None:
            return [_covering(shape, tile, axis) for shape in shapes]
        larger = self._model.outputs((*tile[:axis], tile[axis] + _PROBE, *tile[axis + 1 :]))
        return [_grown(a, b.shape, axis) for a, b in zip(shapes, larger, strict=True)]


def _grown(output: Shape, larger: Shape, axis: int) -> Growth:
    """From what a larger tile gives, which tells a crop from a change of scale."""
    grown = [a for a, size in enumerate(output) if larger[a] != size]
    if len(grown) != 1:
        raise _no_map(output, axis)
    (own,) = grown
    return Growth(own, output[own], Fraction(larger[own] - output[own], _PROBE))


def _covering(output: Shape, tile: Shape, axis: int) -> Growth:
    """Where no other size can be tried, an output is taken to cover its tile."""
    scale = Fraction(output[axis], tile[axis]) if len(output) == len(tile) else Fraction(0)
    if not scale or 1 not in scale.as_integer_ratio():
        raise _no_map(output, axis)
    return Growth(axis, output[axis], scale)


def _no_map(output: Shape, axis: int) -> UnsupportedError:
    return UnsupportedError(
        f"tiles cannot be blended along axis {axis}: an output of shape {output} "
        "is no map of a tile"
    )


def _by(sizes: tuple[int | None, ...]) -> str:
    return " x ".join("none" if size is None else str(size) for size in sizes)
