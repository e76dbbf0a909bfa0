"""Jobs as an operator, for tensors that only the dispatcher can handle: mostly while tracing."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import conv_flop_count, register_flop_formula

from faltung.problem.geometry import Shape
from faltung.problem.options import Options
from faltung.torch._engine import compute
from faltung.torch._job import OPERANDS, Job
from faltung.torch._untraced import untraced

library = torch.library.Library("faltung", "DEF")
library.define(
    "convolve(Tensor first, Tensor second, Tensor? bias, str result, SymInt[] shape, "
    "int[] image_order, int[] weight_order, int[] stride, int[] pad_begin, int[] pad_end, "
    "int[] dilation, int groups, str options) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)


def dispatch(first: Tensor, second: Tensor, bias: Tensor | None, job: Job) -> Tensor:
    """The operator's tensors have one dtype."""
    if job.weight_dtype:
        second, bias = second.to(first.dtype), None if bias is None else bias.to(first.dtype)
    result = torch.ops.faltung.convolve.default(first, second, bias, *flatten(job))
    return result.to(job.weight_dtype) if job.weight_dtype and job.result == "w" else result


def flatten(job: Job) -> tuple[Any, ...]:
    begin, end = zip(*job.padding, strict=True)
    layout = job.result, job.shape, job.image_order, job.weight_order
    options = json.dumps(job.options._asdict())
    return *layout, job.stride, begin, end, job.dilation, job.groups, options


def unflatten(*fields: Any) -> Job:
    result, shape, image_order, weight_order, stride, begin, end, dilation, groups, options = fields
    return Job(
        result=result,
        shape=tuple(shape),
        image_order=tuple(image_order),
        weight_order=tuple(weight_order),
        stride=tuple(stride),
        padding=tuple(zip(begin, end, strict=True)),
        dilation=tuple(dilation),
        groups=groups,
        options=Options(**json.loads(options)),
    )


@untraced
def _compute(first: Tensor, second: Tensor, bias: Tensor | None, *fields: Any) -> Tensor:
    return compute(first, second, bias, unflatten(*fields))


def _pretend(first: Tensor, second: Tensor, bias: Tensor | None, *fields: Any) -> Tensor:
    return unflatten(*fields).empty(first)


def _count_flops(first: Shape, second: Shape, _: Any, result: str, *fields: Any, **out: Any) -> int:
    """As PyTorch counts its own: a weight gradient as if there were no groups."""
    shapes = dict(zip(OPERANDS[result], (first, second), strict=True)) | {result: out["out_shape"]}
    groups = unflatten(result, *fields).groups if result == "w" else 1
    return int(conv_flop_count(shapes["x"], shapes["w"], shapes["y"]) * groups)


library.impl("convolve", _compute, "CPU")
library.impl("convolve", _compute, "CUDA")
torch.library.register_fake("faltung::convolve", _pretend, lib=library)
register_flop_formula(torch.ops.faltung.convolve)(_count_flops)
