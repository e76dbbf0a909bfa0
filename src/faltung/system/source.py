"""The package's own source, on which all that it keeps on disk depends."""

from __future__ import annotations

import hashlib
import os
import sys
import time
from functools import cache, lru_cache
from pathlib import Path

from faltung.system import IMPORTED_AT

_PACKAGE = Path(__file__).parents[1]
_CLOCK_LAG_SECONDS = 0.02 if sys.platform == "win32" else 0.01  # of the stamps on files


@cache
def source_digest() -> str | None:
    """None where there is no source to vouch for the code, as in a frozen application."""
    digest = hashlib.sha256()
    try:
        for path in _sources():
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                digest.update(file.read() + b"\0")
    except OSError:
        return None
    return (
        digest.hexdigest() if str(Path(__file__)) in _sources() and source_is_unchanged() else None
    )


def source_is_unchanged() -> bool:
    """False after an upgrade under a running process, whose modules may be of either release."""
    return _was_unchanged(len(sys.modules))


@lru_cache(maxsize=1)
def _was_unchanged(modules: int) -> bool:
    """Only an import can bring changed source into the process, so one look serves until then."""
    try:
        # On Windows the first is when the name was made, and an upgrade may keep that.
        times = [t for each in map(os.stat, _sources()) for t in (each.st_ctime, each.st_mtime)]
    except OSError:
        return False
    now = time.time()
    return not any(IMPORTED_AT - _CLOCK_LAG_SECONDS <= changed <= now for changed in times)


@cache
def _sources() -> list[str]:
    return sorted(
        f"{parent}{os.sep}{name}"
        for parent, _, names in os.walk(_PACKAGE)
        for name in names
        if name.endswith(".py")
    )
