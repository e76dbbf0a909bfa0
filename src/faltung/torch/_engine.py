"""A job on the engine, for plain tensors. Nothing here is recorded by autograd.

Between two convolutions the interpreter's caches are cold, and views and overlap checks would cost
a network several percent. So tensors are checked as arrays once for each layout and then passed by
address. A new result overlaps nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from faltung.api.arrays import Array, address
from faltung.api.call import Call, describe
from faltung.api.dispatch import choose_call
from faltung.api.functional import conv_bgrad
from faltung.gpu import devices
from faltung.gpu.arrays import GpuArray
from faltung.planner.cache import plan_cache
from faltung.problem.options import options
from faltung.problem.values import changed
from faltung.runtime.thread_limit import on_pytorchs_team
from faltung.torch._job import Job
from faltung.torch._tensors import aligned, array


def compute(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    job: Job,
    pack: Callable[[Call, Tensor], Array] | None = None,
) -> Tensor:
    """`pack` gives the weights, which are the second operand, packed for a call."""
    first, second, bias = aligned(first), aligned(second), None if bias is None else aligned(bias)
    if device := devices.device_of(first):
        return _enqueue(device, first, second, bias, job, pack)
    return on_pytorchs_team(job.options, _launch, first, second, bias, job, pack)


def _launch(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    job: Job,
    pack: Callable[[Call, Tensor], Array] | None,
) -> Tensor:
    result = job.empty(first)
    key = job, _signature(first), _signature(second), _signature(bias), pack is None
    call = plan_cache.get(key)
    if call is None:
        call = plan_cache.build(key, lambda: _choose(first, second, bias, result, job, bool(pack)))
    packed = None if pack is None else pack(call, second)
    call.launch(
        first.data_ptr(),
        second.data_ptr() if packed is None else address(packed),
        result.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        0,
        0,
    )
    return result


def _enqueue(
    device: str,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    job: Job,
    pack: Callable[[Call, Tensor], Any] | None,
) -> Tensor:
    """On a GPU the call makes the result, since the vendor's library brings its own."""
    key = job, _signature(first), _signature(second), _signature(bias), pack is None, device
    call: Any = plan_cache.get(key) or plan_cache.build(
        key, lambda: _choose(first, second, bias, job.empty(first), job, bool(pack))
    )
    weights = second if pack is None else pack(call, second).tensor
    return call.enqueue(first, weights, None, bias, None)


def operand(tensor: Tensor) -> Any:
    """As the engine's checks see it."""
    device = devices.device_of(tensor)
    return GpuArray(tensor, device) if device else array(tensor)


def sum_channels(grad: Tensor, job: Job) -> Tensor:
    """The bias gradient."""
    if devices.device_of(grad):
        return grad.sum([0, *range(2, grad.ndim)])
    total = grad.new_empty(grad.shape[1])
    with options(**job.options._asdict()):
        on_pytorchs_team(job.options, lambda: conv_bgrad(array(grad), out=array(total)))
    return total


def _signature(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype)


def _choose(
    first: Tensor, second: Tensor, bias: Tensor | None, result: Tensor, job: Job, packed: bool
) -> Call:
    kind: dict[str, Any] = {}
    if job.result == "w":
        kind = {"direction": "wgrad", "gradient_shape": job.shape}
    elif job.result == "x":
        kind = {"transposed": True, "output_padding": job.output_padding(second.shape)}
    problem = describe(
        operand(first),
        operand(second),
        None if bias is None else operand(bias),
        None,
        operand(result),
        stride=job.stride,
        padding=job.padding,
        dilation=job.dilation,
        groups=job.groups,
        packed=packed,
        **kind,
    )
    if problem.device != "cpu":  # its results need even the strides that are never taken
        problem = changed(problem, **{f"{problem.result}_strides": result.stride()})
    return choose_call(problem, job.options)
