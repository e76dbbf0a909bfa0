"""Convolutions outside regions, which run one by one as those of an accelerated model do."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, fx

from faltung.torch._compile.converters.convolutions import bind
from faltung.torch._convolve import serve
from faltung.torch._engine import compute
from faltung.torch._explain import recording
from faltung.torch._intercept import after_subclasses
from faltung.torch._request import Settings, hand_back
from faltung.torch._routes import Routes


def redirect_convolutions(graph: fx.Graph) -> set[fx.Node]:
    redirected = set()
    for node in graph.nodes:
        if node.op == "call_function" and (bound := bind(node.target, node.args, node.kwargs)):
            *tensors, settings = bound
            # fx makes lists of its own, and settings that hash are translated only once.
            fields = (tuple(field) if isinstance(field, list) else field for field in settings)
            node.target, node.args, node.kwargs = _convolution(node.name), (*tensors, *fields), {}
            redirected.add(node)
    return redirected


def _convolution(name: str) -> Callable[..., Tensor]:
    handler = partial(_convolve, name, Routes())

    def faltung_convolution(image: Tensor, weight: Tensor, bias: Any, *fields: Any) -> Tensor:
        return after_subclasses(handler, image, weight, bias, Settings(*fields))

    return faltung_convolution


def _convolve(
    name: str,
    routes: Routes,
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: Settings,
) -> Tensor:
    explanation = recording.get()
    job, reason, is_direct = routes.find(image, weight, bias, settings)
    if job is None:
        if explanation is not None:
            explanation.fallbacks.append((name, reason))
        return hand_back(image, weight, bias, settings)
    if explanation is not None:
        explanation.convolutions.append(name)
    return (compute if is_direct else serve)(image, weight, bias, job)
