"""A line on the terminal that says what a command is doing, once it has been quiet for a second."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from shutil import get_terminal_size
from typing import Any, TextIO

from faltung.cli.console import counted
from faltung.planner.cache import cache_info
from faltung.problem.text import plain

PATIENCE_SECONDS = 0.9
_TICK_SECONDS = 0.5  # rare and short, since it competes with code that is being timed
_ERASE = "\r\x1b[K"
_activities = ["working"]


@contextmanager
def doing(activity: str) -> Iterator[None]:
    _activities.append(activity)
    try:
        yield
    finally:
        _activities.pop()


@contextmanager
def showing_status() -> Iterator[None]:
    """Whatever is printed meanwhile erases the line first."""
    if not (sys.stderr and sys.stdout and sys.stderr.isatty()):
        yield
        return
    line = _Line(sys.stderr)
    thread = threading.Thread(target=line.keep_up, daemon=True)
    streams: list[Any] = [_Erasing(stream, line) for stream in (sys.stdout, sys.stderr)]
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        thread.start()
        try:
            yield
        finally:
            line.has_ended.set()
            thread.join()


class _Line:
    def __init__(self, terminal: TextIO) -> None:
        self.has_ended, self.lock = threading.Event(), threading.RLock()
        self._terminal, self._is_shown, self._is_free = terminal, False, True
        self._began = self._quiet_since = time.monotonic()

    def keep_up(self) -> None:
        used, wait = time.process_time(), PATIENCE_SECONDS
        while not self.has_ended.wait(wait):
            before, used, wait = used, time.process_time(), _TICK_SECONDS
            # It must not write over what the user is pasting.
            awaits_typing = "-" in sys.argv and sys.stdin.isatty() and used - before < 0.01
            with self.lock:
                is_due = time.monotonic() - self._quiet_since >= PATIENCE_SECONDS
                if is_due and self._is_free and not awaits_typing:
                    self._show(self._text()[: get_terminal_size().columns - 1])
        with self.lock:
            self._show("")

    def make_way_for(self, text: str) -> None:
        self._show("")
        self._quiet_since, self._is_free = time.monotonic(), text.endswith("\n")

    def _text(self) -> str:
        kernels = cache_info().kernels_compiled
        compiled = f", {counted(kernels, 'kernel')} compiled" if kernels else ""
        return f"{time.monotonic() - self._began:.0f} s{compiled}: {plain(_activities[-1])}"

    def _show(self, text: str) -> None:
        if text or self._is_shown:
            self._terminal.write(_ERASE + text)
            self._terminal.flush()
        self._is_shown = bool(text)


class _Erasing:
    def __init__(self, stream: TextIO, line: _Line) -> None:
        self._stream, self._line = stream, line

    def write(self, text: str) -> int:
        with self._line.lock:
            if text and self._stream.isatty():
                self._line.make_way_for(text)
            return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
