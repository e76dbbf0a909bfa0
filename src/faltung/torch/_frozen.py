"""The packed weights of one module, kept for as long as its parameters stay as they are."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from faltung.api.arrays import Array
from faltung.api.call import Call
from faltung.api.packings import Packings
from faltung.gpu import devices
from faltung.torch._autocast import autocast_dtype
from faltung.torch._autograd import is_unobserved
from faltung.torch._convolve import cast_and_run
from faltung.torch._engine import compute, operand
from faltung.torch._job import Job
from faltung.torch._private import own_tensors
from faltung.torch._stamp import Stamp


class Snapshot:
    """Only a module's own tensors are kept: one that `forward` computes may depend on anything."""

    def __init__(self) -> None:
        self._weights: dict[str, _Weight] = {}

    def run(
        self, module: nn.Module, image: Tensor, weight: Tensor, bias: Tensor | None, job: Job
    ) -> Tensor:
        name, dtype = _name_in(module, weight), autocast_dtype(image)
        is_constant = is_unobserved(image, weight, bias) and not weight.is_inference()
        if not (name and is_constant) or (dtype and devices.device_of(image)):
            return cast_and_run(image, weight, bias, job)
        kept = self._current(name, weight)
        if dtype:
            image, weight = image.to(dtype), kept.cast(weight, dtype)
            bias = None if bias is None else bias.to(dtype)
        return compute(image, weight, bias, job, kept.packed)

    def _current(self, name: str, weight: Tensor) -> _Weight:
        weights, address = self._weights, weight.data_ptr()
        kept = weights.get(name)
        if not (kept and kept.address == address and kept.stamp.holds([weight])):
            stamp = Stamp([weight], on_release=lambda: weights.pop(name, None))
            kept = weights[name] = _Weight(address, stamp)
        return kept


class _Weight:
    """What has been made of one state of a weight."""

    def __init__(self, address: int, stamp: Stamp) -> None:
        self.address, self.stamp = address, stamp
        self._packings: dict[torch.dtype, Packings] = {}
        self._casts: dict[torch.dtype, Tensor] = {}

    def cast(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if weight.dtype is not dtype and dtype not in self._casts:
            self._casts[dtype] = weight.detach().to(dtype)
        return self._casts.get(dtype, weight)

    def packed(self, call: Call, weight: Tensor) -> Array:
        packings = self._packings.get(weight.dtype)
        if packings is None:
            packings = self._packings[weight.dtype] = Packings(call.problem.device != "cpu")
        return packings.get(call.packing, lambda: call.pack(operand(weight)))


def _name_in(module: nn.Module, tensor: Tensor) -> str | None:
    for name, own in own_tensors(module):
        if own is tensor:
            return str(name)
    return None
