"""A job under `vmap`, as one larger job: the mapped axis joins the batch or the groups."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from faltung.torch._job import OPERANDS, Job

Run = Callable[[Tensor, Tensor, Tensor | None, Job], Tensor]
_GROUPED_AXIS = {"x": 1, "y": 1, "w": 0}


def run_mapped(
    run: Run, count: int, tensors: list[Tensor], axes: list[int | None], job: Job
) -> tuple[Tensor, int]:
    """The result for (first, second, bias) mapped along these axes, and its own mapped axis."""
    first, second, bias = tensors
    if job.result != "w" and axes[1] is None and axes[2] is None:
        first = _merge(first, axes[0], 0, count)
        joined, groups = 0, job.groups
    else:
        roles = OPERANDS[job.result]
        first = _merge(first, axes[0], _GROUPED_AXIS[roles[0]], count)
        second = _merge(second, axes[1], _GROUPED_AXIS[roles[1]], count)
        bias = None if bias is None else _merge(bias, axes[2], 0, count)
        joined, groups = _GROUPED_AXIS[job.result], job.groups * count
    size = job.shape[joined]
    shape = (*job.shape[:joined], count * size, *job.shape[joined + 1 :])
    result = run(first, second, bias, replace(job, shape=shape, groups=groups))
    return result.unflatten(joined, (count, size)), joined


def _merge(tensor: Tensor, mapped: int | None, axis: int, count: int) -> Tensor:
    """Make the mapped axis the outer part of `axis`. An unmapped tensor is repeated."""
    if mapped is None:
        tensor, mapped = tensor.expand(count, *tensor.shape), 0
    return tensor.movedim(mapped, axis).flatten(axis, axis + 1)
