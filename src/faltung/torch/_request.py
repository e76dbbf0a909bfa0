"""A call in PyTorch's terms, and its translation into a job.

Whatever is not recognised here goes to PyTorch, which computes it or raises its own error.
"""

from __future__ import annotations

import warnings
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.gpu import devices
from faltung.problem.checks import integer
from faltung.problem.geometry import Geometry, Shape, make_geometry
from faltung.problem.options import Options
from faltung.torch._autocast import autocast_dtype
from faltung.torch._job import Job
from faltung.torch._options import options_in_force, options_on_gpu
from faltung.torch._private import FakeTensor, FunctionalTensor, is_script_tracing
from faltung.torch._tensors import DTYPES, GPU_DTYPES, is_plain

TENSOR_TYPES = {Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor}
ORDINARY = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
TRANSPOSED = {1: torch.conv_transpose1d, 2: torch.conv_transpose2d, 3: torch.conv_transpose3d}


class NotServedError(Exception):
    """Says why a call is left to PyTorch."""


class Settings(NamedTuple):
    """Which of the six functions was called, and its arguments that are not tensors."""

    rank: int
    transposed: bool
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    output_padding: Any = 0


def hand_back(image: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings) -> Tensor:
    rank, transposed, stride, padding, dilation, groups, extra = settings
    if transposed:
        return TRANSPOSED[rank](image, weight, bias, stride, padding, extra, groups, dilation)
    return ORDINARY[rank](image, weight, bias, stride, padding, dilation, groups)


def job_for(image: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings) -> Job:
    """The job for these arguments, once the image has a batch axis. Raises `NotServedError`.

    Any subclass among them has had its turn, and now stands for its data alone.
    """
    if is_script_tracing():
        raise NotServedError("TorchScript is tracing")
    gpu = devices.device_of(image) if _is_data(image) else None
    if gpu and (missing := devices.missing_extra()):
        warnings.warn(f"{missing}. PyTorch computes them instead", RuntimeWarning, stacklevel=1)
        raise NotServedError(missing)
    for tensor in (image, weight) if bias is None else (image, weight, bias):
        _check_tensor(tensor, image, gpu)
    options = options_on_gpu() if gpu else options_in_force()
    half = None if gpu else autocast_dtype(image)
    stay = half and weight.dtype is torch.float32 and (bias is None or bias.dtype is weight.dtype)
    signature = (
        image.shape,
        image.stride(),
        weight.shape,
        weight.stride(),
        None if bias is None else bias.shape,
        options._replace(precision="bfloat16") if half is torch.bfloat16 else options,
        weight.dtype if stay else None,
        *settings,
    )
    try:
        return _remembered(*signature)
    except TypeError:  # lists and symbolic sizes do not hash
        return _translate(*signature)


def _is_data(value: Any) -> bool:
    """A subclass with a `__torch_dispatch__` is not: its memory may mean anything, or be absent."""
    return type(value) in TENSOR_TYPES or (isinstance(value, Tensor) and is_plain(value))


def _check_tensor(tensor: Tensor, image: Tensor, gpu: str | None) -> None:
    if not _is_data(tensor):
        raise NotServedError(f"an argument is a {type(tensor).__name__}")
    if gpu and devices.device_of(tensor) != gpu:
        raise NotServedError("the devices differ")
    if not (gpu or tensor.is_cpu):
        raise NotServedError(f"the device is {tensor.device}")
    if tensor.dtype not in (GPU_DTYPES if gpu else DTYPES):
        raise NotServedError(f"the dtype is {tensor.dtype}")
    if tensor.dtype is not image.dtype and not (autocast_dtype(image) and autocast_dtype(tensor)):
        raise NotServedError("the dtypes differ")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise NotServedError("a tensor is not dense")


def _translate(
    shape: Shape,
    strides: Shape,
    w_shape: Shape,
    w_strides: Shape,
    bias_shape: Shape | None,
    options: Options,
    weight_dtype: torch.dtype | None,
    *fields: Any,
) -> Job:
    settings = Settings(*fields)
    axes = settings.rank + 2
    if len(shape) == axes - 1:
        shape, strides = (1, *shape), (shape[0] * strides[0], *strides)
    if len(shape) != axes or len(w_shape) != axes:
        raise NotServedError("a tensor has the wrong number of axes")
    if 0 in shape or 0 in w_shape:
        raise NotServedError("a tensor is empty")
    try:
        geometry = _geometry(tuple(map(int, w_shape)), settings)
        if settings.transposed:
            result = _transposed_shape(shape, geometry, settings.output_padding)
        else:
            result = geometry.output_shape(tuple(shape))
    except (TypeError, ValueError) as error:
        raise NotServedError(str(error)) from error
    if bias_shape is not None and tuple(bias_shape) != result[1:2]:
        raise NotServedError("the bias does not have one value per output channel")
    last = _looks_channels_last(shape, strides) or _looks_channels_last(w_shape, w_strides)
    return Job(
        result="x" if settings.transposed else "y",
        shape=result,
        image_order=(0, *range(2, axes), 1) if last else tuple(range(axes)),
        weight_order=memory_order(w_shape, w_strides),
        stride=geometry.stride,
        padding=tuple((int(begin), int(end)) for begin, end in geometry.padding_for(shape[2:])),
        dilation=geometry.dilation,
        groups=geometry.groups,
        options=options,
        weight_dtype=weight_dtype,
    )


_remembered = lru_cache(maxsize=4096, typed=True)(_translate)  # 1.0 must not pass for 1


def _geometry(w_shape: Shape, settings: Settings) -> Geometry:
    """The engine knows more ways to pad than PyTorch, and those must stay errors."""
    padding = settings.padding
    if not isinstance(padding, str):
        padding = _per_axis("padding", padding, settings.rank)
    elif settings.transposed or padding not in ("same", "valid"):
        raise ValueError(f"padding is {padding!r}")
    geometry = make_geometry(
        w_shape, settings.stride, padding, settings.dilation, settings.groups, "zeros"
    )
    if padding == "same" and max(geometry.stride) > 1:
        raise ValueError("padding is 'same', with a stride")
    return geometry


def _transposed_shape(y_shape: Shape, geometry: Geometry, output_padding: Any) -> Shape:
    if y_shape[1] != geometry.w_shape[0]:
        raise ValueError("the channels of the input and the weight differ")
    extras = _per_axis("output_padding", output_padding, len(y_shape) - 2)
    if any(
        e >= max(s, d) for e, s, d in zip(extras, geometry.stride, geometry.dilation, strict=True)
    ):
        raise ValueError("output_padding reaches both stride and dilation")
    axes = y_shape[2:], geometry.stride, geometry.spans, geometry.padding_for(y_shape[2:]), extras
    sizes = [
        (size - 1) * step + span - sum(ends) + extra
        for size, step, span, ends, extra in zip(*axes, strict=True)
    ]
    if any(size < 1 for size in sizes):
        raise ValueError("the padding leaves no output")
    return (y_shape[0], geometry.w_shape[1] * geometry.groups, *sizes)


def _per_axis(name: str, value: Any, rank: int) -> Shape:
    entries = value if isinstance(value, tuple | list) else [value]
    if len(entries) not in (1, rank):
        raise ValueError(f"{name} has {len(entries)} entries")
    return tuple(integer(name, entry, minimum=0) for entry in entries) * (rank // len(entries))


def _looks_channels_last(shape: Shape, strides: Shape) -> bool:
    """What `Tensor::suggest_memory_format` decides: slices count, and a tie does not."""
    if len(shape) < 4 or strides[1] == 0:
        return False
    reach = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < reach or (axis == 0 and reach == strides[1]):
            return False
        reach = strides[axis] * shape[axis]
    return True


def memory_order(shape: Shape, strides: Shape) -> Shape:
    """Axes of size one are placed too, since DistributedDataParallel compares every stride."""
    return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], -shape[axis])))
