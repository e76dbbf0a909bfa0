"""A job on the engine, for plain tensors. Nothing here is recorded by autograd.

Between two convolutions the interpreter's caches are cold, and views and overlap checks would cost
a network several percent. So tensors are checked as arrays once for each layout and then passed by
address. A new result overlaps nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from faltung.api.arrays import Array, address
from faltung.api.call import Call, describe
from faltung.api.dispatch import choose_call
from faltung.gpu import devices
from faltung.gpu.arrays import GpuArray
from faltung.planner.cache import plan_cache
from faltung.problem.geometry import Shape
from faltung.problem.problem import Problem
from faltung.problem.values import changed
from faltung.runtime.thread_limit import on_pytorchs_team
from faltung.torch._job import Job
from faltung.torch._sizes import call_at_this_size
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


def call_for(first: Tensor, second: Tensor, bias: Tensor | None, job: Job, packed: bool) -> Call:
    """On the CPU. It is planned, but nothing is compiled before it runs."""
    key = job, _signature(first), _signature(second), _signature(bias), packed
    call: Call = plan_cache.get(key) or plan_cache.build(
        key, lambda: _choose(first, second, bias, job, packed)
    )
    return call


def _choose(first: Tensor, second: Tensor, bias: Tensor | None, job: Job, packed: bool) -> Call:
    def pose() -> Problem:
        return _problem(first, second, bias, job.empty(first), job, packed)

    images = [first, second] if job.result == "w" else [first]
    weights = second.dtype if job.result == "w" else _signature(second)
    extra = job.result == "x" and job.output_padding(second.shape)
    return call_at_this_size(
        job, images, (first.dtype, weights, _signature(bias), packed, extra), pose
    )


def _launch(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    job: Job,
    pack: Callable[[Call, Tensor], Array] | None,
) -> Tensor:
    call, result = call_for(first, second, bias, job, pack is not None), job.empty(first)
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
        key,
        lambda: choose_call(
            _problem(first, second, bias, job.empty(first), job, bool(pack)), job.options
        ),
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
    ones, summing = _summing(grad.shape, grad.dtype, job)
    return compute(ones, grad, None, summing).view(-1)


@lru_cache(maxsize=1024)
def _summing(shape: Shape, dtype: torch.dtype, job: Job) -> tuple[Tensor, Job]:
    """A bias is the weights of one tap on an image of ones. A forced algorithm does not bind it."""
    batch, channels, *sizes = shape
    unit, order = (1,) * len(sizes), tuple(range(len(shape)))
    ones = torch.ones((), dtype=dtype, device="cpu").expand(batch, 1, *sizes)
    geometry = {"stride": unit, "padding": ((0, 0),) * len(unit), "dilation": unit, "groups": 1}
    result = {"result": "w", "shape": (channels, 1, *unit), "weight_order": order}
    return ones, changed(job, options=job.options._replace(algorithm=None), **geometry, **result)


def _signature(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype)


def _problem(
    first: Tensor, second: Tensor, bias: Tensor | None, result: Tensor, job: Job, packed: bool
) -> Problem:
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
        w_dtype=job.weight_dtype,
        **kind,
    )
    if problem.device != "cpu":  # its results need even the strides that are never taken
        problem = changed(problem, **{f"{problem.result}_strides": result.stride()})
    return problem
