"""A call whose arrays are on a GPU."""

from __future__ import annotations

from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from faltung.api.call import Call, would_clobber
from faltung.api.log import log_call
from faltung.gpu import devices
from faltung.gpu.arrays import GpuArray
from faltung.planner.gpu import GpuExecutable
from faltung.problem.errors import WorkspaceError
from faltung.problem.geometry import Shape
from faltung.problem.values import lazy


class GpuCall(Call):
    """It enqueues its work on the current stream of the problem's device."""

    executable: GpuExecutable

    def pack(self, w: Any, table: None = None) -> Any:  # type: ignore[override]
        gpu = self._gpu
        with gpu.selected():
            packed = torch.empty(self.executable.packed_bytes, dtype=torch.uint8, device=gpu.device)
            self.executable.gpu_packer(None, w.tensor, packed, None, None, 0, lambda: packed)
            gpu.wait()
        return GpuArray(packed, w.device)

    def run(
        self,
        first: Any,
        second: Any,
        bias: Any,
        residual: Any,
        out: Any,
        workspace: int = 0,
        table: Any = None,
    ) -> Any:
        if out is not None and would_clobber(out, first, second, bias, residual):
            out = None
        tensors = [array and array.tensor for array in (first, second, out, bias, residual)]
        result = self.enqueue(*tensors, workspace=workspace)
        return GpuArray(result, first.device) if out is None else out

    def enqueue(self, *operands: Tensor | None, workspace: int = 0) -> Tensor:
        """For x, w, y, bias and residual. Returns y, or if that is None, a new result."""
        executable, gpu = self.executable, self._gpu
        x, w, y, bias, residual = operands
        try:
            with gpu.selected():
                began = self._clock()
                result = executable.gpu_program(x, w, y, bias, residual, workspace, self._allocate)
                if self._verbose:
                    log_call(self.problem, executable.description, self._clock() - began)
        except WorkspaceError:
            if not self._retreat_from(executable):
                raise
        else:
            shape, strides, _ = self._result
            if y is None and (result.stride() != strides or result.shape != shape):
                result.as_strided_(shape, strides)  # in place: autograd restricts what views may do
            return result
        return self.enqueue(*operands, workspace=workspace)

    def _clock(self) -> float:
        """Only a log is worth waiting for the device."""
        if not self._verbose:
            return 0.0
        self._gpu.wait()
        return perf_counter()

    def _allocate(self) -> Tensor:
        shape, strides, dtype = self._result
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._gpu.device)

    @lazy
    def _gpu(self) -> Any:
        return devices.gpu(self.problem.device)

    @lazy
    def _result(self) -> tuple[Shape, Shape, torch.dtype]:
        problem = self.problem
        return problem.result_shape, problem.strides_of("out"), getattr(torch, problem.dtype)
