"""The cache folder, which holds the tuning database and machine code."""

from __future__ import annotations

import os
import warnings
from functools import lru_cache
from pathlib import Path

from platformdirs import user_cache_dir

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
    chosen = os.path.expanduser(chosen.strip() or user_cache_dir("faltung", appauthor=False))  # noqa: PTH111
    try:
        return Path(chosen).absolute()
    except OSError:
        return Path(chosen)
