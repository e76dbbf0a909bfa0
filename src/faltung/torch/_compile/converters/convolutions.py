"""Convolutions."""

from __future__ import annotations

from functools import partial
from typing import Any

from faltung.graph.graph import Graph
from faltung.torch._compile.converters.table import batched, converts, per_axis
from faltung.torch._convolve import serve_or_hand_back
from faltung.torch._intercept import BINDERS
from faltung.torch._request import ORDINARY, TRANSPOSED, Settings


def bind(target: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any, Settings] | None:
    """The input, weight, bias and settings of a call, or None if it is no convolution."""
    if target is serve_or_hand_back:  # `faltung.torch.conv2d` and its siblings
        return args[0], args[1], args[2], Settings(*args[3:])
    return BINDERS[target](*args, **kwargs) if target in BINDERS else None


def _convolution(target: Any, graph: Graph, /, *args: Any, **kwargs: Any) -> Any:
    bound = bind(target, args, kwargs)
    assert bound is not None
    x, w, bias, settings = bound
    rank, padding = settings.rank, settings.padding
    given = {
        "stride": per_axis(settings.stride, rank),
        "padding": padding if isinstance(padding, str) else per_axis(padding, rank),
        "dilation": per_axis(settings.dilation, rank),
        "groups": settings.groups,
    }
    add: Any = graph.conv
    if settings.transposed:
        add = partial(graph.conv_transpose, output_padding=per_axis(settings.output_padding, rank))
    return batched(graph, x, rank, lambda image: add(image, w, bias, **given))


for _target in (*ORDINARY.values(), *TRANSPOSED.values(), serve_or_hand_back):
    converts(_target)(partial(_convolution, _target))
