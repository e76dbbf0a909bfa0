"""All that needs a real GPU. The tests put Triton's interpreter and the CPU in its place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton

from faltung.gpu.launch import Launch, compiled
from faltung.gpu.target import GpuTarget
from faltung.problem.cores import usable_cores
from faltung.problem.errors import UnsupportedError

Launcher = Callable[[Sequence[int | None]], object]

_REPEATS = 4
_HEAD_START_CYCLES = 1_000_000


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
        with torch.cuda.device(self._index):
            driver = triton.runtime.driver.active
            machine = driver.get_current_target()
            properties = driver.utils.get_device_properties(self._index)
        self.target = GpuTarget(
            device,
            torch.cuda.get_device_name(self._index),
            machine.backend,
            machine.arch,
            machine.warp_size,
            properties["multiprocessor_count"],
            properties["max_shared_mem"],
            f"triton={triton.__version__} library={torch.backends.cudnn.version()}",
        )

    def selected(self) -> AbstractContextManager[Any]:
        if torch.cuda.current_device() == self._index:
            return nullcontext()
        context: AbstractContextManager[Any] = torch.cuda.device(self._index)
        return context

    def launcher(self, launch: Launch, aligned: bool) -> Launcher:
        """What enqueues the kernel, given its addresses."""
        run = compiled(launch.variant(aligned), self.target)[launch.tasks, 1, 1]
        sizes, form = launch.sizes, launch.form
        return lambda addresses: run(*addresses, sizes, form)

    def compile(self, launches: Iterable[Launch]) -> None:
        """Several at a time. One that fails does so again when it is launched."""
        with ThreadPoolExecutor(usable_cores()) as pool:
            for variant in {launch.variant() for launch in launches}:
                pool.submit(compiled, variant, self.target)

    def seconds(self, run: Callable[[], object]) -> float:
        """Of the device's time. It first idles while the host enqueues, so it never waits after."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        for _ in range(_REPEATS):
            run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / _REPEATS

    def wait(self) -> None:
        """Until other streams can read what this one has been given to write."""
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()

    def release(self) -> None:
        """Hand the memory that PyTorch has cached back to the driver."""
        torch.cuda.empty_cache()
