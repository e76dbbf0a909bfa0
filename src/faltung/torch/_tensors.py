"""Which tensors are plain memory, and that memory as NumPy sees it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from faltung._arrays import Array

DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}

_Key = torch._C.DispatchKey
_INFERENCE = torch._C.DispatchKeySet(_Key.CPU).add(_Key.AutocastCPU)
_ORDINARY = _INFERENCE.add(_Key.ADInplaceOrView).add(_Key.AutogradCPU)
_PLAIN_KEYS = {_INFERENCE.raw_repr(), _ORDINARY.raw_repr()}


def are_plain(*tensors: Tensor | None) -> bool:
    """False for tensors that are fake, batched, wrapped, lazily negated or being traced."""
    for tensor in tensors:
        if tensor is not None and torch._C._dispatch_keys(tensor).raw_repr() not in _PLAIN_KEYS:
            return False
    return not torch._C._len_torch_dispatch_stack()


def aligned(tensor: Tensor) -> Tensor:
    """A tensor over someone else's buffer may start anywhere."""
    return tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor


def array(tensor: Tensor) -> Array:
    """Not `Tensor.numpy`, after which a tensor's storage can never be resized."""
    return np.asarray(_Memory(tensor))


class _Memory:
    __slots__ = ("__array_interface__", "owner")

    def __init__(self, tensor: Tensor) -> None:
        dtype = DTYPES[tensor.dtype]
        size = dtype.itemsize
        self.owner = tensor
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": tensor.shape,
            "strides": tuple([stride * size for stride in tensor.stride()]),
            "typestr": dtype.str,
            "version": 3,
        }
