"""Other people's arrays, seen as NumPy arrays without a copy. PyTorch is never imported.

Callers that serve GPUs ask for arrays `anywhere`. They may then get a `GpuArray`, which passes for
an `Array` in all the checks, but which has no `address`.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from faltung.gpu import devices
from faltung.problem.dtypes import numpy_dtype
from faltung.problem.layout import may_overlap_itself, significant
from faltung.system.fork import no_fork
from faltung.system.pool import result_memory

if TYPE_CHECKING:
    from faltung.problem.geometry import Shape

Array = np.ndarray[Any, np.dtype[Any]]

ALIGNMENT = 64
_HEADER_BYTES = object.__basicsize__
_word_at = ctypes.c_size_t.from_address
_OVERLAP_EFFORT = 10_000  # tells slices of one array apart; what is harder counts as overlap


def address(array: Array) -> int:
    """Where element [0, ..., 0] is: the first field of NumPy's struct, which its ABI fixes."""
    return _word_at(id(array) + _HEADER_BYTES).value


def start_of(array: Any) -> int:
    """As `address`, on any device."""
    return address(array) if type(array) is np.ndarray else int(array.address)


def view(name: str, value: Any, anywhere: bool = False) -> Array:
    """A NumPy array over the memory of an array, a PyTorch tensor or a DLPack exporter."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if is_tensor(value):
        on_gpu = anywhere and devices.device_of(value)
        return _gpu_view()(name, value) if on_gpu else _tensor_view(name, value)
    if anywhere and devices.exports_gpu_memory(value):
        return _gpu_view()(name, value)
    if not hasattr(value, "__dlpack__"):
        raise TypeError(
            f"{name} must be a NumPy array, a PyTorch tensor or support DLPack, "
            f"got {type(value).__name__}"
        )
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if _is_host_bfloat16(value):  # NumPy's DLPack does not know it
            return np.asarray(value)
        raise TypeError(f"{name} must be an array of real numbers on the CPU: {error}") from error


def readable(name: str, value: Any, anywhere: bool = False) -> Array:
    """A view that kernels can read, or a copy if the array is unaligned or byte-swapped."""
    array = value if type(value) is np.ndarray else view(name, value, anywhere)
    if array.flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="))


def writable(out: Any, anywhere: bool = False) -> Array:
    """A view that kernels can write, or else a stand-in, which `deliver` copies to `out`."""
    array = out if type(out) is np.ndarray else view("out", out, anywhere)
    flags = array.flags
    if not flags.forc and may_overlap_itself(array.shape, array.strides, array.itemsize):
        raise ValueError(
            f"out must not overlap itself, but has shape {array.shape} "
            f"and strides of {array.strides} bytes"
        )
    if not flags.writeable:
        raise ValueError("out must be writable, but is read-only")
    if flags.aligned and array.dtype.isnative:
        return array
    return np.empty_like(array, array.dtype.newbyteorder("="))


def deliver(y: Array, x: Any, out: Any) -> Any:
    """What a call returns: `out`, filled with y, or else y with the array type of x."""
    if out is None:
        return y if type(x) is np.ndarray else _like(x, y)
    if type(y) is not np.ndarray:
        cast(Any, y).deliver_to(out)
    elif y is not out:
        destination = view("out", out)
        if address(destination) != address(y):
            np.copyto(destination, y)
        if is_tensor(out):  # so that autograd notices if it had saved the old values
            sys.modules["torch"].autograd.graph.increment_version(out)
    return out


def as_workspace(buffer: Any) -> Array:
    """A view of any writable, contiguous buffer."""
    try:
        is_array = hasattr(buffer, "__dlpack__")
        array = view("workspace", buffer, True) if is_array else np.asarray(memoryview(buffer))
    except TypeError as error:
        raise TypeError(f"workspace must be an array, or a buffer on the CPU: {error}") from error
    if array.dtype.hasobject:
        raise TypeError("workspace must hold plain bytes or numbers, got Python objects")
    if not (array.flags.writeable and array.flags.forc):
        raise ValueError("workspace must be writable and contiguous")
    return array


def overlap(first: Array | None, second: Array) -> bool:
    return first is not None and np.may_share_memory(first, second, _OVERLAP_EFFORT)  # type: ignore[arg-type]


def coincide(first: Array, second: Array) -> bool:
    """Whether two views have each element at the same address."""
    return first is second or (
        start_of(first) == start_of(second)
        and first.shape == second.shape
        and significant(first.shape, first.strides) == significant(second.shape, second.strides)
    )


def element_strides(array: Array) -> Shape:
    return tuple(stride // array.itemsize for stride in array.strides)


class Allocator:
    """Makes uninitialised arrays of one layout, whose memory starts on a cache line."""

    def __init__(self, shape: Shape, strides: Shape, dtype: np.dtype[Any]) -> None:
        steps = [step * dtype.itemsize for step in significant(shape, strides)]
        reaches = [(size - 1) * step for size, step in zip(shape, steps, strict=True)]
        self._shape, self._dtype = shape, dtype
        self._strides = tuple(stride * dtype.itemsize for stride in strides)
        self._origin = -sum(reach for reach in reaches if reach < 0)
        self._bytes = sum(map(abs, reaches)) + dtype.itemsize + ALIGNMENT

    def empty(self) -> Array:
        memory = result_memory(self._bytes)
        start = self._origin + -address(memory) % ALIGNMENT
        return np.ndarray(self._shape, self._dtype, memory, start, self._strides)


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


@cache
def _gpu_view() -> Callable[[str, Any], Array]:
    devices.require_extra()
    with no_fork:  # a child would wait for ever on the half-done import
        from faltung.gpu.arrays import GpuArray

    return cast(Any, GpuArray.of)  # type: ignore[no-any-return]


def _is_host_bfloat16(value: Any) -> bool:
    is_bfloat16 = str(getattr(value, "dtype", None)) == "bfloat16"
    return is_bfloat16 and hasattr(value, "__array__") and value.__dlpack_device__()[0] == 1


def _tensor_view(name: str, tensor: Any) -> Array:
    try:
        array: Array = tensor.numpy()
        return array
    except (RuntimeError, TypeError) as error:
        reason = error
    if not tensor.is_cpu:
        raise ValueError(f"{name} must be on the CPU, but is on {tensor.device}")
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, but this call records none; "
            f"pass {name}.detach() or call under torch.no_grad()"
        )
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16 and tensor.layout == torch.strided and not tensor.is_neg():
        return _tensor_view(name, tensor.detach().view(torch.int16)).view(numpy_dtype("bfloat16"))
    if tensor.is_neg() and name not in ("out", "workspace"):
        return _tensor_view(name, tensor.resolve_neg())
    raise TypeError(
        f"{name} must be a plain, dense tensor of floats or bytes, got {tensor.dtype}: {reason}"
    )


def _like(x: Any, y: Array) -> Any:
    if type(y) is not np.ndarray:
        return cast(Any, y).like(x)
    foreign = y.dtype.kind == "V"  # bfloat16
    if is_tensor(x):
        torch = sys.modules["torch"]
        tensor = torch.from_numpy(y.view(np.int16) if foreign else y)
        return tensor.view(torch.bfloat16) if foreign else tensor
    if isinstance(x, np.ndarray) or not hasattr(x, "__array_namespace__"):
        return y
    namespace = x.__array_namespace__()
    return namespace.asarray(y) if foreign else namespace.from_dlpack(y)
