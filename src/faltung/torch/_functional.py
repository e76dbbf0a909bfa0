"""The six convolutions of `torch.nn.functional`, with its signatures."""

from __future__ import annotations

import torch
from torch import Tensor

from faltung.problem.geometry import PerAxis
from faltung.torch._convolve import serve_or_hand_back
from faltung.torch._request import Settings


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """As PyTorch's, for an input (N, C, L) and a weight (K, C/groups, k)."""
    return _convolve(input, weight, bias, Settings(1, False, stride, padding, dilation, groups))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """As PyTorch's, for an input (N, C, H, W) and a weight (K, C/groups, kH, kW)."""
    return _convolve(input, weight, bias, Settings(2, False, stride, padding, dilation, groups))


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """As PyTorch's, for an input (N, C, D, H, W) and a weight (K, C/groups, kD, kH, kW)."""
    return _convolve(input, weight, bias, Settings(3, False, stride, padding, dilation, groups))


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """As PyTorch's, for an input (N, C, L) and a weight (C, K/groups, k)."""
    settings = Settings(1, True, stride, padding, dilation, groups, output_padding)
    return _convolve(input, weight, bias, settings)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """As PyTorch's, for an input (N, C, H, W) and a weight (C, K/groups, kH, kW)."""
    settings = Settings(2, True, stride, padding, dilation, groups, output_padding)
    return _convolve(input, weight, bias, settings)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """As PyTorch's, for an input (N, C, D, H, W) and a weight (C, K/groups, kD, kH, kW)."""
    settings = Settings(3, True, stride, padding, dilation, groups, output_padding)
    return _convolve(input, weight, bias, settings)


def _convolve(image: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings) -> Tensor:
    if not torch.compiler.is_dynamo_compiling():
        return serve_or_hand_back(image, weight, bias, *settings)
    from faltung.torch._dynamo import opaque  # loading Dynamo takes a second

    return opaque(image, weight, bias, *settings)
