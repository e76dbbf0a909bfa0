"""What a gradient's arguments leave out: the groups from its shape, or its shape from groups."""

from __future__ import annotations

from typing import Any, NamedTuple

from faltung.problem import layout
from faltung.problem.checks import choice, integer, integers, is_sequence
from faltung.problem.geometry import Shape, check_ranks, make_geometry


class Inferred(NamedTuple):
    """`shape` is the gradient's. `assumption` is a warning's text, if there was a choice."""

    shape: Shape
    groups: int
    assumption: str | None


def infer(
    direction: str,
    first: Shape,
    second: Shape,
    shape: Any,
    *,
    groups: int | None,
    data_format: str,
    **geometry: Any,
) -> Inferred:
    """From the shapes of (dy, w) or (x, dy). Whether all of it agrees is for `Problem` to check."""
    choice("data_format", data_format, layout.DATA_FORMATS)
    name = "x_shape" if direction == "dgrad" else "w_shape"
    if shape is not None:
        shape = integers(name, shape, 0)
        x, w = (shape, second) if direction == "dgrad" else (first, shape)
        return Inferred(shape, _groups_of(x, w, data_format) if groups is None else groups, None)

    count = 1 if groups is None else integer("groups", groups, minimum=1)
    solve = _input_shape if direction == "dgrad" else _weight_shape
    shape, choices = solve(first, second, data_format, groups=count, **geometry)
    doubts = ["groups=1"] if groups is None else []
    if ambiguous := any(len(sizes) > 1 for sizes in choices):
        ranges = ", ".join(f"{r[0]} to {r[-1]}" if len(r) > 1 else str(r[0]) for r in choices)
        what = "spatial" if direction == "dgrad" else "kernel"
        doubts.append(f"a {what} size, which with this stride could be any of ({ranges})")
    assumption = (
        f"conv_{direction} assumed {' and '.join(doubts)}, so that {name}={shape}; "
        f"pass {name if ambiguous else f'{name} or groups'} to override this"
    )
    return Inferred(shape, count, assumption if doubts else None)


def _groups_of(x: Shape, w: Shape, data_format: str) -> int:
    check_ranks("x", x, w)
    rank = len(w) - 2
    channels = layout.as_image(x, rank, data_format)[1]
    each = layout.as_weights(w, data_format)[1]
    if channels == 0 or channels % each:
        raise ValueError(
            f"x has {channels} channels, which no number of groups makes of the {each} that w "
            f"takes per group: the shapes are {x} and {w}"
        )
    return channels // each


def _input_shape(
    dy: Shape, w: Shape, data_format: str, **settings: Any
) -> tuple[Shape, list[range]]:
    """The size that the transposed convolution gives, and all the sizes that fit."""
    check_ranks("dy", dy, w)
    geometry = make_geometry(layout.as_weights(w, data_format), **settings)
    batch, _, *outputs = layout.as_image(dy, len(w) - 2, data_format, batch=1)
    if geometry.keeps_size:
        sizes = [count * step for count, step in zip(outputs, geometry.stride, strict=True)]
        least = [size - step + 1 for size, step in zip(sizes, geometry.stride, strict=True)]
    else:
        least = list(geometry.sizes_read(tuple(outputs)))
        sizes = [max(size, 1) for size in least]
    choices = [range(max(n, 1), n + step) for n, step in zip(least, geometry.stride, strict=True)]
    if 0 in outputs or not all(choices):
        raise ValueError(f"no x gives dy of shape {dy} with w of shape {w} and this geometry")
    image = (batch, geometry.w_shape[1] * geometry.groups, *sizes)[len(w) - len(dy) :]
    axes = layout.image_axes(len(w) - 2, len(w) == len(dy), data_format)
    return layout.place(image, axes), choices


def _weight_shape(
    x: Shape, dy: Shape, data_format: str, **settings: Any
) -> tuple[Shape, list[range]]:
    """The kernel that leaves the least of x unread, and all the kernels that fit."""
    rank, groups = _rank(x, dy, settings), settings["groups"]
    _, channels, *sizes = layout.as_image(x, rank, data_format)
    _, filters, *outputs = layout.as_image(dy, rank, data_format)
    if channels % groups or filters % groups:
        raise ValueError(
            f"groups={groups} must divide the {channels} channels of x and the {filters} of dy"
        )
    geometry = make_geometry((filters, channels // groups, *[1] * rank), **settings)
    if geometry.keeps_size:
        raise ValueError(f"w_shape is needed: with padding={geometry.padding!r}, any kernel fits")
    # With a single tap, this much of x would be left over. Each further tap takes some of it.
    spare = [n - read for n, read in zip(sizes, geometry.sizes_read(tuple(outputs)), strict=True)]
    full, choices = geometry.padding == "full", []
    for left, step, gap in zip(spare, geometry.stride, geometry.dilation, strict=True):
        low, high = (-left, step - 1 - left) if full else (left - step + 1, left)
        choices.append(range(max(-(-low // gap), 0) + 1, high // gap + 2))
    if not all(choices):
        raise ValueError(f"no kernel takes x of shape {x} to dy of shape {dy} with this geometry")
    kernel = [taps[0 if full else -1] for taps in choices]
    weights = (filters, channels // groups, *kernel)
    return layout.place(weights, layout.weight_axes(rank, data_format)), choices


def _rank(x: Shape, dy: Shape, settings: dict[str, Any]) -> int:
    """Without weights to tell, the first axis is the batch unless the geometry counts it."""
    if len(x) != len(dy) or not 2 <= len(x) <= 5:
        raise ValueError(
            f"x and dy must both have channels and one to three spatial axes, "
            f"and both or neither a batch, got shapes {x} and {dy}"
        )
    counts = [len(value) for value in settings.values() if is_sequence(value)]
    unbatched = len(x) == 2 or (len(x) < 5 and len(x) - 1 in counts)
    return len(x) - 2 + unbatched
