"""Convolutions outside regions, which run one by one as in `faltung.torch.conv2d`."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, fx

from faltung.torch._compile.converters.convolutions import bind
from faltung.torch._convolve import serve
from faltung.torch._explain import recording
from faltung.torch._intercept import after_subclasses
from faltung.torch._request import NotServedError, Settings, hand_back, job_for


def redirect_convolutions(graph: fx.Graph) -> set[fx.Node]:
    redirected = set()
    for node in graph.nodes:
        if node.op == "call_function" and (bound := bind(node.target, node.args, node.kwargs)):
            *tensors, settings = bound
            # fx makes lists of its own, and settings that hash are translated only once.
            fields = (tuple(field) if isinstance(field, list) else field for field in settings)
            node.target, node.kwargs = faltung_convolution, {}
            node.args = node.name, *tensors, *fields
            redirected.add(node)
    return redirected


def faltung_convolution(
    name: str, image: Tensor, weight: Tensor, bias: Tensor | None, *fields: Any
) -> Tensor:
    return after_subclasses(partial(_convolve, name), image, weight, bias, Settings(*fields))


def _convolve(
    name: str, image: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
) -> Tensor:
    explanation = recording.get()
    try:
        job = job_for(image, weight, bias, settings)
    except NotServedError as reason:
        if explanation is not None:
            explanation.fallbacks.append((name, str(reason)))
    else:
        if explanation is not None:
            explanation.convolutions.append(name)
        return serve(image, weight, bias, job)
    return hand_back(image, weight, bias, settings)
