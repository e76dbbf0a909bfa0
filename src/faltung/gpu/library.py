"""Calling the vendor's library through PyTorch, and the epilogue that it does not fuse."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from faltung.gpu.launch import dtype_of
from faltung.gpu.vendor import LibraryCall, LibraryCopy
from faltung.problem.layout import significant, strides_in_order
from faltung.problem.nest import Shape, Slot, View

ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "relu": Tensor.relu_,
    "clip": Tensor.clamp_,
    "leaky_relu": functional.leaky_relu_,
    "hardswish": torch.ops.aten.hardswish_,
    "sigmoid": Tensor.sigmoid_,
    "silu": torch.ops.aten.silu_,
    "tanh": Tensor.tanh_,
    "gelu": torch.ops.aten.gelu_,
}
_changing_flags = threading.Lock()


class Library:
    """Runs a `LibraryCall` on operands by slot, and returns the tensor that starts with the result.

    That is y. If there is none, it is PyTorch's own result, provided that it has y's strides.
    """

    def __init__(self, call: LibraryCall) -> None:
        self._call, nest = call, call.nest
        self._dtype = getattr(torch, dtype_of(nest.x))
        operands = nest.operands()
        self._layouts = {view.slot: self._layout(view, extents) for view, extents in operands}
        self._transposed = nest.kind == "dgrad"
        self._geometry = (
            call.stride,
            call.padding,
            call.dilation,
            self._transposed,
            call.output_padding,
            nest.groups,
        )

    def __call__(self, operands: Sequence[Tensor | None], allocate: Callable[[], Tensor]) -> Tensor:
        nest = self._call.nest
        x, w = self._operand(operands[Slot.X], Slot.X), self._operand(operands[Slot.W], Slot.W)
        if torch.is_autocast_enabled(kind := x.device.type):  # it would change the result's dtype
            with torch.autocast(kind, enabled=False):
                return self(operands, allocate)
        result = self._wgrad(x, w) if nest.kind == "wgrad" else self._convolve(x, w)
        for slot in (Slot.BIAS, Slot.RESIDUAL):
            if slot in self._layouts:
                result.add_(self._operand(operands[slot], slot))
        if nest.activation:
            ACTIVATIONS[nest.activation.kind](result, *nest.activation.parameters)
        y, (shape, strides) = operands[Slot.Y], self._layouts[Slot.Y]
        if y is None and significant(shape, result.stride()) == significant(shape, strides):
            return result
        y = allocate() if y is None else y
        self._operand(y, Slot.Y).copy_(result)
        return y

    def _convolve(self, x: Tensor, w: Tensor) -> Tensor:
        """Unlike `torch.convolution`, this takes its flags as arguments."""
        call, cudnn = self._call, torch.backends.cudnn
        benchmark = call.benchmark or cudnn.benchmark
        flags = benchmark, cudnn.deterministic, cudnn.enabled, call.tf32
        return torch._convolution(x, w, None, *self._geometry, *flags)

    def _wgrad(self, x: Tensor, dy: Tensor) -> Tensor:
        w = x.new_empty_strided(*self._layouts[Slot.Y])  # only its layout is read
        with library_flags(self._call.benchmark, self._call.tf32 or x.dtype is not torch.float32):
            wanted = False, True, False
            return torch.ops.aten.convolution_backward(dy, x, w, None, *self._geometry, wanted)[1]

    def _operand(self, tensor: Tensor, slot: int) -> Tensor:
        shape, strides = self._layouts[slot]
        if tensor.dtype is not self._dtype:  # packed weights are bytes
            tensor = tensor.view(self._dtype)
        return tensor.as_strided(shape, strides)

    def _layout(self, view: View, extents: Shape) -> tuple[Shape, Shape]:
        """PyTorch reads the memory format from every stride, even of an axis of one element."""
        rank, nest = len(self._call.stride), self._call.nest
        groups, channels, outer, *sizes = extents
        channel = view.channel if channels > 1 else view.group
        shape = [outer, groups * channels, *sizes[-rank:]]
        strides = [view.axes[0], channel, *view.axes[-rank:]]
        if view.slot in ((Slot.Y, Slot.RESIDUAL) if nest.kind == "wgrad" else (Slot.W,)):
            shape[:2], strides[:2] = shape[1::-1], strides[1::-1]
        plain, last = range(rank + 2), (0, *range(2, rank + 2), 1)
        taken = significant(tuple(shape), strides)
        for order in (last, plain) if self._call.channels_last else (plain, last):
            if significant(tuple(shape), usual := strides_in_order(tuple(shape), order)) == taken:
                return tuple(shape), usual
        return tuple(shape), taken


def copy(step: LibraryCopy, w: Tensor, packed: Tensor) -> None:
    source = w.detach().as_strided(step.extents, step.source.strides)
    place = packed.view(w.dtype)[step.destination.offset :]
    place.as_strided(step.extents, step.destination.strides).copy_(source)


@contextmanager
def library_flags(benchmark: bool, allow_tf32: bool) -> Iterator[None]:
    """The weight gradient reads the process's flags, so they change for the length of the call."""
    with _changing_flags:
        switches = benchmark and not torch.backends.cudnn.benchmark
        try:
            if switches:
                torch._C._set_cudnn_benchmark(True)  # the attribute may be frozen
            with nullcontext() if allow_tf32 or not _uses_tf32() else _without_tf32():
                yield
        finally:
            if switches:
                torch._C._set_cudnn_benchmark(False)


def _uses_tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Each flag follows a broader one until it is set, and reading it does not tell if it has been.

    The convolutions' own can never be returned to its default, so it is set only if it must be.
    """
    cudnn, change = torch.backends.cudnn, partial(torch._C._set_fp32_precision_setter, "cuda")
    before = cudnn.fp32_precision
    change("all", "ieee")
    was_set = _uses_tf32()
    try:
        if was_set:
            change("conv", "ieee")
        yield
    finally:
        if was_set:
            change("conv", "tf32")
        change("all", "none")
        if cudnn.fp32_precision != before:
            change("all", before)
