"""Telling when a call needs no interception: it is one known convolution, or it has none."""

from __future__ import annotations

import inspect
from types import CodeType

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules import conv

from faltung.torch._private import CALL_METHODS, call_methods, has_hooks
from faltung.torch._request import Settings

_NAMES = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
# By a class's methods, if they are PyTorch's: the rank, and the function that they call.
_LAYERS = {
    methods: (rank, f"conv{rank}d", function)
    for rank, layer, function in (
        (1, nn.Conv1d, torch.conv1d),
        (2, nn.Conv2d, torch.conv2d),
        (3, nn.Conv3d, torch.conv3d),
    )
    for methods in [call_methods(layer)]
    if all(getattr(method, "__globals__", None) is vars(conv) for method in methods[:2])
}


def mentions_convolution(module: nn.Module) -> bool:
    """Whether the code of its class, or its `forward`, names one of the six functions."""
    kinds = [kind for kind in type(module).__mro__ if kind is not nn.Module]
    members = [module.forward, *(member for kind in kinds for member in vars(kind).values())]
    return any(
        _mentions(getattr(inspect.unwrap(f), "__code__", None)) for f in members if callable(f)
    )


def _mentions(code: object) -> bool:
    if not isinstance(code, CodeType):
        return False
    return not _NAMES.isdisjoint(code.co_names) or any(map(_mentions, code.co_consts))


def stock_settings(module: nn.Module) -> Settings | None:
    """None unless the call would run PyTorch's own code alone: no patch, override or hook."""
    known = _LAYERS.get(call_methods(type(module)))
    if known is None or not vars(module).keys().isdisjoint(CALL_METHODS):
        return None
    rank, name, function = known
    if (
        module.padding_mode != "zeros"
        or getattr(functional, name) is not function
        or has_hooks(module)
    ):
        return None
    return Settings(rank, False, module.stride, module.padding, module.dilation, module.groups)
