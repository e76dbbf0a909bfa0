"""How the benchmark library tells its caller what went wrong."""

from collections.abc import Callable

Warn = Callable[[str], object]  # Takes a remark on something that was changed or left out.


class BenchError(Exception):
    """The work cannot go on. The message is for the user."""


class UsageError(BenchError, ValueError):
    """The cause is in what the user asked for."""
