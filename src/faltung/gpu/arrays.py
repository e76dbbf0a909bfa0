"""Arrays on a GPU, with as much of NumPy's interface as the checks of a call use."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from faltung.gpu import devices
from faltung.pickles import stored
from faltung.problem.dtypes import numpy_dtype
from faltung.problem.geometry import Shape


class _Flags(NamedTuple):
    forc: bool
    aligned: bool = True
    writeable: bool = True


_CONTIGUOUS, _STRIDED = _Flags(True), _Flags(False)


class GpuArray:
    """A tensor on the named device. Strides count bytes."""

    __slots__ = ("device", "dtype", "shape", "strides", "tensor")

    def __init__(self, tensor: Tensor, device: str) -> None:
        self.tensor, self.device, self.dtype = tensor, device, _numpy_dtype(tensor.dtype)
        self.shape: Shape = tuple(tensor.shape)
        size = self.dtype.itemsize
        self.strides: Shape = tuple([stride * size for stride in tensor.stride()])

    @classmethod
    def of(cls, name: str, value: Any) -> GpuArray:
        """Over the memory of a tensor or a DLPack exporter, which is on a GPU."""
        tensor = value if isinstance(value, Tensor) else _imported(name, value)
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, but this call records none; "
                f"pass {name}.detach() or call under torch.no_grad()"
            )
        if tensor.layout is not torch.strided or tensor.is_nested or not _has_memory(tensor):
            raise TypeError(f"{name} must be a plain, dense tensor, got {type(tensor).__name__}")
        if tensor.is_neg() or tensor.data_ptr() % tensor.itemsize:
            tensor = _input_only(name, "is unaligned or lazily negated", tensor.clone)
        try:
            return cls(tensor, devices.device_of(tensor) or "cpu")
        except TypeError:
            raise TypeError(f"{name} must hold floats, got {tensor.dtype}") from None

    @property
    def flags(self) -> _Flags:
        return _CONTIGUOUS if self.tensor.is_contiguous() else _STRIDED

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.tensor.nbytes)

    @property
    def address(self) -> int:
        return int(self.tensor.data_ptr())

    def copy(self, order: str = "C") -> GpuArray:
        """One that any stream may read."""
        gpu = devices.gpu(self.device)
        with gpu.selected():
            copied = self.tensor.detach().clone(memory_format=torch.contiguous_format)
            gpu.wait()
        return GpuArray(copied, self.device)

    def transpose(self, axes: Shape) -> GpuArray:
        return GpuArray(self.tensor.permute(axes), self.device)

    def reshape(self, *shape: int) -> GpuArray:
        return GpuArray(self.tensor.view(shape), self.device)

    def __getitem__(self, index: Any) -> GpuArray:
        return GpuArray(self.tensor[index], self.device)

    def ones(self) -> GpuArray:
        """A single 1, of its dtype and on its device."""
        return GpuArray(self.tensor.new_ones(()), self.device)

    def like(self, array: Any) -> Any:
        """As an array of the same library, whose stream then waits for ours."""
        if isinstance(array, Tensor):
            return self.tensor
        if hasattr(array, "__array_namespace__"):
            library = array.__array_namespace__()
        else:
            library = sys.modules.get(type(array).__module__.partition(".")[0])
        with devices.gpu(self.device).selected():
            return getattr(library, "from_dlpack", torch.from_dlpack)(self.tensor.detach())

    def deliver_to(self, out: Any) -> None:
        destination = GpuArray.of("out", out)
        if destination.address != self.address:
            destination.tensor.copy_(self.tensor)
        if isinstance(out, Tensor):  # so that autograd notices if it had saved the old values
            torch.autograd.graph.increment_version(out)
        else:
            destination.like(out)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.tensor, self.device)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.broadcast_to:
            try:
                return GpuArray(self.tensor.expand(args[1]), self.device)
            except RuntimeError as error:
                raise ValueError(str(error)) from None
        if function is np.may_share_memory:
            first, second, *effort = args
            same = first.device == second.device
            return same and function(first._outline(), second._outline(), *effort)
        return NotImplemented

    def _outline(self) -> np.ndarray[Any, Any]:
        """For NumPy's test of overlap. The host must never read its elements."""
        interface = {
            "data": (self.address or 1, True),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.itemsize}",
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


@stored("gpu.array")
def _unpickled(tensor: Tensor, device: str) -> GpuArray:
    """`torch.load` can move a tensor, whose address a kernel must then never see."""
    if devices.device_of(tensor) != device:
        raise ValueError(
            f"a layer stays on {device}, but its weights were loaded on {tensor.device}; "
            "load it without map_location, or save the weights and build it again"
        )
    return GpuArray(tensor, device)


@cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return numpy_dtype(str(dtype).removeprefix("torch."))


def _has_memory(tensor: Tensor) -> bool:
    """Fake tensors, wrappers and those that `torch.func` maps over have none of their own."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _imported(name: str, array: Any) -> Tensor:
    """DLPack makes PyTorch's stream wait for the exporter's."""
    if any(stride < 0 for stride in getattr(array, "strides", None) or ()):
        array = _input_only(name, "has negative strides", lambda: array.copy())
    return torch.from_dlpack(array)


def _input_only(name: str, fault: str, copy: Callable[[], Any]) -> Any:
    if name in ("out", "workspace"):
        raise ValueError(f"{name} {fault}, so a GPU cannot write it in place")
    return copy()
