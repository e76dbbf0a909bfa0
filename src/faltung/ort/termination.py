"""Ending a call by ONNX Runtime's `RunOptions`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from faltung.runtime.program import interruption


class _TerminatedError(Exception):
    """It is no refusal, and so nothing tries the call again."""


@contextmanager
def terminable(run_options: Any) -> Iterator[None]:
    """Another thread may set `terminate` meanwhile."""

    def check() -> None:
        if getattr(run_options, "terminate", False):
            raise _TerminatedError

    token = interruption.set(check)
    try:
        check()
        yield
    except _TerminatedError:
        raise ValueError("run_options.terminate is set") from None
    finally:
        interruption.reset(token)
