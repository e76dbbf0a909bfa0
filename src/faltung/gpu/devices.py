"""Which GPU an array is on, and the way to it. Importing this loads neither PyTorch nor Triton."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from faltung.problem.errors import UnsupportedError
from faltung.system.fork import no_fork

if TYPE_CHECKING:
    from faltung.gpu.cuda import Gpu

_DLPACK_GPUS = (2, 10)  # CUDA and ROCm


def device_of(tensor: Any) -> str | None:
    """A PyTorch tensor's GPU, if it is on one. PyTorch calls AMD's "cuda" too."""
    return f"cuda:{tensor.get_device()}" if tensor.is_cuda else None


def exports_gpu_memory(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_GPUS


@cache
def missing_extra() -> str | None:
    """What to tell a user who lacks it."""
    if missing := [package for package in ("torch", "triton") if find_spec(package) is None]:
        return f'convolutions on a GPU need {" and ".join(missing)}: pip install "faltung[gpu]"'
    return None


def require_extra() -> None:
    if message := missing_extra():
        raise ImportError(message)


@cache
def gpu(device: str) -> Gpu:
    """For a name such as "cuda:0"."""
    require_extra()
    with no_fork:  # a child would wait for ever on the half-done import
        from faltung.gpu.cuda import Gpu

    return Gpu(device)


@cache
def machines() -> list[str]:
    """What the tuning database calls the GPUs that can be used here."""
    names: list[str] = []
    with suppress(ImportError, UnsupportedError):  # there is none, or no further one
        while True:
            names.append(gpu(f"cuda:{len(names)}").target.machine)
    return names
