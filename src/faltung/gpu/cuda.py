"""All that needs a real GPU. The tests put Triton's interpreter and the CPU in its place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton

from faltung.gpu.launch import GpuLaunch, compiled
from faltung.gpu.target import GpuTarget
from faltung.problem.errors import UnsupportedError
from faltung.system.cores import usable_cores

Launcher = Callable[[Sequence[int | None]], object]

_REPEATS = 4
_HEAD_STARTS = (1_000_000, 10_000_000)  # cycles


class Gpu:
    """Its methods but `selected` act on PyTorch's current device and stream."""

    def __init__(self, device: str) -> None:
        self._index, count = int(device.removeprefix("cuda:")), torch.cuda.device_count()
        if self._index >= count:
            raise UnsupportedError(
                f"device {device} does not exist: PyTorch {torch.__version__} finds {count} GPUs"
            )
        if triton.knobs.runtime.interpret:
            raise UnsupportedError("TRITON_INTERPRET is set, so no kernel can run on a GPU")
        self.device = torch.device(device)
        self.target = _target(device, torch.cuda.get_device_properties(self._index))

    def selected(self) -> AbstractContextManager[Any]:
        if torch.cuda.current_device() == self._index:
            return nullcontext()
        context: AbstractContextManager[Any] = torch.cuda.device(self._index)
        return context

    def launcher(self, launch: GpuLaunch, aligned: bool) -> Launcher:
        """What enqueues the kernel, given its addresses."""
        run = compiled(launch.variant(aligned), self.target)[launch.tasks, 1, 1]
        sizes, form = launch.sizes, launch.form
        return lambda addresses: run(*addresses, sizes, form)

    def compile(self, launches: Iterable[GpuLaunch]) -> None:
        """Several at a time. One that fails does so again when it is launched."""
        with ThreadPoolExecutor(usable_cores()) as pool:
            for variant in {launch.variant() for launch in launches}:
                pool.submit(compiled, variant, self.target)

    def seconds(self, run: Callable[[], object]) -> float:
        """Of the device's time. It idles while the host enqueues, and longer if that ends early."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for cycles in _HEAD_STARTS:
            torch.cuda._sleep(cycles)
            start.record()
            for _ in range(_REPEATS):
                run()
            end.record()
            host_was_late = start.query()
            end.synchronize()
            if not host_was_late:
                break
        return float(start.elapsed_time(end)) / 1e3 / _REPEATS

    def wait(self) -> None:
        """Until other streams can read what this one has been given to write."""
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()

    def release(self) -> None:
        """Hand the memory that PyTorch has cached back to the driver."""
        torch.cuda.empty_cache()


def _target(device: str, card: Any) -> GpuTarget:
    """From PyTorch's properties. Triton's need a C compiler, which the library can do without."""
    architecture: int | str
    if torch.version.hip:
        backend, architecture = "hip", card.gcnArchName.partition(":")[0]
        shared_bytes = getattr(card, "shared_memory_per_block", 64 << 10)
    else:
        backend, architecture = "cuda", 10 * card.major + card.minor
        shared_bytes = card.shared_memory_per_block_optin
    return GpuTarget(
        device,
        card.name,
        backend,
        architecture,
        card.warp_size,
        card.multi_processor_count,
        shared_bytes,
        f"triton={triton.__version__} library={torch.backends.cudnn.version()}",
    )
