"""`python -m faltung.onnx script.py`: a program, run unchanged under the patch."""

from __future__ import annotations

import argparse
import atexit
import runpy
import sys
from contextlib import suppress
from pathlib import Path

from faltung.onnx._patching import patch
from faltung.onnx._session import InferenceSession
from faltung.problem.errors import UnsupportedError


def _report_at_exit() -> None:
    """A session's report is complete only after its calls."""
    from faltung.onnx._accelerated import observers  # which loads ONNX Runtime

    sessions: list[tuple[str, InferenceSession | None]] = []

    @atexit.register
    def report() -> None:
        for message, session in sessions:
            print(message, file=sys.stderr)
            with suppress(RuntimeError):  # if its graph depends on inputs that never came
                print(session.report() if session else "", file=sys.stderr)

    observers.append(lambda message, session: sessions.append((message, session)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m faltung.onnx",
        usage="%(prog)s [--report] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="Run a Python program, with its ONNX Runtime sessions on faltung.",
    )
    parser.add_argument("--report", action="store_true", help="at the end, say what ran where")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main() -> None:
    parser = _parser()
    given = parser.parse_args()
    if not given.words:
        parser.error("name a script, or a module after -m")
    program = given.words[0]
    if not (given.is_module or Path(program).exists()):
        parser.error(f"there is no file {program!r}")
    try:
        patch()
    except UnsupportedError as error:
        parser.error(str(error))
    if given.report:
        _report_at_exit()
    sys.argv = given.words
    if given.is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:  # Python has put the current folder there, for `-m`
            sys.path[0] = str(Path(program).resolve().parent)
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main()
