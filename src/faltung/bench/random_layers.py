"""The `random` workload: seeded layers of the kinds that public networks have."""

import math
from collections.abc import Callable, Iterator
from itertools import cycle
from random import Random
from typing import NamedTuple

from faltung.bench.layers import Layer, image_shape, label, usual_problem
from faltung.problem.geometry import Shape

MOST_FLOP = 400e6
_MOST_VALUES = 4 << 20  # In an operand. Layers with little arithmetic would have no other limit.

_WIDTHS = (16, 24, 32, 32, 48, 64, 64, 96, 128, 128, 160, 192, 256, 256, 384, 512, 768, 1024)
_ODD_WIDTHS = (5, 6, 10, 12, 12, 17, 17, 18, 19, 21, 27, 36, 40, 58, 72, 85, 116, 255)
_BATCHES = (1, 1, 1, 1, 1, 2, 2, 3, 4, 8, 16, 32)
_MAPS: dict[int, list[Shape]] = {
    1: [(n,) for n in (8, 49, 100, 197, 256, 500, 1024, 3000, 8192, 16000, 48000)],
    2: [
        *((n, n) for n in (1, 2, 4, 7, 7, 8, 13, 14, 14, 17, 20, 28, 28, 35, 56, 65, 80, 112, 256)),
        *((3, 80), (12, 40), (25, 38), (45, 80), (64, 48), (80, 500), (180, 320), (512, 512)),
    ],
    3: [
        *((n, n, n) for n in (2, 4, 8, 12, 16, 24, 32, 64)),
        *((2, 7, 7), (4, 14, 14), (8, 28, 28), (16, 56, 56), (5, 40, 40)),
    ],
}
_INPUTS: dict[int, list[Shape]] = {
    1: [(n,) for n in (1000, 4096, 16000, 44100, 160000)],
    2: [*((n, n) for n in (28, 32, 64, 96, 128, 224, 224, 299, 384, 640)), (128, 1000), (360, 640)],
    3: [(32, 32, 32), (64, 64, 64), (8, 112, 112), (16, 112, 112), (4, 224, 224)],
}


class _Sketch(NamedTuple):
    """A layer but for its batch and its map."""

    inputs: int
    outputs: int
    kernel: Shape
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    transposed: bool = False
    padded: bool = True


def _dense(r: Random, rank: int) -> _Sketch:
    taps = r.choice((3, 3, 3, 3, 5))
    return _Sketch(*_widths(r), (taps,) * rank, r.choice((1, 1, 2)), padded=r.random() < 0.85)


def _pointwise(r: Random, rank: int) -> _Sketch:
    return _Sketch(r.choice(_WIDTHS), r.choice(_WIDTHS), (1,) * rank, r.choice((1, 1, 1, 2)))


def _stem(r: Random, rank: int) -> _Sketch:
    taps = r.choice((3, 7, 10, 15) if rank == 1 else (3, 3, 5, 7))
    stride = r.choice((1, 2, 5) if rank == 1 else (1, 2, 2))
    return _Sketch(r.choice((1, 2, 3, 3, 4)), r.choice(_WIDTHS[:8]), (taps,) * rank, stride)


def _patch(r: Random, rank: int) -> _Sketch:
    """The stems of transformers, and filter banks: strides as long as the kernel, or nearly."""
    stride = r.choice({1: (16, 64, 160, 256), 2: (4, 4, 8, 14, 16, 32), 3: (2, 4, 8)}[rank])
    taps = r.choice((stride, stride, stride, 2 * stride - 1, max(stride // 2, 2)))
    channels = r.choice((1, 3, 3)), r.choice((64, 96, 128, 192, 384, 768))
    return _Sketch(*channels, (taps,) * rank, stride, padded=taps > stride)


def _head(r: Random, rank: int) -> _Sketch:
    return _Sketch(r.choice(_WIDTHS[:13]), r.choice((1, 2, 3)), (r.choice((1, 3, 3, 7)),) * rank)


def _odd(r: Random, rank: int) -> _Sketch:
    channels = [r.choice(_ODD_WIDTHS), r.choice(_ODD_WIDTHS + _WIDTHS[:9])]
    r.shuffle(channels)
    return _Sketch(channels[0], channels[1], (r.choice((1, 3, 3)),) * rank, r.choice((1, 1, 1, 2)))


def _grouped(r: Random, rank: int) -> _Sketch:
    groups, width = r.choice((2, 3, 4, 8, 16, 32, 32, 64)), r.choice((2, 3, 4, 4, 8, 8, 16, 24))
    channels = groups * width, groups * width * r.choice((1, 1, 1, 2))
    taps = r.choice((3, 5, 41) if rank == 1 else (1, 3, 3, 3))
    return _Sketch(*channels, (taps,) * rank, r.choice((1, 1, 2)), groups=groups)


def _depthwise(r: Random, rank: int, multiplier: int = 1) -> _Sketch:
    width, taps = r.choice(_WIDTHS + _ODD_WIDTHS[3::2]), r.choice((3, 3, 3, 5, 7))
    return _Sketch(width, width * multiplier, (taps,) * rank, r.choice((1, 1, 2)), groups=width)


def _multiplier(r: Random, rank: int) -> _Sketch:
    return _depthwise(r, rank, r.choice((2, 2, 3, 4, 8)))


def _transposed(r: Random, rank: int) -> _Sketch:
    shapes = [(2, 2), (3, 2), (4, 2), (4, 2), (3, 1), (5, 2), (8, 4), (16, 8)]
    taps, stride = r.choice(shapes[: 8 if rank == 1 else 7 if rank == 2 else 5])
    inputs = r.choice(_WIDTHS)
    outputs = r.choice((inputs, inputs // 2, inputs // 2, r.choice((1, 3, 21))))
    return _Sketch(inputs, outputs, (taps,) * rank, stride, transposed=True)


def _upsampling(r: Random, rank: int) -> _Sketch:
    """Depthwise and transposed."""
    width, stride = r.choice(_WIDTHS[:13] + _ODD_WIDTHS[3:10]), r.choice((2, 2, 2, 4))
    kernel = (r.choice((stride, 2 * stride - 1, 2 * stride)),) * rank
    return _Sketch(width, width, kernel, stride, groups=width, transposed=True)


def _dilated(r: Random, rank: int) -> _Sketch:
    rates = {1: (2, 3, 5, 9, 64, 512), 2: (2, 2, 4, 6, 12, 18, 36), 3: (2, 3, 4)}[rank]
    kernel = (r.choice((2, 3, 7, 11) if rank == 1 else (3,)),) * rank
    return _sometimes_depthwise(r, _Sketch(*_widths(r), kernel, dilation=r.choice(rates)))


def _rectangular(r: Random, rank: int) -> _Sketch:
    taps = r.choice((3, 5, 7, 7, 11, 21))
    flat = [(1, taps), (taps, 1)] if rank < 3 else [(1, 3, 3), (3, 1, 1), (1, 7, 7), (5, 1, 1)]
    return _sometimes_depthwise(r, _Sketch(*_widths(r), r.choice(flat)))


def _large(r: Random, rank: int) -> _Sketch:
    taps = r.choice({1: (15, 31, 65, 127, 251), 2: (7, 9, 11, 13, 21, 31), 3: (5, 7, 9)}[rank])
    return _sometimes_depthwise(r, _Sketch(*_widths(r), (taps,) * rank))


def _widths(r: Random) -> tuple[int, int]:
    inputs = r.choice(_WIDTHS)
    return inputs, r.choice((inputs, inputs, 2 * inputs, inputs // 2, r.choice(_WIDTHS)))


def _sometimes_depthwise(r: Random, sketch: _Sketch) -> _Sketch:
    width = sketch.inputs
    return sketch._replace(outputs=width, groups=width) if r.random() < 0.35 else sketch


KINDS: dict[str, Callable[[Random, int], _Sketch]] = {
    "dense": _dense,
    "pointwise": _pointwise,
    "stem": _stem,
    "patch": _patch,
    "head": _head,
    "odd": _odd,
    "grouped": _grouped,
    "depthwise": _depthwise,
    "multiplier": _multiplier,
    "transposed": _transposed,
    "upsampling": _upsampling,
    "dilated": _dilated,
    "rectangular": _rectangular,
    "large": _large,
}


def random_layers(seed: int) -> Iterator[Layer]:
    """Distinct layers without end. The kinds take turns, so that a short list has them all."""
    r, seen = Random(seed), set()
    for kind in cycle(KINDS):
        # Drawn once, or the limits on size would favour the lower ranks.
        rank = r.choice((1, 1, 2, 2, 2, 2, 2, 3))
        for _ in range(100):
            if (layer := _draw(r, kind, rank)) and layer.problem not in seen:
                seen.add(layer.problem)
                yield layer
                break


def _draw(r: Random, kind: str, rank: int) -> Layer | None:
    """None if it is too large, or no network would have it."""
    s, batch = KINDS[kind](r, rank), r.choice(_BATCHES)
    size = r.choice((_INPUTS if kind in ("stem", "patch") else _MAPS)[len(s.kernel)])
    spans = [(taps - 1) * s.dilation + 1 for taps in s.kernel]
    # A padded kernel may overhang its map, as a 27 x 27 one does a 14 x 14 map.
    if not s.transposed and any(k > n * (1 + s.padded) for k, n in zip(spans, size, strict=True)):
        return None
    surplus = s.kernel[0] - s.stride  # Cut off, a transposed layer gives stride times the size.
    problem = usual_problem(
        batch,
        (s.inputs, s.outputs),
        size,
        s.kernel,
        groups=s.groups,
        transposed=s.transposed,
        stride=s.stride,
        dilation=s.dilation,
        padding=(surplus + 1) // 2 if s.transposed else [k // 2 * s.padded for k in spans],
        output_padding=surplus % 2 if s.transposed else 0,
    )
    layer = Layer(f"{kind}_{label(problem).removesuffix('_transposed')}_n{batch}", 1, problem)
    shapes = problem.x_shape, problem.w_shape, image_shape(problem, "y")
    fits = layer.flop <= MOST_FLOP and max(map(math.prod, shapes)) <= _MOST_VALUES
    return layer if fits else None
