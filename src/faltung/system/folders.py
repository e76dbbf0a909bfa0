"""The cache folder, which holds the tuning database and machine code."""

from __future__ import annotations

import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from platformdirs import user_cache_dir

if sys.platform == "win32":
    from faltung.system import windows_files
else:
    import fcntl

TUNING_FILE = "tuning.sqlite"
NOWHERE = Path(os.devnull, "faltung")  # it can be neither found nor made
_reported: dict[Path, object] = {}


def cache_folder() -> Path:
    """FALTUNG_CACHE_DIR, or the platform's. It may not exist yet."""
    return _resolve(os.environ.get("FALTUNG_CACHE_DIR", ""))


def report_trouble(folder: Path, message: str) -> None:
    """Warn once for a folder: one full disk fails every write, of tuning and of code alike."""
    mine = object()
    if _reported.setdefault(folder, mine) is mine:
        warnings.warn(message, RuntimeWarning, stacklevel=2)


@contextmanager
def locked(folder: Path, patience_seconds: float) -> Iterator[None]:
    """Keep other processes out of such a block."""
    deadline = time.monotonic() + patience_seconds
    while (descriptor := _try_lock(folder)) is None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"another process has locked {folder}")
        time.sleep(0.01)
    try:
        yield
    finally:
        os.close(descriptor)


if sys.platform == "win32":

    def _try_lock(folder: Path) -> int | None:
        return windows_files.try_lock(folder / "lock")

else:

    def _try_lock(folder: Path) -> int | None:
        """A descriptor, which holds the lock."""
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        except OSError:  # some network file systems have no such lock
            pass
        return descriptor


@lru_cache(maxsize=1)
def _resolve(chosen: str) -> Path:
    try:
        folder = Path(chosen.strip() or user_cache_dir("faltung", appauthor=False))
        return folder.expanduser().absolute()
    except (RuntimeError, OSError) as error:  # there is no home folder, or no working one
        report_trouble(NOWHERE, f"keeping nothing on disk; set FALTUNG_CACHE_DIR: {error}")
        return NOWHERE
