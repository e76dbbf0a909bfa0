"""Layers on a GPU: their operands, their timing, and the vendor's library as the peer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from faltung import Plan, Problem
from faltung.api.arrays import Array
from faltung.bench.cases import Case
from faltung.bench.layers import image_shape, memory_format_of, weight_shape
from faltung.bench.peers.terms import even_padding, is_common
from faltung.bench.timing import Runnable
from faltung.gpu import devices
from faltung.gpu.library import ACTIVATIONS, library_flags
from faltung.problem import layout
from faltung.problem.options import current_options

_SAMPLES_A_ROUND = 5
PEAK_SIDE = 8192


class GpuCase(Case):
    """The same operands as on the CPU, with the same strides."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._gpu = devices.gpu(problem.device)
        self._tensors = {name: self._upload(array) for name, array in self._arrays.items()}

    def call(self, plan: Plan) -> Callable[[], Any]:
        first, second = (self._tensors[name] for name in self.problem.inputs)
        weights = plan.pack(second) if self.problem.packed else second
        bias, residual = self._tensors.get("bias"), self._tensors.get("residual")
        return partial(plan, first, weights, bias, residual=residual)

    def error_of(self, result: Any) -> float:
        return super().error_of(result.float().cpu().numpy())

    def time(
        self, engines: Mapping[str, Sequence[Runnable]], rounds: int, pause: bool
    ) -> dict[str, float]:
        """By the device's clock: the median of turns that all the ways take in rotation."""
        ways = [(engine, call) for engine, calls in engines.items() for call in calls]
        with self._gpu.selected():
            turns = [
                [self._gpu.seconds(call) for _, call in ways]
                for _ in range(1 + rounds * _SAMPLES_A_ROUND)
            ]
        times = [median(samples[1:]) for samples in zip(*turns, strict=True)]  # the first compiles
        timed = list(zip(ways, times, strict=True))
        return {name: min(t for (engine, _), t in timed if engine == name) for name in engines}

    def operand(self, name: str) -> Tensor | None:
        """As PyTorch shapes it, with a batch axis."""
        problem, tensor = self.problem, self._tensors.get(name)
        if tensor is None or name == "bias":
            return tensor
        if (problem.result if name == "residual" else name) == "w":
            return tensor.permute(layout.weight_axes(problem.rank, problem.data_format))
        return tensor.permute(problem.image_axes)[() if problem.batched else None]

    def _upload(self, array: Array) -> Tensor:
        strides = [stride // array.itemsize for stride in array.strides]
        count = 1 + sum(max(n - 1, 0) * s for n, s in zip(array.shape, strides, strict=True))
        memory = np.lib.stride_tricks.as_strided(array, [count], [array.itemsize])
        tensor = torch.from_numpy(memory.view(np.uint8)).to(self._gpu.device)
        return tensor.view(getattr(torch, self.problem.dtype)).as_strided(array.shape, strides)


def library_calls(case: Any, threads: int) -> list[Runnable]:
    """cuDNN or MIOpen in benchmark mode, and then the epilogue as PyTorch would run it."""
    problem, padding = case.problem, even_padding(case.problem)
    if padding is None or not is_common(problem):
        return []
    x, w, dy, bias, residual = map(case.operand, ("x", "w", "dy", "bias", "residual"))
    last = memory_format_of(problem) == "channels_last"
    if x is None:  # of the result, only the shape and the memory order are read
        x = _in_order(dy.new_empty(image_shape(problem, "x")), last)
    if w is None or problem.packed:
        w = _in_order(x.new_empty(weight_shape(problem)) if w is None else w, last)
    geometry = problem.stride, padding[0], problem.dilation, problem.transposed, padding[1]
    tf32 = current_options().allow_tf32
    wanted = [problem.direction == "dgrad", problem.direction == "wgrad", False]

    def call() -> Tensor:
        with library_flags(benchmark=True, allow_tf32=tf32):
            if problem.direction == "forward":
                result = torch.convolution(x, w, bias, *geometry, problem.groups)
            else:
                backward = torch.ops.aten.convolution_backward
                results = backward(dy, x, w, None, *geometry, problem.groups, wanted)
                result = results[wanted.index(True)]
        if residual is not None:
            result.add_(residual)
        if problem.activation:
            ACTIVATIONS[problem.activation.kind](result, *problem.activation.parameters)
        return result

    return [call]


def measure_peak_flops(problem: Problem) -> float:
    """Of PyTorch's product of two large random matrices, in the problem's dtype."""
    gpu, matmul = devices.gpu(problem.device), torch.backends.cuda.matmul
    matrix = torch.randn(
        PEAK_SIDE, PEAK_SIDE, dtype=getattr(torch, problem.dtype), device=gpu.device
    )
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if current_options().allow_tf32 else "ieee"
    try:
        with gpu.selected():
            return 2 * PEAK_SIDE**3 / min(gpu.seconds(lambda: matrix @ matrix) for _ in range(3))
    finally:
        matmul.fp32_precision = before


def _in_order(tensor: Tensor, channels_last: bool) -> Tensor:
    if not channels_last:
        return tensor.contiguous()
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
