"""Running a job so that PyTorch can differentiate, map and trace it."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from faltung.torch import _operator
from faltung.torch._batching import run_mapped
from faltung.torch._engine import compute, sum_channels
from faltung.torch._job import OPERANDS, Job
from faltung.torch._private import (
    below_autograd,
    forward_mode_enabled,
    is_mapping_or_differentiating,
    is_transforming,
    unseen_by_subclasses,
    will_execute,
)
from faltung.torch._tensors import are_plain
from faltung.torch._untraced import untraced


def run(first: Tensor, second: Tensor, bias: Tensor | None, job: Job) -> Tensor:
    """Take the cheapest route that serves these tensors."""
    if is_unobserved(first, second, bias):
        return compute(first, second, bias, job)
    if is_mapping_or_differentiating() or are_plain(first, second, bias):
        return Convolution.apply(first, second, bias, job)
    return _operator.dispatch(first, second, bias, job)


def is_unobserved(*tensors: Tensor | None) -> bool:
    """Whether nothing differentiates, maps or traces an operation on these tensors."""
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        return False
    return not is_transforming() and are_plain(*tensors)


class Convolution(torch.autograd.Function):  # type: ignore[misc]
    """Each rule is made of jobs again, so they compose to any order."""

    @staticmethod
    def forward(first: Tensor, second: Tensor, bias: Tensor | None, job: Job) -> Tensor:
        if are_plain(first, second, bias):
            return compute(first, second, bias, job)
        with below_autograd():
            return _operator.dispatch(first, second, bias, job)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        first, second, _, ctx.job = inputs
        ctx.save_for_backward(first, second)
        ctx.save_for_forward(first, second)
        ctx.set_materialize_grads(False)

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        job = ctx.job
        roles = OPERANDS[job.result]
        known = dict(zip(roles, ctx.saved_tensors, strict=True)) | {job.result: grad}

        def gradient(role: str) -> Tensor:
            first, second = (known[operand] for operand in OPERANDS[role])
            return run(first, second, None, job.gradient(role, known[role].shape))

        with unseen_by_subclasses():  # PyTorch's own backward is unseen too
            return (
                gradient(roles[0]) if _is_wanted(ctx, 0) else None,
                gradient(roles[1]) if _is_wanted(ctx, 1) else None,
                _bias_gradient(grad, job) if _is_wanted(ctx, 2) else None,
                None,
            )

    @staticmethod
    def jvp(
        ctx: Any, d_first: Tensor | None, d_second: Tensor | None, d_bias: Tensor | None, _: None
    ) -> Tensor:
        (first, second), job = ctx.saved_tensors, ctx.job
        pairs = [(d_first, second), (first, d_second)]
        terms = [run(a, b, None, job) for a, b in pairs if a is not None and b is not None]
        # PyTorch turns forward mode off here, which would hide the sum from an enclosing jvp.
        with forward_mode_enabled(True):
            if d_bias is not None:
                spread = d_bias.to(first.dtype).reshape(-1, *[1] * len(job.stride))
                spread = spread.expand(job.shape)
                terms.append(spread if terms else spread.clone())
            return reduce(torch.add, terms)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        *tensors, job = inputs
        return run_mapped(run, info.batch_size, tensors, list(axes), job)


def _is_wanted(ctx: Any, index: int) -> bool:
    """An input may require a gradient that this pass, such as `grad(y, x)`, does not ask for."""
    return bool(ctx.needs_input_grad[index]) and will_execute(ctx.next_functions[index][0])


def _bias_gradient(grad: Tensor, job: Job) -> Tensor:
    return sum_channels(grad, job) if is_unobserved(grad) else grad.sum([0, *range(2, grad.ndim)])


@untraced
def _differentiably(first: Tensor, second: Tensor, bias: Tensor | None, *fields: Any) -> Tensor:
    return Convolution.apply(first, second, bias, _operator.unflatten(*fields))


# Not `register_autograd`, which has no forward mode and would give tangents of zero.
_operator.library.impl("convolve", _differentiably, "Autograd")
