"""Taking a census of images: as the sequel of the convolution that makes one, or in a pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from faltung.algorithms.base import Blocks
from faltung.algorithms.shapes import even_part
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.jit.integers import Const, ceil_div, round_up
from faltung.jit.steps import Step
from faltung.kernels.census import Census, Records, Sequel, census_kernel
from faltung.problem.nest import Slot, View, dense_strides

_FEWEST_PIXELS = 48  # in a convolution's block. With fewer, the records would cost what it saves


class Form(NamedTuple):
    """Of a census: what makes it, the rows of its records, and the pixels of a block in a pass."""

    make: Callable[[Records, tuple[View, ...], int], Census]
    rows: int
    pixels: int


def by_pixel(x: Placed) -> Placed | None:
    """As (N, pixels, C), if it has elements, and its rows are contiguous or one number."""
    if x.strides[1] not in (0, 1) or 0 in x.shape:
        return None
    shape = x.shape[0], prod(x.shape[2:]), x.shape[1]
    return x.transposed((0, *range(2, len(x.shape)), 1)).reshaped(shape)


def take_census(
    site: Site, form: Form, images: Sequence[Placed], over_batch: bool, written: Placed | None
) -> Placed:
    """The records, as (N or 1, blocks, rows, C). The images, of which it may write one, are
    `by_pixel`."""
    batch, pixels, channels = images[0].shape
    blocks = site.blocks_before(images, written)
    is_sequel = blocks is not None and _suits(blocks, images, over_batch)
    if not (blocks and is_sequel):
        blocks = Blocks((batch, 1, 1, pixels), (1, 1, 1, even_part(pixels, form.pixels)), channels)
    count, samples = prod(map(ceil_div, blocks.pixels, blocks.block)), 1 if over_batch else batch
    pitch, slot = round_up(channels, site.lanes(site.dtype)), len(Slot) if is_sequel else 1
    records = site.temporary((samples, count // samples, form.rows, pitch), (0, 1, 2, 3))
    views = tuple(_view(site, x, at, blocks) for at, x in enumerate(images, slot + 1))
    ahead = Const(0) if is_sequel else blocks.block[3]
    census = form.make(Records(slot, site.dtype, Const(form.rows), pitch), views, ahead)
    if is_sequel:
        large = {x: view for x, view in zip(images, views, strict=True) if x.strides[1]}
        others = [view for x, view in large.items() if x != written and len(images) > 1]
        site.add_sequel(Sequel(census, (*others,)), [records, *images])
    else:
        step = Step(census_kernel, (census, *blocks), count)
        site.sweep(step, [records, *images], prod(images[0].shape))
    return records.sliced(3, range(channels))


def _suits(blocks: Blocks, images: Sequence[Placed], over_batch: bool) -> bool:
    batch, pixels, channels = images[0].shape
    if blocks.channels != channels or prod(blocks.block) < _FEWEST_PIXELS:
        return False
    if blocks.pixels[0] == batch:
        return over_batch or blocks.block[0] == 1
    return over_batch and all(x.strides[0] == pixels * x.strides[1] for x in images)


def _view(site: Site, x: Placed, slot: int, blocks: Blocks) -> View:
    sample, row, channel = x.strides
    *outer, _ = dense_strides(blocks.pixels, row)
    if blocks.pixels[0] == x.shape[0]:
        outer[0] = sample
    dtype = None if x.dtype == site.dtype else x.dtype.name
    return View(slot, 0, Const(channel), (*outer, row or Const(0)), 0, dtype)
