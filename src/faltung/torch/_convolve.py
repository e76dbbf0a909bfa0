"""The path that all six functions share: translate the call, then run it or hand it back."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from faltung.torch._autocast import autocast
from faltung.torch._autograd import run
from faltung.torch._intercept import after_subclasses
from faltung.torch._job import Job
from faltung.torch._request import NotServedError, Settings, hand_back, job_for


def serve_or_hand_back(image: Tensor, weight: Tensor, bias: Tensor | None, *fields: Any) -> Tensor:
    settings = Settings(*fields)
    if _is_exporting_onnx():
        return hand_back(image, weight, bias, settings)
    return after_subclasses(_serve_if_possible, image, weight, bias, settings)


def _serve_if_possible(
    image: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
) -> Tensor:
    try:
        job = job_for(image, weight, bias, settings)
    except NotServedError:
        pass  # leave the handler first, so that PyTorch's error is not chained to this one
    else:
        return serve(image, weight, bias, job)
    return hand_back(image, weight, bias, settings)


def cast_and_run(image: Tensor, weight: Tensor, bias: Tensor | None, job: Job) -> Tensor:
    return run(*autocast(image, weight, bias, job), job)


def serve(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    job: Job,
    runner: Callable[[Tensor, Tensor, Tensor | None, Job], Tensor] = cast_and_run,
) -> Tensor:
    if image.ndim < len(job.shape):
        return serve(image.unsqueeze(0), weight, bias, job, runner).squeeze(0)
    return runner(with_every_position(image, weight, job), weight, bias, job)


def with_every_position(y: Tensor, weight: Tensor, job: Job) -> Tensor:
    """Output padding of a stride or more makes room for kernel positions that y lacks."""
    if job.result != "x" or max(job.dilation) == 1:
        return y
    pairs = zip(job.positions(weight.shape), y.shape[2:], strict=True)
    missing = [wanted - size for wanted, size in pairs]
    if not any(missing):
        return y
    return functional.pad(y, [end for count in reversed(missing) for end in (0, count)])


def _is_exporting_onnx() -> bool:
    onnx = sys.modules.get("torch.onnx")
    return onnx is not None and torch.compiler.is_exporting() and onnx.is_in_onnx_export()
