"""The register tile's product for one row of x, as in a classifier at a batch of one.

A tile would repeat the row to keep the FMA units busy. Here several panels do that, and each is a
stream of weights of its own. The terms come in the tile's order, so the sums are the same.
"""

from __future__ import annotations

from dataclasses import replace

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.dot_products import add_dot
from faltung.kernels.skipping import panels_at_once
from faltung.kernels.tile import Product, Series, Store, Tile, finish_rows, offset_at


@routine
def multiply_row(
    builder: Builder, tile: Tile, of: Product, series: Series, store: Store | None
) -> int:
    """As `multiply`, for the first panels of the series. Returns how many."""
    group = panels_at_once(tile)
    wide, done = replace(tile, vectors=group * tile.vectors), series.count // group * group
    x = (of.x + offset_at(of.rows, 0)).cast(of.w.dtype, of.x.storage)
    for first in builder.range(done, step=group):
        totals = [builder.variable(builder.zero(of.w.dtype)) for _ in range(wide.vectors)]
        for d in builder.range(of.depth):
            value = (x + offset_at(of.steps, d)).broadcast()
            for j, total in enumerate(totals):
                panel, k = divmod(j * tile.lanes, tile.width)
                w = (of.w + ((first + panel) * series.w + d * tile.width + k)).load()
                if tile.terms:
                    total.value = add_dot(total.value, value, w, tile.terms)
                else:
                    total.value = value.fma(w, total.value)
        sums = of.sums + first * series.sums
        finish_rows(builder, wide, of, [0], totals, sums, store, first * tile.width)
    return done
