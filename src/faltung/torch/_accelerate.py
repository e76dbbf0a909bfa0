"""Whole models. A module keeps its class, `forward`, parameters and hooks, and gains a mark."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import nn

from faltung.torch._marks import MARK, Mark, mark_of, warn_of_no_gain
from faltung.torch._private import ConvolutionLayer, is_compiled
from faltung.torch._report import Report

Model = TypeVar("Model", bound=nn.Module)

# Interception slows every operation in a container, and makes attention give up its fused kernels.
_PASSIVE = nn.Sequential, nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder


def accelerate(model: Model, freeze: bool = False) -> Model:
    """Run a model's convolutions on faltung. The model is changed in place, and returned.

    This covers PyTorch's convolution layers and modules that call `F.conv2d` or its siblings
    themselves. What faltung does not serve, or would make slower, still goes to PyTorch: `report`
    says which and why, and one warning says if it can serve nothing. Weights are read afresh at
    each call. `restore` undoes it all.

    freeze: for inference. Keep the weights packed until PyTorch changes them. A write through
        `.data` or NumPy may then be missed, until `accelerate` is called again.
    """
    for module in restore(model).modules():
        if _may_convolve(module) or isinstance(module, _PASSIVE):
            vars(module)[MARK] = Mark(_may_convolve(module), freeze)
    if reason := _nothing_to_take(model):
        warn_of_no_gain(reason, stacklevel=3)
    elif mark := mark_of(model):
        mark.is_on_trial = True
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate` in place, and return the model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        vars(module).pop(MARK, None)
    return model


def report(model: nn.Module) -> Report:
    """Which modules have run their convolutions on faltung since `accelerate`, and which not."""
    served, fallbacks, idle = [], {}, []
    for name, module in model.named_modules():
        mark = mark_of(module)
        if mark is None:
            if isinstance(module, ConvolutionLayer):
                fallbacks[name] = "it is not accelerated"
            elif _is_scripted_convolution(module):
                fallbacks[name] = "it is TorchScript"
        elif mark.fallback is not None:
            fallbacks[name] = mark.fallback
        elif mark.served:
            served.append(name)
        elif isinstance(module, ConvolutionLayer):
            idle.append(name)
    return Report(tuple(served), fallbacks, tuple(idle))


def _nothing_to_take(model: nn.Module) -> str | None:
    """Why, if that is plain before the model has run."""
    if is_compiled(model):
        return 'it is compiled, so it uses faltung only with backend="faltung"'
    modules = list(model.modules())
    if any(isinstance(module, ConvolutionLayer) for module in modules):
        return None
    if isinstance(model, torch.jit.ScriptModule) or any(map(_is_scripted_convolution, modules)):
        return "it is traced or scripted, and TorchScript calls PyTorch's own convolutions"
    return None if any(map(_may_convolve, modules)) else "it has no convolution"


def _may_convolve(module: nn.Module) -> bool:
    """Of the modules that `torch.nn` defines, only the convolution layers do."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    origin = getattr(module.forward, "__module__", None) or ""
    return isinstance(module, ConvolutionLayer) or not origin.startswith("torch.nn.")


def _is_scripted_convolution(module: nn.Module) -> bool:
    if not isinstance(module, torch.jit.ScriptModule):
        return False
    return any(3 <= weight.ndim <= 5 for weight in module.parameters(recurse=False))
