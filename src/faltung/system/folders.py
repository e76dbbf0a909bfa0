"""The cache folder, which holds the tuning database and machine code."""

from __future__ import annotations

import os
import sys
import warnings
from functools import lru_cache
from pathlib import Path

from faltung.system.fork import no_fork

_reported: dict[Path, object] = {}


def cache_folder() -> Path:
    """FALTUNG_CACHE_DIR, or the platform's. It may not exist yet."""
    return _resolve(os.environ.get("FALTUNG_CACHE_DIR", ""))


def report_trouble(folder: Path, message: str) -> None:
    """Warn once for a folder: one full disk fails every write, of tuning and of code alike."""
    mine = object()
    if _reported.setdefault(folder, mine) is mine:
        warnings.warn(message, RuntimeWarning, stacklevel=2)


@lru_cache(maxsize=1)
def _resolve(chosen: str) -> Path:
    # Path's own methods raise where there is no home folder, or the working one has been removed.
    chosen = os.path.expanduser(chosen.strip() or _platform_folder())  # noqa: PTH111
    try:
        return Path(chosen).absolute()
    except OSError:
        return Path(chosen)


def _platform_folder() -> str:
    # Importing platformdirs takes a tenth of a warm start, so the commonest answer is spelled out.
    if sys.platform == "linux" and "XDG_CACHE_HOME" not in os.environ:
        return "~/.cache/faltung"
    with no_fork:  # a child would wait for ever on the half-done import
        from platformdirs import user_cache_dir

    return user_cache_dir("faltung", appauthor=False)
