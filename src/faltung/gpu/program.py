"""A schedule's steps, ready to be enqueued."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from faltung.gpu.launch import ALIGNMENT, GpuLaunch, dtype_of
from faltung.gpu.library import Library, copy
from faltung.gpu.vendor import LibraryCall, LibraryCopy
from faltung.problem.errors import UnsupportedError, WorkspaceError
from faltung.problem.nest import Nest, Slot
from faltung.system.caches import CACHE_LINE

if TYPE_CHECKING:
    from faltung.gpu.cuda import Gpu, Launcher


class GpuProgram:
    """It allocates from PyTorch alone and never waits, so a CUDA graph can capture a warm call."""

    def __init__(self, gpu: Gpu, steps: Sequence[Any], workspace_bytes: int = 0) -> None:
        self._gpu, self._workspace_bytes = gpu, workspace_bytes
        self.launches: list[GpuLaunch] = [step for step in steps if isinstance(step, GpuLaunch)]
        self._library = next((Library(s) for s in steps if isinstance(s, LibraryCall)), None)
        self._copies = [step for step in steps if isinstance(step, LibraryCopy)]
        self._launchers: dict[tuple[int, bool], Launcher] = {}

    def __call__(
        self,
        x: Tensor | None,
        w: Tensor,
        y: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        workspace: int,
        allocate: Callable[[], Tensor],
    ) -> Tensor:
        """The tensor that starts with the result: y, if there is one. It runs on the current GPU.

        `workspace` is an address, or 0. If none can be had, nothing has been written.
        """
        if self._library is not None:
            try:
                return self._library((None, x, w, y, bias, residual), allocate)
            except torch.OutOfMemoryError as error:
                reason = str(error)
            if y is None:  # with no room for a result, no other plan would do better
                allocate()
            raise WorkspaceError(f"the vendor's library ran out of memory: {reason}")
        y = allocate() if y is None else y
        for step in self._copies:
            copy(step, w, y)
        if self._workspace_bytes and not workspace:
            held = self._workspace()  # the allocator keeps it for this stream once it is dropped
            workspace = held.data_ptr()
        operands = [0 if t is None else t.data_ptr() for t in (None, x, w, y, bias, residual)]
        # The workspace is booked with room to start on a line.
        operands[Slot.WORKSPACE] = workspace + -workspace % CACHE_LINE
        for index, launch in enumerate(self.launches):
            addresses = launch.addresses(operands)
            aligned = not any(address % ALIGNMENT for address in addresses if address)
            launcher = self._launchers.get((index, aligned))
            if launcher is None:
                launcher = self._launchers[index, aligned] = self._load(launch, aligned)
            launcher(addresses)
        return y

    def _load(self, launch: GpuLaunch, aligned: bool) -> Launcher:
        try:
            return self._gpu.launcher(launch, aligned)
        except Exception as error:  # Triton's passes, its C compiler and the driver share no class
            raise UnsupportedError(
                f"Triton cannot build {launch.kernel.__name__} for {self._gpu.target.name}: {error}"
            ) from error

    def _workspace(self) -> Tensor:
        size = self._workspace_bytes
        try:
            return torch.empty(size, dtype=torch.uint8, device=self._gpu.device)
        except torch.OutOfMemoryError as error:
            raise WorkspaceError(f"cannot allocate a workspace of {size} bytes: {error}") from None


def random_operands(nest: Nest, gpu: Gpu, packed_bytes: int = 0) -> list[Tensor | None]:
    """x, w, y, bias and residual. They are not drawn from the user's generator."""
    dtype, generator = getattr(torch, dtype_of(nest.x)), torch.Generator(gpu.device).manual_seed(0)
    sizes = {
        view.slot: 1 + sum(max(n - 1, 0) * step for n, step in zip(box, view.strides, strict=True))
        for view, box in nest.operands()
    }
    sizes[Slot.W] = packed_bytes // dtype.itemsize or sizes[Slot.W]
    draw = partial(torch.randn, generator=generator, dtype=dtype, device=gpu.device)
    return [draw(sizes[s]) if s in sizes else None for s in range(Slot.X, Slot.RESIDUAL + 1)]
