"""Whole models. A module keeps its class, parameters and hooks; only its `forward` is wrapped."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from faltung.torch._forward import Forward, LayerForward, PassiveForward
from faltung.torch._report import Report

Model = TypeVar("Model", bound=nn.Module)

# Interception slows every operation in a container, and makes attention give up its fused kernels.
_PASSIVE = nn.Sequential, nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder


def accelerate(model: Model, freeze: bool = False) -> Model:
    """Run a model's convolutions on faltung. The model is changed in place, and returned.

    This covers PyTorch's convolution layers and modules that call `F.conv2d` or its siblings
    themselves. What faltung does not serve still goes to PyTorch: `report` says which and why.
    Weights are read afresh at each call. `restore` undoes it all.

    freeze: for inference. Copy the weights now and pack them on first use. They get no gradient,
        and later changes to them are not seen until `accelerate` is called again.
    """
    for module in restore(model).modules():
        if wrapper := _wrapper_for(module):
            module.forward = wrapper(module, freeze)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate` in place, and return the model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        forward = vars(module).get("forward")
        if isinstance(forward, Forward):
            del module.forward
            if forward.replaced is not None:
                module.forward = forward.replaced
    return model


def report(model: nn.Module) -> Report:
    """Which modules have run their convolutions on faltung since `accelerate`, and which not."""
    served, fallbacks, idle = [], {}, []
    for name, module in model.named_modules():
        forward = vars(module).get("forward")
        if not isinstance(forward, Forward):
            if isinstance(module, _ConvNd):
                fallbacks[name] = "it is not accelerated"
        elif forward.fallback is not None:
            fallbacks[name] = forward.fallback
        elif forward.served:
            served.append(name)
        elif isinstance(module, _ConvNd):
            idle.append(name)
    return Report(tuple(served), fallbacks, tuple(idle))


def _wrapper_for(module: nn.Module) -> type[Forward] | None:
    if isinstance(module, torch.jit.ScriptModule):
        return None
    if not _is_pytorchs(module.forward):
        return Forward
    if isinstance(module, _ConvNd):
        is_plain = not module.transposed and _is_pytorchs(module._conv_forward)
        return LayerForward if is_plain else Forward
    return PassiveForward if isinstance(module, _PASSIVE) else None


def _is_pytorchs(method: object) -> bool:
    """Of the modules that `torch.nn` defines, only the convolution layers convolve."""
    return (getattr(method, "__module__", None) or "").startswith("torch.nn.")
