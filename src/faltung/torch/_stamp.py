"""Telling whether tensors still hold what they held when a snapshot was taken of them.

PyTorch counts most writes in a tensor's version. It does not count a fused optimiser's step, a
norm's update of its running statistics, or new memory put under `.data`, as `Module.to` does.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from faltung.torch._private import version_of
from faltung.torch._tensors import is_plain
from faltung.torch._untraced import untraced

_SAMPLE_BYTES = 64
_stamps: weakref.WeakValueDictionary[int, Stamp] = weakref.WeakValueDictionary()


class Stamp:
    """It keeps no tensor alive. Inference tensors have no version, and cannot be stamped.

    `on_release` is called when the memory of a tensor is freed, before another can get its address.
    The stamp means nothing from then on.
    """

    def __init__(self, tensors: Sequence[Tensor], on_release: Callable[[], Any]) -> None:
        # Storages, since `swap_tensors` refuses a tensor that has a weak reference.
        self.storages = [weakref.ref(t.untyped_storage(), lambda _: on_release()) for t in tensors]
        self.was_stepped = False
        self._filters = [position for position, tensor in enumerate(tensors) if tensor.ndim > 1]
        self._state = self._state_of(tensors)
        self._samples = [_sample(tensor) for tensor in tensors if tensor.is_cpu]
        self._values = b"".join(self._samples)
        _follow_optimisers()
        _stamps[id(self)] = self

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """The caller has found them at the same addresses, so the samples can be read."""
        return (
            not self.was_stepped
            and self._state == self._state_of(tensors)
            and self._values == b"".join(self._samples)
        )

    def _state_of(self, tensors: Sequence[Tensor]) -> tuple[list[Any], ...]:
        layouts = [(tensors[i].shape, tensors[i].stride()) for i in self._filters]
        return list(map(version_of, tensors)), layouts


def _sample(tensor: Tensor) -> ctypes.Array[ctypes.c_char]:
    """A live view of the whole of a buffer that may be running statistics.

    Of other tensors only the start, which shows most writes through `.data`, such as averaging.
    """
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    span = (1 + sum((size - 1) * stride for size, stride in axes)) * tensor.itemsize
    is_whole = tensor.ndim == 1 and not isinstance(tensor, nn.Parameter)
    size = span if is_whole else min(span, _SAMPLE_BYTES)
    return (ctypes.c_char * size).from_address(tensor.data_ptr())


@cache
def _follow_optimisers() -> None:
    register_optimizer_step_post_hook(_note_step)


@untraced
def _note_step(optimiser: Optimizer, *_: Any) -> None:
    if not _stamps:
        return
    parameters = (each for group in optimiser.param_groups for each in group["params"])
    stepped = {id(p.untyped_storage()) for p in parameters if p.grad is not None and is_plain(p)}
    for reference in _stamps.valuerefs():  # a copy, since other threads may add to them
        if (stamp := reference()) and any(id(storage()) in stepped for storage in stamp.storages):
            stamp.was_stepped = True
