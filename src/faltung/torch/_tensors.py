"""Which tensors are plain memory, and that memory as NumPy sees it."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from faltung.api.arrays import Array
from faltung.problem.dtypes import FLOATS, numpy_dtype
from faltung.torch._private import dispatch_keys, dispatch_mode_count, plain_keys

DTYPES = {getattr(torch, name): numpy_dtype(name) for name in FLOATS}
GPU_DTYPES = torch.float32, torch.float16, torch.bfloat16
_PLAIN_KEYS = plain_keys("CPU") | plain_keys("CUDA")


def is_plain(tensor: Tensor) -> bool:
    """False for a tensor that is fake, batched, wrapped or lazily negated."""
    return dispatch_keys(tensor).raw_repr() in _PLAIN_KEYS


def are_plain(*tensors: Tensor | None) -> bool:
    """False too while a mode traces or counts their operations."""
    for tensor in tensors:
        if tensor is not None and not is_plain(tensor):
            return False
    return not dispatch_mode_count()


def aligned(tensor: Tensor) -> Tensor:
    """A tensor over someone else's buffer may start anywhere."""
    return tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor


def array(tensor: Tensor) -> Array:
    """Not `Tensor.numpy`, after which a tensor's storage can never be resized."""
    return np.asarray(_Memory(tensor)).view(DTYPES[tensor.dtype])  # no typestr spells bfloat16


class _Memory:
    __slots__ = ("__array_interface__", "owner")

    def __init__(self, tensor: Tensor) -> None:
        size = tensor.itemsize
        self.owner = tensor
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": tensor.shape,
            "strides": tuple([stride * size for stride in tensor.stride()]),
            "typestr": f"|V{size}",
            "version": 3,
        }
