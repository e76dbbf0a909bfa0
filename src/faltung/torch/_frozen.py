"""The packed weights of one module, kept for as long as its parameters stay as they are."""

from __future__ import annotations

from torch import Tensor, nn

from faltung.api.arrays import Array
from faltung.api.call import Call
from faltung.api.packings import Packings
from faltung.gpu import devices
from faltung.torch._autocast import autocast, autocast_dtype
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
        name = _name_in(module, weight)
        is_constant = is_unobserved(image, weight, bias) and not weight.is_inference()
        is_cast = not job.weight_dtype and autocast_dtype(image) not in (None, weight.dtype)
        if is_cast or not (name and is_constant):
            return cast_and_run(image, weight, bias, job)
        return compute(*autocast(image, weight, bias, job), job, self._current(name, weight).packed)

    def _current(self, name: str, weight: Tensor) -> _Weight:
        weights, address = self._weights, weight.data_ptr()
        kept = weights.get(name)
        if not (kept and kept.address == address and kept.stamp.holds([weight])):
            stamp = Stamp([weight], on_release=lambda: weights.pop(name, None))
            kept = weights[name] = _Weight(address, stamp, bool(devices.device_of(weight)))
        return kept


class _Weight:
    """What has been made of one state of a weight."""

    def __init__(self, address: int, stamp: Stamp, on_gpu: bool) -> None:
        self.address, self.stamp = address, stamp
        self._packings = Packings(on_gpu)

    def packed(self, call: Call, weight: Tensor) -> Array:
        return self._packings.get(call.packing, lambda: call.pack(operand(weight)))


def _name_in(module: nn.Module, tensor: Tensor) -> str | None:
    for name, own in own_tensors(module):
        if own is tensor:
            return str(name)
    return None
