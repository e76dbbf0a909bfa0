"""Marks for tests of what only some operating systems have."""

import sys

import pytest

WINDOWS = sys.platform == "win32"
NO_FILE = "" if WINDOWS else "No such file"  # Windows has several wordings, in each language
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc or limits")
posix_only = pytest.mark.skipif(WINDOWS, reason="needs POSIX's signals, links, pipes or file modes")
forks = pytest.mark.skipif(WINDOWS, reason="Windows has no fork")
