"""The status line of a command that keeps its user waiting."""

import io
import sys
import time

import pytest
import typer

from faltung.cli import status
from faltung.cli.progress import with_progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    for name in ("PATIENCE_SECONDS", "_TICK_SECONDS"):
        monkeypatch.setattr(status, name, 0.01)


def test_it_names_the_layer_and_makes_way_for_results(monkeypatch):
    screen = Terminal()
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, screen)
    with status.showing_status():
        for number, layer in enumerate(with_progress(["first", "second"], str), 1):
            while f": {number} of 2, {layer}" not in screen.getvalue():
                time.sleep(0.01)
            typer.echo(layer.upper())
    left = [line.rpartition("\r\x1b[K")[2] for line in screen.getvalue().split("\n")]
    assert left == ["FIRST", "SECOND", ""]


def test_a_log_gets_none(capsys):
    with status.showing_status():
        time.sleep(0.05)
    assert capsys.readouterr() == ("", "")
