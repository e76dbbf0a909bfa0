"""Telling when a call of a layer is one known convolution, which then needs no interception."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules import conv
from torch.nn.modules.module import _has_any_global_hook

from faltung.torch._request import Settings

_METHODS = frozenset({"forward", "_conv_forward", "_call_impl"})
# By a class's methods, if they are PyTorch's: the rank, and the function that they call.
_LAYERS = {
    methods: (rank, f"conv{rank}d", function)
    for rank, layer, function in (
        (1, nn.Conv1d, torch.conv1d),
        (2, nn.Conv2d, torch.conv2d),
        (3, nn.Conv3d, torch.conv3d),
    )
    for methods in [(layer.forward, layer._conv_forward, layer._call_impl)]
    if all(getattr(method, "__globals__", None) is vars(conv) for method in methods[:2])
}


def stock_settings(module: nn.Module) -> Settings | None:
    """None unless the call would run PyTorch's own code alone: no patch, override or hook."""
    kind = type(module)
    known = _LAYERS.get((kind.forward, getattr(kind, "_conv_forward", None), kind._call_impl))
    if known is None or not vars(module).keys().isdisjoint(_METHODS):
        return None
    rank, name, function = known
    if (
        module.padding_mode != "zeros"
        or getattr(functional, name) is not function
        or module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or _has_any_global_hook()
    ):
        return None
    return Settings(rank, False, module.stride, module.padding, module.dilation, module.groups)
