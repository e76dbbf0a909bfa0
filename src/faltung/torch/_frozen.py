"""A snapshot of one module's parameters and buffers, packed on first use."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from faltung._arrays import Array
from faltung._call import Call
from faltung._packings import Packings
from faltung.gpu import devices
from faltung.torch._autocast import autocast, autocast_dtype
from faltung.torch._autograd import is_unobserved, run
from faltung.torch._engine import compute, operand
from faltung.torch._job import Job
from faltung.torch._tensors import DTYPES, GPU_DTYPES


class Snapshot:
    """Tensors are matched by identity: a weight computed in `forward` may depend on anything."""

    def __init__(self, module: nn.Module) -> None:
        tensors = *module.parameters(recurse=False), *module.buffers(recurse=False)
        own = list(filter(_can_be_served, tensors))
        convolves = any(3 <= tensor.ndim <= 5 for tensor in own)
        self._copies = [(tensor, tensor.detach().clone()) for tensor in own] if convolves else []
        self._packings: dict[int, Packings] = {}
        self._casts: dict[tuple[int, torch.dtype], Tensor] = {}

    def covers(self, weight: Tensor, bias: Tensor | None) -> bool:
        has_bias = bias is None or self._copy_of(bias) is not None
        return has_bias and self._copy_of(weight) is not None

    def run(self, image: Tensor, weight: Tensor, bias: Tensor | None, job: Job) -> Tensor:
        """The copies are constants, so a gradient reaches the image alone."""
        weight, bias = self._copy_of(weight), self._copy_of(bias)
        dtype = autocast_dtype(image)
        if not is_unobserved(image) or (dtype and devices.device_of(image)):
            return run(*autocast(image, weight, bias), job)
        if dtype:
            image, weight = image.to(dtype), self._cast(weight, dtype)
            bias = None if bias is None else self._cast(bias, dtype)
        return compute(image, weight, bias, job, self._packed)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_packings": {}, "_casts": {}}  # they suit this process only

    def _copy_of(self, tensor: Tensor | None) -> Tensor | None:
        """None too for a tensor that has since changed its dtype, shape or device."""
        for original, copy in self._copies:
            if original is tensor and _are_alike(original, copy):
                return copy
        return None

    def _cast(self, copy: Tensor, dtype: torch.dtype) -> Tensor:
        """Kept for good, since packings are found by its identity."""
        known = self._casts.get((id(copy), dtype))
        return self._casts.setdefault((id(copy), dtype), copy.to(dtype)) if known is None else known

    def _packed(self, call: Call, weight: Tensor) -> Array:
        packings = self._packings.get(id(weight))
        if packings is None:
            packings = self._packings.setdefault(id(weight), Packings(call.problem.device != "cpu"))
        return packings.get(call.packing, lambda: call.pack(operand(weight)))


def _are_alike(first: Tensor, second: Tensor) -> bool:
    stored_alike = first.dtype is second.dtype and first.get_device() == second.get_device()
    return stored_alike and bool(first.shape == second.shape)


def _can_be_served(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter):
        return False
    if devices.device_of(tensor):
        return tensor.dtype in GPU_DTYPES
    return tensor.is_cpu and tensor.dtype in DTYPES
