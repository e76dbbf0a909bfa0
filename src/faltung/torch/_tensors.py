"""Which tensors are plain memory, and that memory as NumPy sees it."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from faltung.api.arrays import Array
from faltung.problem.dtypes import FLOATS, numpy_dtype

DTYPES = {getattr(torch, name): numpy_dtype(name) for name in FLOATS}
GRAPH_DTYPES = torch.float32, torch.float64
GPU_DTYPES = torch.float32, torch.float16, torch.bfloat16


def _plain_keys(backend: str) -> set[int]:
    """Of a tensor that was made in inference mode, and of an ordinary one."""
    keys = torch._C.DispatchKey
    dense, autocast, autograd = (
        getattr(keys, kind + backend) for kind in ("", "Autocast", "Autograd")
    )
    inference = torch._C.DispatchKeySet(dense).add(autocast)
    return {inference.raw_repr(), inference.add(keys.ADInplaceOrView).add(autograd).raw_repr()}


_PLAIN_KEYS = _plain_keys("CPU") | _plain_keys("CUDA")


def is_plain(tensor: Tensor) -> bool:
    """False for a tensor that is fake, batched, wrapped or lazily negated."""
    return torch._C._dispatch_keys(tensor).raw_repr() in _PLAIN_KEYS


def are_plain(*tensors: Tensor | None) -> bool:
    """False too while a mode traces or counts their operations."""
    for tensor in tensors:
        if tensor is not None and not is_plain(tensor):
            return False
    return not torch._C._len_torch_dispatch_stack()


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
