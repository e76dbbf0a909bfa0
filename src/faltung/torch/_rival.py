"""Predicting where PyTorch's own kernel beats ours. Times are cycles of the planner's cost model.

Nothing is measured, so a model is divided in the same way each time that it runs on a machine.
"""

from __future__ import annotations

from functools import cache
from math import prod

import torch
from torch import Tensor

from faltung.jit.integers import round_up
from faltung.problem.options import Options
from faltung.torch._autocast import autocast
from faltung.torch._autograd import is_unobserved
from faltung.torch._convolve import with_every_position
from faltung.torch._engine import call_for
from faltung.torch._job import Job
from faltung.torch._private import PLAIN_BACKENDS, select_backend
from faltung.torch._request import NotServedError

PYTORCH_IS_FASTER = "PyTorch's own kernel is predicted to be faster"
MARGIN = 1.0  # how many times as long as PyTorch's our time may be predicted to be

# What a call takes beyond one of PyTorch's plain kernels: without gradients, and with them.
_OUR_CALL, _ONEDNN_CALL = (60e3, 700e3), (200e3, 600e3)
_PRODUCTS_A_GRADIENT = 3
_BYTE = 0.15  # read or written once, from beyond the core's own caches
_ONEDNN_EFFICIENCY, _PLAIN_EFFICIENCY = 0.8, 0.35
_AMX_SPEEDUP, _AMX_DEPTH = 6.0, 32  # what oneDNN sustains over its float32, from so many inputs on
_EMULATED_SPEEDUP, _SCALAR_SPEEDUP = 0.7, 0.05  # of halves that the CPU cannot multiply


def insists_on_faltung(options: Options) -> bool:
    """These promise something of how a sum is made, which PyTorch would not keep."""
    limits = options.algorithm, options.workspace_limit
    return options.deterministic or options.numerics == "strict" or limits != (None, None)


def check_gain(image: Tensor, weight: Tensor, bias: Tensor | None, job: Job, frozen: bool) -> None:
    """For plain tensors on the CPU. Raises `NotServedError` if there is none."""
    if insists_on_faltung(job.options) or job.options.threads != torch.get_num_threads():
        return
    ours, theirs = predict(image, weight, bias, job, frozen)
    if ours > MARGIN * theirs:
        raise NotServedError(PYTORCH_IS_FASTER)


def predict(
    image: Tensor, weight: Tensor, bias: Tensor | None, job: Job, frozen: bool
) -> tuple[float, float]:
    """Our time and PyTorch's. Each gradient is taken to cost what the forward pass does."""
    trains = not is_unobserved(image, weight, bias)
    with torch.no_grad():
        image = with_every_position(
            image if image.ndim == weight.ndim else image[None], weight, job
        )
        image, weight, bias = autocast(image, weight, bias, job)
        call = call_for(image, weight, bias, job, frozen and not trains)
        onednn = _uses_onednn(image, weight, job)
    passes = _PRODUCTS_A_GRADIENT if trains else 1
    # The planner takes the images to be in cache, which they are less often than not.
    fetching = (image.numel() + prod(job.shape)) * image.itemsize * _BYTE / 2 / job.options.threads
    ours = fetching + sum(choice.cycles for choice in call.executable.choices)
    theirs = _pytorch_cycles(image, weight, job, onednn)
    return _OUR_CALL[trains] + passes * ours, onednn * _ONEDNN_CALL[trains] + passes * theirs


def _uses_onednn(image: Tensor, weight: Tensor, job: Job) -> bool:
    """PyTorch leaves it out for small layers, and where the CPU is too old for the dtype."""
    padding, none = [max(pair) for pair in job.padding], [0] * len(job.stride)
    settings = job.stride, padding, job.dilation, job.result == "x", none, job.groups
    stand_in = image.new_empty(()).expand(weight.shape)
    return select_backend(image, stand_in, None, *settings) not in PLAIN_BACKENDS


def _pytorch_cycles(image: Tensor, weight: Tensor, job: Job, onednn: bool) -> float:
    lanes = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
    inputs, outputs = image.shape[1] // job.groups, job.shape[1] // job.groups
    windows = prod(image.shape if job.result == "x" else job.shape) // weight.shape[0]
    products, speedup = windows * weight.numel(), _speedup(image.dtype, onednn, inputs)
    moved = image.numel() + prod(job.shape)
    if onednn:
        padding = 1.0 if inputs == outputs == 1 else round_up(outputs, lanes) / outputs
        products, speedup = products * padding, speedup * _ONEDNN_EFFICIENCY
        # It reorders the weights, and images that are not channels-last.
        moved = moved * (1 if job.image_order[-1] == 1 else 3) + 3 * weight.numel()
    else:
        speedup *= _PLAIN_EFFICIENCY
        is_unfolded = prod(weight.shape[2:]) > 1 or max(job.stride) > 1
        moved += weight.numel() + 2 * is_unfolded * products // outputs
    cycles = products / (2 * lanes * speedup) + moved * image.itemsize * _BYTE
    return float(cycles / job.options.threads)


def _speedup(dtype: torch.dtype, onednn: bool, inputs: int) -> float:
    """Of PyTorch's products over those in float32, with so many inputs in a group."""
    if dtype.itemsize > 2:
        return float(4 / dtype.itemsize)
    if not onednn:
        return _SCALAR_SPEEDUP
    name, has = "bf16" if dtype is torch.bfloat16 else "fp16", _capabilities().get
    if has(f"amx_{name}"):
        return max(1.0, _AMX_SPEEDUP * min(1.0, inputs / _AMX_DEPTH))
    if name == "bf16" and (has("avx512_bf16") or has("bf16")):
        return min(2.0, inputs)
    return _EMULATED_SPEEDUP


@cache
def _capabilities() -> dict[str, object]:
    return dict(torch.cpu.get_capabilities())
