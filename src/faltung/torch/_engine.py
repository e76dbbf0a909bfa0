"""A job on the engine, for plain tensors. Nothing here is recorded by autograd.

Between two convolutions the interpreter's caches are cold, and views and overlap checks would cost
a network several percent. So tensors are checked as arrays once for each layout and then passed by
address. A new result overlaps nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

import faltung
from faltung._arrays import Array, address
from faltung._call import Call, describe
from faltung.planner.cache import plan_cache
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


def sum_channels(grad: Tensor, job: Job) -> Tensor:
    """The bias gradient."""
    total = grad.new_empty(grad.shape[1])
    with faltung.options(**job.options._asdict()):
        faltung.conv_bgrad(array(grad), out=array(total))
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
        array(first),
        array(second),
        None if bias is None else array(bias),
        None,
        array(result),
        stride=job.stride,
        padding=job.padding,
        dilation=job.dilation,
        groups=job.groups,
        packed=packed,
        **kind,
    )
    return Call.choose(problem, job.options)
