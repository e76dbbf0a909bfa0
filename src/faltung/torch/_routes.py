"""Who computes a model's convolution, remembered for the calls like it.

Between two layers the interpreter's caches are cold, and translating a call anew would take as long
as a small layer does.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.gpu import devices
from faltung.torch._autocast import autocast_dtype
from faltung.torch._autograd import is_unobserved
from faltung.torch._job import Job
from faltung.torch._options import options_in_force
from faltung.torch._private import (
    dispatch_mode_count,
    is_in_backward,
    is_script_tracing,
    is_transforming,
    layout_check,
)
from faltung.torch._request import NotServedError, Settings, job_for
from faltung.torch._rival import check_gain
from faltung.torch._tensors import are_plain

_MOST_ROUTES = 64


class Route(NamedTuple):
    """A job, or else the reason for leaving the call to PyTorch.

    A job that `is_direct` is computed from the tensors as they are, with nothing to record.
    """

    job: Job | None
    reason: str = ""
    is_direct: bool = False


class Routes:
    """Of one module, or one node of a graph. `packed` says whether its weights may be frozen."""

    def __init__(self, packed: bool = False) -> None:
        self._packed = packed
        self._known: dict[Any, tuple[Callable[..., bool], Any, Route]] = {}

    def find(self, image: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings) -> Route:
        tensors = (image, weight) if bias is None else (image, weight, bias)
        if _is_watched() or not (_is_on_the_cpu(image) and _is_on_the_cpu(weight)):
            return self._new(image, weight, bias, settings, compares=False)
        state = options_in_force(), settings, torch.is_grad_enabled(), autocast_dtype(image)
        key = image.shape, weight.shape, len(tensors)
        with suppress(KeyError, TypeError, ValueError):  # from sizes or settings of odd types
            takes_tensors, known_state, route = self._known[key]
            # A checkpoint repeats its forward pass, perhaps once that one's options have ended.
            repeats = known_state == state or (known_state[1:] == state[1:] and is_in_backward())
            if repeats and takes_tensors(*tensors):
                return route
        lasts = isinstance(bias, Tensor | None) and are_plain(*tensors)
        route = self._new(image, weight, bias, settings, compares=lasts)
        if lasts:
            state = state[0], Settings(*map(_copy, settings)), *state[2:]
            recent = list(self._known.items())[1 - _MOST_ROUTES :]
            self._known = dict([*recent, (key, (layout_check(tensors), state, route))])
        return route

    def _new(
        self, image: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings, compares: bool
    ) -> Route:
        try:
            job = job_for(image, weight, bias, settings)
            if not compares:
                return Route(job)
            check_gain(image, weight, bias, job, self._packed)
        except NotServedError as reason:
            return Route(None, str(reason))
        dtypes = {weight.dtype, (weight if bias is None else bias).dtype}
        is_cast = autocast_dtype(image) not in (None, image.dtype)
        is_cast |= dtypes != {job.weight_dtype or image.dtype}
        is_whole = job.result == "y" and image.ndim == len(job.shape)
        return Route(job, is_direct=is_whole and not is_cast and is_unobserved(image, weight, bias))


def _is_on_the_cpu(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and not value.is_nested
    return bool(is_dense and value.is_cpu and not devices.device_of(value))


def _is_watched() -> bool:
    return bool(is_transforming() or dispatch_mode_count() or is_script_tracing())


def _copy(setting: Any) -> Any:
    return list(setting) if isinstance(setting, list) else setting
