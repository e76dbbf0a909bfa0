"""Which threads a program may use. It is read as programs run, so binds those planned before."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from threadpoolctl import LibController, register

from faltung.problem.options import MAX_THREADS, Options, default_options

T = TypeVar("T")

thread_limit = ctypes.c_int64(MAX_THREADS)  # threadpoolctl's, which the native runner reads
ctypes.pythonapi.Py_IncRef(ctypes.py_object(thread_limit))  # workers outlive the module
# While a host's work runs on the whole of its OpenMP team: the path of the host's library.
openmp_host: ContextVar[str | None] = ContextVar("faltung.openmp_host", default=None)


def on_pytorchs_team(options: Options, work: Callable[..., T], *arguments: Any) -> T:
    """That team wakes as a whole, so any other number of threads is left to our own workers."""
    torch = sys.modules["torch"]
    is_whole = options.threads == torch.get_num_threads() <= thread_limit.value
    token = openmp_host.set(torch._C.__file__ if is_whole else None)
    try:
        return work(*arguments)
    finally:
        openmp_host.reset(token)


class _Unlimited(int):
    """The default count. threadpoolctl hands it back to restore it, which must lift the limit."""


class FaltungController(LibController):  # type: ignore[misc]
    user_api = internal_api = "faltung"
    # A controller is found by way of a loaded library. We have none, so NumPy's stands in.
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        limit = thread_limit.value
        return limit if limit < MAX_THREADS else _Unlimited(default_options().threads)

    def set_num_threads(self, num_threads: int) -> None:
        lifted = isinstance(num_threads, _Unlimited) or num_threads < 1
        thread_limit.value = MAX_THREADS if lifted else min(num_threads, MAX_THREADS)

    def get_version(self) -> str | None:
        return None  # that would be the library's


def register_with_threadpoolctl() -> None:
    register(FaltungController)
