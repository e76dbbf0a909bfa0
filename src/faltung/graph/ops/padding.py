"""Padding: a copy, and then each border from what is there already."""

from __future__ import annotations

from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.node import Inferred, Op
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.graph.sizes import Extents, are_known
from faltung.pickles import stored
from faltung.problem.formula import Term
from faltung.problem.frozen import dataclass


@stored("graph.Pad")
@dataclass(frozen=True)
class Pad(Op):
    """`mode` is "constant", or a convolution's padding mode other than "zeros"."""

    pairs: tuple[tuple[Any, Any], ...]
    mode: str
    fill: float = 0.0
    selects = True

    def infer(self, *shapes: Extents) -> Inferred:
        extents = []
        for size, pair in zip(shapes[0], self.pairs, strict=True):
            lacks_values = size == 0 and self.mode != "constant"
            if are_known(pair) and (min(pair) < 0 or (lacks_values and any(pair))):
                raise ValueError(f"a size of {size} cannot have {self.mode} padding of {pair}")
            known = are_known(size, pair)
            extents.append(size if pair == (0, 0) else size + sum(pair) if known else None)
        return extents

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        return self.write(site, inputs[0], site.result(inputs[0].order))

    def fold(self, *arrays: Array) -> Array | None:
        if self.mode != "constant" or not self.pairs:
            return None
        return np.pad(arrays[0], self.pairs, constant_values=self.fill)

    def write(self, site: Site, x: Placed, y: Placed) -> Placed:
        regions = [y]  # each without the borders of one more axis
        for axis, (size, (before, _)) in enumerate(zip(x.shape, self.pairs, strict=True)):
            regions.append(regions[-1].sliced(axis, range(before, before + size)))
        site.copy(x, regions.pop())
        for axis, region in reversed(list(enumerate(regions))):
            size, before = x.shape[axis], self.pairs[axis][0]
            for outwards in (range(before, y.shape[axis]), range(before + size)[::-1]):
                self._extend(site, region.sliced(axis, outwards), axis, size)
        return y

    def _extend(self, site: Site, y: Placed, axis: int, size: int) -> None:
        """Fill an axis from its first `size` elements. Each round doubles what can be copied."""
        filled = size
        while left := y.shape[axis] - filled:
            if self.mode == "constant":
                border = y.sliced(axis, range(filled, filled + left))
                site.map((Term("copy", (self.fill,)),), [], border)
                return
            if self.mode == "replicate" or size == 1:
                read, count = range(filled - 1, filled), left
            else:
                mirrored = range(filled - (self.mode == "reflect"))[::-1]
                read = (range(filled) if self.mode == "circular" else mirrored)[:left]
                count = len(read)
            border = y.sliced(axis, range(filled, filled + count))
            site.copy(y.sliced(axis, read).broadcast(border.shape), border)
            filled += count
