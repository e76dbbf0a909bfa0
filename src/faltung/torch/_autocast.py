"""Autocast: a convolution is among the operations that it runs in the lower precision."""

from __future__ import annotations

import torch
from torch import Tensor

from faltung.torch._job import Job
from faltung.torch._private import is_any_autocast_on


def autocast_dtype(image: Tensor) -> torch.dtype | None:
    """What autocast makes of a convolution of this image, if it is on for its device."""
    if not is_any_autocast_on() or image.dtype is torch.float64:
        return None
    kind = image.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast(
    image: Tensor, weight: Tensor, bias: Tensor | None, job: Job
) -> tuple[Tensor, Tensor, Tensor | None]:
    if (dtype := autocast_dtype(image)) is None:
        return image, weight, bias
    if job.weight_dtype:
        return image.to(dtype), weight, bias
    return image.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
