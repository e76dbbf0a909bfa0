"""PyTorch, and oneDNN through it."""

from functools import partial
from typing import Any

import torch

from faltung import Problem
from faltung.api.arrays import Array
from faltung.bench.cases import Case, channels_last
from faltung.bench.layers import memory_format_of
from faltung.bench.peers.terms import even_padding, is_common, is_frozen
from faltung.bench.precision import may_round
from faltung.bench.timing import Runnable
from faltung.problem.geometry import Shape


def calls(case: Case, threads: int) -> list[Runnable]:
    """Both memory orders, and packed weights. Each of the three is the fastest on some layers.

    A call on contiguous arrays with nothing prepared is compared with that same call alone.
    """
    problem = case.problem
    padding = even_padding(problem)
    if padding is None or problem.quantization or not is_common(problem):
        return []
    torch.set_num_threads(threads)
    torch.backends.mkldnn.conv.fp32_precision = "bf16" if may_round(problem) else "none"
    arrays = [case.x, case.w] if problem.direction == "forward" else [case.dy, case.x, case.w]
    ways = [_call(case, arrays, *padding)]
    if problem.packed or memory_format_of(problem) == "channels_last":
        ways.append(_call(case, [channels_last(array) for array in arrays], *padding))
    return ways + (_packed_calls(case, *padding) if _can_pack(problem) else [])


def _tensor(array: Array) -> torch.Tensor:
    """By its bits, since `from_numpy` does not know bfloat16."""
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def _can_pack(problem: Problem) -> bool:
    """oneDNN has halves on some CPUs only."""
    if short := {"float16": "fp16", "bfloat16": "bf16"}.get(problem.dtype):
        is_supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{short}_supported", bool)
        return is_frozen(problem) and bool(is_supported())
    return is_frozen(problem) and problem.dtype == "float32"


def _call(case: Case, arrays: list[Array], padding: Shape, extra: Shape) -> Runnable:
    problem, tensors = case.problem, [_tensor(array) for array in arrays]
    geometry = problem.stride, padding, problem.dilation, problem.transposed, extra, problem.groups
    if problem.direction == "forward":
        return partial(torch.convolution, *tensors, None, *geometry)
    wanted = [problem.direction == "dgrad", problem.direction == "wgrad", False]
    backward, index = torch.ops.aten.convolution_backward.default, wanted.index(True)
    return lambda: backward(*tensors, None, *geometry, wanted)[index]


def _packed_calls(case: Case, padding: Shape, extra: Shape) -> list[Runnable]:
    """The oneDNN operators that `torch.compile` emits for frozen weights, if they are there."""
    onednn, problem = torch.ops.mkldnn, case.problem
    kind = "convolution_transpose" if problem.transposed else "convolution"
    if not hasattr(onednn, f"_reorder_{kind}_weight"):
        return []
    if any(amount >= stride for amount, stride in zip(extra, problem.stride, strict=True)):
        return []

    x, w, stride, dilation = case.x, case.w, problem.stride, problem.dilation
    if problem.rank == 1:  # They have no 1-D form: a signal is an image of one row.
        x, w = x[:, :, None], w[:, :, None]
        padding, extra, stride, dilation = (0, *padding), (0, *extra), (1, *stride), (1, *dilation)
    geometry: list[Any] = [padding, *[extra] * problem.transposed, stride, dilation, problem.groups]

    packed = getattr(onednn, f"_reorder_{kind}_weight")(_tensor(w), *geometry, x.shape)
    image, bias, activation = _tensor(channels_last(x)), None, ("none", (), None)
    run = getattr(onednn, f"_{kind}_pointwise")
    return [partial(run, image, packed, bias, *geometry, *activation)]
